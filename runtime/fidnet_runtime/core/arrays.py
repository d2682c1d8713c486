"""Array types and axis orders. Inside the runtime a cube is (bands, rows, columns)."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fidnet_runtime.core.errors import InputError

Array = NDArray[Any]
BoolArray = NDArray[np.bool_]
Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]

# h: rows, w: columns, b: bands
LAYOUTS = ("hwb", "bhw", "hbw", "whb", "bwh", "wbh")
DEFAULT_LAYOUT = "hwb"
_INTERNAL_LAYOUT = "bhw"
MAX_BAND_COUNT, MAX_ROW_SAMPLE_COUNT = 4096, 16_000_000
_SAMPLES_PER_CHUNK, _SAMPLES_IN_CACHE = 2_000_000, 100_000


def check_cube(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if len(shape) != 3:
        remedy = "pass one cube at a time" if len(shape) > 3 else "reshape it into one"
        raise InputError(
            f"the array has shape {shape}, but a cube has three axes "
            f"(rows, columns, bands); {remedy}"
        )
    if 0 in shape:
        raise InputError(f"the array of shape {shape} is empty; check how it was saved")
    if dtype.kind not in "iuf":
        raise InputError(f"the array holds {dtype} values; convert it to integers or floats")


def check_size(shape: tuple[int, ...]) -> None:
    """Raise InputError if a (bands, rows, columns) shape exceeds the limits.

    Time grows with the cube of the band count, and memory with a row.
    """
    bands, _, columns = shape
    if bands > MAX_BAND_COUNT:
        raise InputError(
            f"the cube has {bands:,} bands, and the limit is {MAX_BAND_COUNT:,}; check the layout, "
            "or bin the bands"
        )
    if bands * columns > MAX_ROW_SAMPLE_COUNT:
        raise InputError(
            f"a row has {bands * columns:,} samples, and the limit is {MAX_ROW_SAMPLE_COUNT:,}; "
            "cut the cube into narrower strips"
        )


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise InputError(f"unknown layout {layout!r}; choose from {', '.join(LAYOUTS)}")


def to_bands_first(values: Array, layout: str) -> Array:
    """Return a (bands, rows, columns) view of a cube."""
    check_layout(layout)
    check_cube(values.shape, values.dtype)
    return values.transpose([layout.index(axis) for axis in _INTERNAL_LAYOUT])


def to_layout(cube: Array, layout: str) -> Array:
    """Return the view of a (bands, rows, columns) cube that has this layout."""
    return cube.transpose([_INTERNAL_LAYOUT.index(axis) for axis in layout])


def index_along_axis(axis: int, extent: slice | Array) -> tuple[slice | Array, ...]:
    """Return an index that applies to one axis."""
    return (*[slice(None)] * axis, extent)


def copy_by_rows(source: Array, target: Array) -> None:
    """Copy between (bands, rows, columns) views, in row blocks that fit the processor's cache."""
    if not isinstance(source, np.ndarray):
        target[...] = source
        return
    chunks = split_row_chunks(source.shape, _SAMPLES_IN_CACHE)
    if not (target.strides[0] < target.strides[2] and source.strides[0] > source.strides[2]):
        for rows in chunks:
            target[rows] = source[rows]
        return
    # Reading across bands is slow if they lie far apart, or a power of two apart. So their rows
    # are first gathered, at a distance that spreads them over the cache.
    bands, height, columns = source[chunks[0]].shape
    buffer = np.empty((bands, height * columns // 32 * 32 + 48), source.dtype)
    gathered = buffer[:, : height * columns].reshape(bands, height, columns)
    for rows in chunks:
        block = gathered[:, : source[rows].shape[1]]
        block[...] = source[rows]
        target[rows] = block


def split_into_blocks(array: Array, factor: int = 1) -> list[slice]:
    """Return slices of the first axis that fit a processor's cache, or one slice on a GPU.

    `factor` enlarges them, for a type of fewer than 32 bits.
    """
    item_size = max(1, math.prod(array.shape[1:]))
    fitting_count = 2 * factor * _SAMPLES_IN_CACHE // item_size
    step = max(1, fitting_count if isinstance(array, np.ndarray) else len(array))
    return [slice(start, start + step) for start in range(0, len(array), step)]


def choose_float_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """float32, or float64 if this type needs it."""
    return np.result_type(dtype.newbyteorder("="), np.float32)


def split_row_chunks(
    shape: tuple[int, ...], samples: int = _SAMPLES_PER_CHUNK
) -> list[tuple[slice, slice]]:
    """Return indices that cut a cube into row blocks, by default small enough for float64."""
    bands, rows, columns = shape
    step = max(1, samples // (bands * columns))
    return [np.s_[:, top : top + step] for top in range(0, rows, step)]


def cast_without_wrapping(values: Array, target: np.dtype[Any]) -> Array:
    """Round to an integer type's nearest value, within its range."""
    if target.kind == "f":
        if target.itemsize < values.itemsize:
            values = values.clip(np.finfo(target).min, np.finfo(target).max)
        return values.astype(target, copy=False)
    limits = np.iinfo(target)
    # The largest 64-bit integers round up as floats, and would then wrap.
    highest = limits.max if float(limits.max) == limits.max else np.nextafter(float(limits.max), 0)
    rounded = np.rint(values, dtype=np.result_type(values.dtype, target.newbyteorder("=")))
    return np.clip(rounded, limits.min, highest, out=rounded).astype(target)
