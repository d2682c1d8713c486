"""Rows of a (bands, rows, columns) cube in blocks of changing heights."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from fidnet_runtime.core.arrays import Array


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

    def peek_blocks(self, count: int) -> list[Array]:
        """Return views of the first `count` rows."""
        return [
            block[:, : count - rows.start]
            for rows, block in iterate_row_slices(self.blocks)
            if rows.start < count
        ]

    def peek(self, count: int) -> Array:
        """Return the first `count` rows. It may be a view."""
        return concatenate_rows(self.peek_blocks(count))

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


def concatenate_rows(blocks: list[Array]) -> Array:
    """Return the rows of `blocks`, with any masks, laid out in memory like the first one."""
    if len(blocks) == 1:
        return blocks[0]
    if not isinstance(blocks[0], np.ndarray):
        return np.concatenate(blocks, axis=1)
    shape = (len(blocks[0]), sum(block.shape[1] for block in blocks), blocks[0].shape[2])
    rows = np.empty_like(blocks[0], shape=shape, subok=False)
    for extent, block in iterate_row_slices(blocks):
        rows[:, extent] = block
    if any(map(np.ma.is_masked, blocks)):
        return np.ma.MaskedArray(rows, np.hstack(list(map(np.ma.getmaskarray, blocks))))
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
