"""Where a cube is cut into sections, each of which gets statistics of its own."""

from dataclasses import dataclass

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.tiling.changes import find_first_change

_SECTION_SAMPLE_COUNT = 9_000_000  # the target size of a section
_BUFFERED_SAMPLE_COUNT = 18_000_000
_MAX_BUFFERED_SAMPLE_COUNT = 24_000_000  # only to fill a tile
_MIN_ROW_COUNT, _NOMINAL_ROW_COUNT = 16, 92
_MIN_LENGTH_LIMIT, MAX_SECTION_WIDTH = 180, 688
_MAX_LENGTH_RATIO = 1.5  # a last section may be this much longer, so that none is short


@dataclass(frozen=True)
class Extent:
    """A run of rows or columns. Its last `overlap` are also the first of the next run."""

    start: int
    size: int
    overlap: int = 0

    @property
    def slice(self) -> slice:
        return slice(self.start, self.start + self.size)

    @property
    def next_start(self) -> int:
        return self.start + self.size - self.overlap


@dataclass(frozen=True)
class Window:
    rows: Extent
    columns: Extent


@dataclass(frozen=True)
class WindowConfig:
    """The rules by which a pipeline's cubes are cut into sections.

    Attributes:
        square_side: sections hold at most as many pixels as a square of this side.
        tile, max_uncut_side: their sides are fitted to whole tiles, or to one uncut tile.
        overlap: that of the tiles, and of the sections.
        ends_at_changes: a section ends where the noise or the scene changes at once.
        is_parallel: several sections may be worked on at once.
    """

    square_side: int
    tile: int
    max_uncut_side: int
    overlap: int
    ends_at_changes: bool
    is_parallel: bool

    def choose_height(self, bands: int, columns: int) -> int:
        """Return the nominal row count of a section.

        More pixels stabilize the statistics, but mix materials.
        """
        row_size = bands * columns
        about_square = max(min(columns, self.square_side), _MIN_LENGTH_LIMIT)
        rows = min(max(_SECTION_SAMPLE_COUNT // row_size, _NOMINAL_ROW_COUNT), about_square)
        buffered_count = min(
            max(_BUFFERED_SAMPLE_COUNT // row_size, self.tile),
            _MAX_BUFFERED_SAMPLE_COUNT // row_size,
        )
        return self._round_to_tiles(min(rows, buffered_count))

    def choose_width(self, bands: int, rows: int) -> int:
        pixels = min(_SECTION_SAMPLE_COUNT // bands, self.square_side**2)
        return self._round_to_tiles(max(_NOMINAL_ROW_COUNT, min(pixels // rows, MAX_SECTION_WIDTH)))

    def _round_to_tiles(self, side: int) -> int:
        stride = self.tile - min(self.overlap, self.tile // 2)
        if side >= self.tile + stride:
            return side - (side - self.tile) % stride
        return (
            self.max_uncut_side
            if side >= self.max_uncut_side
            else min(max(side, _MIN_ROW_COUNT), self.tile)
        )

    def find_next_extent(
        self, start: int, nominal: int, remaining_count: int, lookahead: list[Array]
    ) -> Extent:
        """Return the run that begins at `start`, of the `remaining_count` rows that wait there.

        `lookahead` holds the first `compute_max_length(nominal)` of them, in blocks.
        """
        if self.ends_at_changes and (change := find_first_change(lookahead)):
            return Extent(start, change)
        if remaining_count <= compute_max_length(nominal):
            return Extent(start, remaining_count)
        return Extent(start, nominal, min(self.overlap, nominal // 4))

    def split_columns(self, strip: Array) -> list[Extent]:
        """Return the sections of a (bands, rows, columns) strip, from left to right."""
        bands, rows, columns = strip.shape
        nominal = self.choose_width(bands, rows)
        extents, start = [], 0
        while start < columns:
            lookahead = [strip[..., start : start + compute_max_length(nominal)].swapaxes(1, 2)]
            extents.append(self.find_next_extent(start, nominal, columns - start, lookahead))
            start = extents[-1].next_start
        return extents


def compute_max_length(nominal: int) -> int:
    return int(_MAX_LENGTH_RATIO * nominal)
