"""Cutting a cube into equal tiles, and blending their results without seams."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fidnet_runtime.core.arrays import Array, Float32Array, index_along_axis
from fidnet_runtime.core.devices import to_device
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.model.file import ModelInfo
from fidnet_runtime.model.tile_rules import MAX_BANDS_PER_TILE, SIDE_STEP, TileRules, round_up

Predictor = Callable[[Array], Array]  # on (tiles, bands, rows, columns), which it may overwrite


@dataclass(frozen=True)
class Span:
    """A tile's extent along one axis. At every position the spans' weights sum to 1."""

    extent: slice
    weights: Float32Array


def cover_axis(
    size: int, longest: int, overlap: int, multiple: int = 1, margin: int = 0
) -> list[Span]:
    """Return the fewest equal spans that cover an axis, fading into each other.

    A span has no weight within `margin` of an end that was cut.
    """
    if size <= longest:
        return [Span(slice(0, size), np.ones(size, np.float32))]
    count = math.ceil((size - overlap) / (longest - overlap))
    length = round_up((size + (count - 1) * overlap) / count, multiple)
    starts = [index * (size - length) // (count - 1) for index in range(count)]
    positions = np.arange(length) + 0.5
    spans, total = [], np.zeros(size)
    for start in starts:
        from_first_cut = positions + (size if start == 0 else 0)
        from_last_cut = positions[::-1] + (size if start + length == size else 0)
        depth = np.clip(np.minimum(from_first_cut, from_last_cut) - margin, 0, None)
        spans.append((slice(start, start + length), depth))
        total[start : start + length] += depth
    return [Span(extent, (depth / total[extent]).astype(np.float32)) for extent, depth in spans]


def _join_tiles(tiles: Array, axis: int, spans: list[Span]) -> Array:
    """Blend the tiles that were cut along this axis. Those of each span follow one another."""
    parts = tiles.reshape(len(spans), -1, *tiles.shape[1:])
    shape = [*parts.shape[1:]]
    shape[axis] = spans[-1].extent.stop
    joined: Array = np.zeros(shape, dtype=tiles.dtype, like=tiles)
    weights = to_device([span.weights for span in spans], like=tiles)
    for span, part, weight in zip(spans, parts, weights, strict=True):
        joined[index_along_axis(axis, span.extent)] += part * weight.reshape(-1, *[1] * (3 - axis))
    return joined


class Tiling:
    """Runs a network over a (bands, rows, columns) cube of any size."""

    def __init__(
        self, info: ModelInfo, tile: int | None = None, overlap: int | None = None
    ) -> None:
        self.info, self.rules = info, TileRules.from_info(info)
        self.tile = self.rules.side if tile is None else tile
        if self.tile < 1 or self.tile % info.size_multiple:
            raise InputError(
                f"a tile of {self.tile} does not suit this model; "
                f"use a positive multiple of {info.size_multiple}"
            )
        self.max_side = self.rules.max_uncut_side if tile is None else tile
        one_shape = self.rules.has_few_shapes
        self._cut_multiple = self.tile if one_shape else info.size_multiple
        self._pad_multiple = math.gcd(self.tile, SIDE_STEP) if one_shape else info.size_multiple
        self.overlap = min(self.rules.overlap, self.tile // 2) if overlap is None else overlap
        if not 0 <= self.overlap <= self.tile // 2:
            raise InputError(
                f"an overlap of {self.overlap} does not suit a tile of {self.tile}; "
                f"use 0 to {self.tile // 2}"
            )

    def fit_to_side(self, side: int) -> "Tiling":
        """Return this tiling with a tile shape of its own for cubes that always have this side."""
        fitted = copy.copy(self)
        fitted._pad_multiple = math.gcd(self._pad_multiple, side)
        return fitted

    @cached_property
    def square(self) -> "Tiling":
        """The same tiling, but with narrow strips cut too, so that all tiles have one shape."""
        return Tiling(self.info, self.tile, self.overlap)

    def apply(self, predict: Predictor, cube: Array) -> Array:
        """Cut the cube, give all its tiles to `predict` at once, and blend what comes back."""
        tiles = self._pad(cube)[None]
        cuts = [cut for cut in enumerate(self.compute_spans(tiles.shape[1:]), 1) if len(cut[1]) > 1]
        for axis, spans in cuts:
            tiles = np.concatenate([tiles[index_along_axis(axis, span.extent)] for span in spans])
        tiles = predict(tiles if cuts else np.concatenate([tiles]))
        for axis, spans in reversed(cuts):
            tiles = _join_tiles(tiles, axis, spans)
        return tiles[0, :, : cube.shape[1], : cube.shape[2]]

    def compute_spans(self, shape: tuple[int, ...]) -> list[list[Span]]:
        bands, *sides = shape
        radius, multiple = self.info.band_reach, self._cut_multiple
        # Dropping all that a cut could reach makes splitting the bands exact.
        along_bands = cover_axis(bands, MAX_BANDS_PER_TILE, 2 * radius, margin=radius)
        return [along_bands] + [
            cover_axis(
                side, self.tile if self._is_cut(side, shape) else side, self.overlap, multiple
            )
            for side in sides
        ]

    def _is_cut(self, side: int, shape: tuple[int, ...]) -> bool:
        """Return whether a side is cut.

        A cube that is short both ways is not worth another tile shape.
        """
        return side > (self.max_side if max(shape[1:]) > self.max_side else self.tile)

    def get_padding(self, shape: tuple[int, ...]) -> list[int]:
        """Return the rows and columns to append. A side that is cut moves its last tile inwards."""
        multiple = self._pad_multiple
        return [0 if self._is_cut(side, shape) else -side % multiple for side in shape[1:]]

    def _pad(self, cube: Array) -> Array:
        for axis, count in enumerate(self.get_padding(cube.shape), 1):
            if count:
                mirrored = np.pad(np.arange(cube.shape[axis]), (0, count), "reflect")
                cube = cube[index_along_axis(axis, to_device(mirrored, like=cube, dtype=np.intp))]
        return cube
