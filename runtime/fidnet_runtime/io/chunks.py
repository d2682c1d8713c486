"""Reads and writes a chunked array by rows, in a time that grows only with its size."""

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.atomic import check_free_space
from fidnet_runtime.io.raw import RawArray
from fidnet_runtime.io.source import MAX_BLOCK_BYTES, Request, Samples, write_blocks
from fidnet_runtime.io.stored import StoredCube

_SLAB_BYTES = 64_000_000


def _choose_row_multiple(dataset: StoredCube, layout: str) -> int | None:
    """Return the height of a chunk; None if a row of chunks is too much to hold."""
    axis = layout.index("h")
    # Without chunks, rows on the last axis are as slow to pick out as those of one tall chunk.
    height = (dataset.chunks or (1, 1, dataset.shape[2]))[axis]
    fits = (
        dataset.nbytes // dataset.shape[axis] * min(height, dataset.shape[axis]) <= MAX_BLOCK_BYTES
    )
    return height if fits or height == 1 else None


def _iterate_slabs(dataset: StoredCube) -> Iterator[tuple[slice, ...]]:
    """Boxes of whole chunks, as long in the last axes as memory allows."""
    sizes = list(dataset.chunks or (1, 1, 1))
    for axis in (2, 1, 0):
        chunk_count = max(1, _SLAB_BYTES // (math.prod(sizes) * dataset.dtype.itemsize))
        sizes[axis] = min(sizes[axis] * chunk_count, dataset.shape[axis])
    for corner in itertools.product(*map(range, (0, 0, 0), dataset.shape, sizes)):
        yield tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))


def prepare_row_access(dataset: StoredCube, layout: str, request: Request) -> tuple[Samples, int]:
    """Return the samples, and the multiple in which their rows are best read."""
    if multiple := _choose_row_multiple(dataset, layout):
        return dataset, multiple
    check_free_space(request.temporary_directory or Path(gettempdir()), dataset.nbytes)
    file = request.exit_stack.enter_context(TemporaryFile(dir=request.temporary_directory))  # noqa: SIM115
    unpacked = RawArray(file, 0, dataset.shape, dataset.dtype)
    for slab in _iterate_slabs(dataset):
        unpacked[slab] = dataset[slab]
    return unpacked, 1


def write_rows(
    dataset: StoredCube, layout: str, blocks: Iterable[Array], temporary_directory: Path
) -> None:
    if multiple := _choose_row_multiple(dataset, layout):
        write_blocks(dataset, layout, blocks, multiple)
        return
    with TemporaryFile(dir=temporary_directory) as file:
        unpacked = RawArray(file, 0, dataset.shape, dataset.dtype)
        write_blocks(unpacked, layout, blocks)
        for slab in _iterate_slabs(dataset):
            dataset[slab] = unpacked[slab]
