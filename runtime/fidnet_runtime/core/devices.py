"""Transfers between the host and a GPU, whose memory CuPy holds."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fidnet_runtime.core.arrays import Array, choose_float_dtype, copy_by_rows

_CUDA_DEVICE_TYPES = (2, 13)  # DLPack's kDLCUDA and kDLCUDAManaged


def is_on_gpu(array: object) -> bool:
    """Return whether `array` is a CuPy array, a CUDA tensor or the like."""
    get_device = (
        None if isinstance(array, np.ndarray) else getattr(array, "__dlpack_device__", None)
    )
    return get_device is not None and get_device()[0] in _CUDA_DEVICE_TYPES


def to_host(array: Any) -> Array:
    """Return a NumPy or CuPy array as a NumPy array. On a GPU this waits for the queued work."""
    return np.asarray(array.get() if is_on_gpu(array) else array)


def to_device(host_values: ArrayLike, *, like: Array, dtype: DTypeLike = np.float32) -> Array:
    """Return `host_values` on the device of the NumPy or CuPy array `like`."""
    return np.asarray(np.asarray(host_values, dtype), like=like if is_on_gpu(like) else None)


def get_address(array: Any) -> int:
    """Return the address of a contiguous NumPy or CuPy array, in its own device's memory."""
    return int(array.data.ptr if is_on_gpu(array) else array.ctypes.data)


def synchronize_device(array: Array) -> None:
    """Wait for this thread's queued work on `array`. Another thread may use another stream."""
    if is_on_gpu(array):
        import cupy

        cupy.cuda.get_current_stream().synchronize()


def _get_memory_order(array: Array) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def upload_rows(rows: Array) -> Array:
    """Copy `rows` to the GPU in their own type and order. Masked samples become NaN."""
    import cupy

    if np.ma.is_masked(rows):
        rows = np.ma.filled(rows.astype(choose_float_dtype(rows.dtype)), np.nan)
    order = _get_memory_order(rows)
    dtype = rows.dtype.newbyteorder("=") if rows.itemsize <= 8 else np.dtype(float)
    uploaded: Array = cupy.asarray(np.asarray(rows).transpose(order).astype(dtype, copy=False))
    return uploaded.transpose([order.index(axis) for axis in range(rows.ndim)])


def copy_rows(source: Array, target: Array) -> None:
    """Copy between (bands, rows, columns) views. `target` may be on the host if `source` is not."""
    if is_on_gpu(source) == is_on_gpu(target):
        copy_by_rows(source, target)
        return
    order = _get_memory_order(target)
    contiguous: Any = source.transpose(order).copy(order="C")  # the GPU reorders far faster
    target = target.transpose(order)
    if target.flags.c_contiguous and target.dtype == source.dtype:
        contiguous.get(out=target)
    else:
        target[...] = contiguous.get()


def match_device(array: Array, like: Array) -> Array:
    """Return `array`, uploaded if it is on the host and `like` is on a GPU."""
    needs_upload = is_on_gpu(like) and not is_on_gpu(array)
    return to_device(array, like=like, dtype=array.dtype) if needs_upload else array
