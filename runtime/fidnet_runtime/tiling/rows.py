"""Rows of a (bands, rows, columns) cube in blocks of changing heights."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_device


class RowQueue:
    def __init__(self, source: Iterable[Array] = ()) -> None:
        self._source = iter(source)
        self.blocks: deque[Array] = deque()
        self.rows = 0

    def add(self, block: Array) -> None:
        self.blocks.append(block)
        self.rows += block.shape[1]

    def fill(self, rows: int) -> bool:
        """Read from the source until `rows` rows are queued. Return False if it ends first."""
        while self.rows < rows and (block := next(self._source, None)) is not None:
            self.add(block)
        return self.rows >= rows

    def peek(self, count: int, bands: Array | slice = slice(None)) -> Array:
        """Return the first rows, with any masks, laid out in memory like the blocks.

        It may be a view.
        """
        parts, remaining_count = [], count
        if not isinstance(bands, slice):
            bands = to_device(bands, like=self.blocks[0], dtype=np.intp)
        for block in self.blocks:
            if remaining_count > 0:
                parts.append(block[bands, :remaining_count])
                remaining_count -= block.shape[1]
        if len(parts) == 1:
            return parts[0]
        if not isinstance(parts[0], np.ndarray):
            return np.concatenate(parts, axis=1)
        shape = (len(parts[0]), min(count, self.rows), parts[0].shape[2])
        rows = np.empty_like(parts[0], shape=shape, subok=False)
        for extent, part in iterate_row_slices(parts):
            rows[:, extent] = part
        if any(map(np.ma.is_masked, parts)):
            return np.ma.MaskedArray(rows, np.hstack(list(map(np.ma.getmaskarray, parts))))
        return rows

    def copy(self) -> "RowQueue":
        """Return a queue of the same blocks, without the source."""
        queue = RowQueue()
        queue.blocks, queue.rows = self.blocks.copy(), self.rows
        return queue

    def peek_last(self, count: int) -> Array:
        """Return up to `count` of the last rows."""
        tail = self.copy()
        tail.drop(max(0, self.rows - count))
        return tail.peek(count)

    def drop(self, count: int) -> None:
        self.rows -= count
        while self.blocks and count >= self.blocks[0].shape[1]:
            count -= self.blocks.popleft().shape[1]
        if count:
            self.blocks[0] = self.blocks[0][:, count:]

    def take(self, count: int) -> Array:
        is_first_block = self.blocks[0].shape[1] == min(count, self.rows)
        rows = self.blocks[0] if is_first_block else self.peek(count)
        self.drop(rows.shape[1])
        return rows


def regroup_blocks(blocks: Iterable[Array], multiple: int) -> Iterator[Array]:
    """Yield blocks whose heights, except the last, are multiples of `multiple`."""
    queue = RowQueue(blocks)
    while queue.fill(multiple):
        yield queue.take(queue.rows // multiple * multiple)
    if queue.rows:
        yield queue.take(queue.rows)


def iterate_row_slices(blocks: Iterable[Array]) -> Iterator[tuple[slice, Array]]:
    """Yield each block with the rows that it covers."""
    top = 0
    for block in blocks:
        yield slice(top, top + block.shape[1]), block
        top += block.shape[1]
