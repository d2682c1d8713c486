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


def copy_with_nan(values: Array, floats: Array) -> bool:
    """Copy (bands, rows, columns) `values` into `floats`, with NaN for each nodata sample.

    Returns:
        False if there is certainly none.
    """
    is_masked = isinstance(values, np.ma.MaskedArray)
    samples = np.ma.getdata(values) if is_masked else values
    copy_by_rows(samples, floats)
    may_have_nodata = values.dtype.kind != "u" and not (
        float(samples.min()) > _HIGHEST_FILL and float(samples.max()) < 1e36
    )
    if may_have_nodata:
        np.copyto(floats, np.nan, where=find_nodata(floats))
    if has_mask := is_masked and np.ma.is_masked(values):
        floats[np.ma.getmask(values)] = np.nan
    return may_have_nodata or has_mask


def reduce_extreme(values: Array, axis: int, is_maximum: bool) -> Array:
    """Return the maximum or minimum along `axis` without NaN, and with no warning if all are."""
    if isinstance(values, np.ndarray):
        return np.asarray((np.fmax if is_maximum else np.fmin).reduce(values, axis))
    filled = np.where(np.isnan(values), -np.inf if is_maximum else np.inf, values)
    extreme: Array = filled.max(axis) if is_maximum else filled.min(axis)
    return np.where(np.isinf(extreme), np.nan, extreme)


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
