"""A buffer pool, which reuses memory from one section to the next.

The system clears every page of a large new array, which takes longer than several passes over it.
CuPy has such a pool of its own.
"""

import math
import threading
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import is_on_gpu

_MIN_POOLED_BYTES = 1_500_000  # the C library reuses smaller blocks itself
_MAX_SIZE_RATIO = 2.5  # times the requested size


class _BufferPool(threading.local):
    """The free memory of one thread, which is released when the thread ends."""

    def __init__(self) -> None:
        self.blocks: deque[Array] | None = None


_pool = _BufferPool()


def enable_buffer_pool() -> None:
    """Pool the memory of this thread's arrays until the thread ends."""
    _pool.blocks = deque()


@contextmanager
def reuse_buffers(blocks: deque[Array]) -> Iterator[None]:
    """Allocate this thread's arrays from the pool `blocks`, within the context."""
    previous, _pool.blocks = _pool.blocks, blocks
    try:
        yield
    finally:
        _pool.blocks = previous


def allocate_array(
    like: Array, shape: tuple[int, ...] | None = None, dtype: DTypeLike = "f4"
) -> Array:
    """Return an empty array in C order on the device of `like`, by default of its shape."""
    shape, free_blocks = like.shape if shape is None else shape, _pool.blocks
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if is_on_gpu(like) or free_blocks is None or size < _MIN_POOLED_BYTES:
        return np.empty(shape, dtype, like=like if is_on_gpu(like) else None)
    block = _take_block(free_blocks, size)
    # Views keep this array alive, since a memoryview hides the block from them.
    array = np.frombuffer(block.data, dtype, math.prod(shape))
    weakref.finalize(array, _release_block, weakref.ref(free_blocks), block)
    return array.reshape(shape)


def _take_block(free_blocks: deque[Array], size: int) -> Array:
    """Return the smallest block that fits.

    A new one replaces the largest of those that are too small.
    """
    free = sorted((free_blocks.popleft() for _ in range(len(free_blocks))), key=len)
    index = bisect_left(free, size, key=len)
    if index < len(free) and len(free[index]) <= _MAX_SIZE_RATIO * size:
        block = free.pop(index)
    else:
        del free[max(0, index - 1) : index]
        block = np.empty(size, np.uint8)
    free_blocks.extend(free)
    return block


def _release_block(owner: "weakref.ref[deque[Array]]", block: Array) -> None:
    if (free_blocks := owner()) is not None:
        free_blocks.append(block)
