"""An open cube file, and the description of one that is to be written."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fidnet_runtime.core.arrays import Array, check_cube, copy_by_rows, to_bands_first, to_layout
from fidnet_runtime.io.metadata import DIVISOR_KEY, Metadata
from fidnet_runtime.io.stored import Arrangement
from fidnet_runtime.tiling.rows import iterate_row_slices, regroup_blocks

BLOCK_SAMPLES = 4_000_000
MAX_BLOCK_BYTES = 128_000_000
# Where rows are the last axis, each block costs a read or write for every band and column.
_MIN_CONTIGUOUS_ROW_COUNT = 64


class Samples(Protocol):
    """An array in memory or in a file, from which boxes can be read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, box: tuple[slice, ...], /) -> Array: ...


@dataclass(frozen=True)
class Request:
    """What the user asked for, and the `exit_stack` that closes whatever a reader opens."""

    variable: str | None
    layout: str | None
    temporary_directory: Path | None
    exit_stack: ExitStack


@dataclass(frozen=True)
class Variable:
    """One of the arrays in a container. Two names for one array have the same `identity`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], Array]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    dimensions: tuple[str, ...] = ()
    identity: Hashable = None

    @classmethod
    def from_values(
        cls,
        values: Any,
        attributes: Mapping[str, Any] | None = None,
        dimensions: tuple[str, ...] = (),
    ) -> "Variable":
        array = np.asarray(values)
        return cls(array.shape, array.dtype, lambda: array, attributes or {}, dimensions)

    def select_axes(self, axes: Sequence[int]) -> "Variable":
        """Return the variable without its other axes, which have a length of 1."""
        shape = tuple(self.shape[axis] for axis in axes)
        dimensions = tuple(self.dimensions[axis] for axis in axes if self.dimensions)
        return replace(
            self, shape=shape, load=lambda: self.load().reshape(shape), dimensions=dimensions
        )


class LayoutEvidence(Enum):
    """What supports a source's axis order."""

    STATED = auto()  # by the format, the coordinates or the user
    INDIRECT = auto()  # in a container whose axes are not declared, as by their names
    NONE = auto()


@dataclass(frozen=True)
class ContainerEntry:
    """The cube's position in a file of named arrays.

    Attributes:
        variable: its name; None if the file has no named arrays.
        siblings: the other arrays.
        arrangement: how it lies in an HDF5 file or a Zarr store.
        is_matrix: the file holds it as bands x pixels.
        converted_path: a temporary netCDF-4 copy of a classic netCDF file.
    """

    variable: str | None = None
    siblings: Mapping[str, Variable] = field(default_factory=dict)
    arrangement: Arrangement | None = None
    is_matrix: bool = False
    is_netcdf: bool = False
    converted_path: Path | None = None


@dataclass(frozen=True)
class DroppedContent:
    """Descriptions of what an output of another format loses, and of what any output does."""

    on_conversion: tuple[str, ...] = ()
    always: tuple[str, ...] = ()


@dataclass(frozen=True)
class Source:
    """An open cube.

    Attributes:
        files: the one with the samples first, then any header.
        layout: the axis order of `samples`.
        row_multiple: rows are best read in multiples of this.
        read_pixel_mask: returns a mask of the pixels in some rows that hold no data.
        singleton_axes: where a bare array has further axes, of length 1.
        has_sidecar: some of the metadata came from another file.
        is_calibrated: the result has another unit than the file.
        keeps_scale: the file's scale factors still apply to it, as to a difference of samples.
    """

    format: str
    files: tuple[Path, ...]
    samples: Samples
    layout: str
    metadata: Metadata = field(default_factory=Metadata)
    layout_evidence: LayoutEvidence = LayoutEvidence.STATED
    row_multiple: int = 1
    entry: ContainerEntry = field(default_factory=ContainerEntry)
    dropped: DroppedContent = field(default_factory=DroppedContent)
    read_pixel_mask: Callable[[slice], Array] | None = None
    singleton_axes: tuple[int, ...] = ()
    has_sidecar: bool = False
    is_calibrated: bool = False
    keeps_scale: bool = False

    def __post_init__(self) -> None:
        check_cube(self.samples.shape, self.samples.dtype)

    @property
    def path(self) -> Path:
        return self.files[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """(bands, rows, columns)"""
        return tuple(self.samples.shape[self.layout.index(axis)] for axis in "bhw")

    def is_copied_to(self, path: Path, format_name: str) -> bool:
        """Return whether an output keeps this file's structure. Plain HDF5 is not valid netCDF."""
        return format_name == self.format and (self.entry.is_netcdf or not has_netcdf_suffix(path))

    def drop_unit(self, keeps_scale: bool = False) -> "Source":
        """Return the source of a result without no-data rules, offsets and, by default, scales."""
        metadata = replace(
            self.metadata, nodata=None, extra_nodata=(), valid_range=None, offsets=None
        )
        if not keeps_scale:
            other = {key: text for key, text in metadata.other.items() if key != DIVISOR_KEY}
            metadata = replace(metadata, scales=None, other=other)
        return replace(self, metadata=metadata, is_calibrated=True, keeps_scale=keeps_scale)

    def read(self, rows: slice = slice(None)) -> Array:
        return to_bands_first(self.samples[create_row_index(rows, self.layout)], self.layout)

    def iterate_row_blocks(self) -> Iterator[slice]:
        bands, rows, columns = self.shape
        minimum = _MIN_CONTIGUOUS_ROW_COUNT if self.layout[-1] == "h" else 1
        height = max(minimum, BLOCK_SAMPLES // (bands * columns))
        height = max(1, height // self.row_multiple) * self.row_multiple
        return (slice(top, min(top + height, rows)) for top in range(0, rows, height))


@dataclass(frozen=True)
class Target:
    """`layout` is for formats that store a bare array. Writers add to `dropped`."""

    path: Path
    source: Source
    dtype: np.dtype[Any]
    layout: str
    metadata: Metadata
    provenance: Mapping[str, str]
    dropped: list[str] = field(default_factory=list)

    def get_shape(self, layout: str) -> tuple[int, ...]:
        return tuple(self.source.shape["bhw".index(axis)] for axis in layout)

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.source.shape) * self.dtype.itemsize


def has_netcdf_suffix(path: Path) -> bool:
    return path.suffix.lower() in (".nc", ".nc4")


def create_row_index(rows: slice, layout: str) -> tuple[slice, ...]:
    return tuple(rows if axis == "h" else slice(None) for axis in layout)


def write_blocks(array: Any, layout: str, blocks: Iterable[Array], multiple: int = 1) -> None:
    """Write (bands, rows, columns) blocks into any array that takes boxes."""
    if layout[-1] == "h":
        multiple *= max(1, _MIN_CONTIGUOUS_ROW_COUNT // multiple)
    for rows, block in iterate_row_slices(regroup_blocks(blocks, multiple)):
        stored = np.empty(to_layout(block, layout).shape, block.dtype)
        copy_by_rows(block, to_bands_first(stored, layout))
        array[create_row_index(rows, layout)] = stored
