"""Samples that hold no measurement."""

import numpy as np

from fidnet_runtime.core.arrays import Array, choose_float_dtype, copy_by_rows
from fidnet_runtime.core.buffers import allocate_array

# What common tools write where there are no data. One of them would distort a scene's scale.
_FILL_VALUES = (-9999, -(2**15), -(2**31), float(np.float32(9.96921e36)))
_HIGHEST_FILL = max(fill for fill in _FILL_VALUES if fill < 0)
_FLOAT32_EXTREMES = (3.4e38, 3.403e38)  # the largest float32, however it was rounded in print


def to_float_with_nan(values: Array) -> Array:
    """Return a copy of a cube in C order, with NaN for each no-data sample."""
    floats = allocate_array(values, dtype=choose_float_dtype(values.dtype))
    copy_with_nan(values, floats)
    return floats


def copy_with_nan(values: Array, floats: Array) -> None:
    """Copy (bands, rows, columns) `values` into `floats`, with NaN for each nodata sample."""
    is_masked = isinstance(values, np.ma.MaskedArray)
    samples = np.ma.getdata(values) if is_masked else values
    copy_by_rows(samples, floats)
    if values.dtype.kind != "u":
        lowest, highest = float(samples.min()), float(samples.max())
        if not (lowest > _HIGHEST_FILL and highest < 1e36):
            np.copyto(floats, np.nan, where=find_nodata(floats))
    if is_masked and np.ma.is_masked(values):
        floats[np.ma.getmask(values)] = np.nan


def find_nodata(values: Array) -> Array:
    """Return the mask of a float array's values that are not finite, or are common fill values."""
    nodata_mask: Array = ~np.isfinite(values)
    for fill in _FILL_VALUES:
        nodata_mask |= values == fill
    with np.errstate(over="ignore"):
        minimum, maximum = np.array(_FLOAT32_EXTREMES, values.dtype)
    magnitude = abs(values)
    nodata_mask |= (magnitude >= minimum) & (magnitude <= maximum)
    return nodata_mask
