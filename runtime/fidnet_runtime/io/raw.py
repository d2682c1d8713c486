"""An array stored as bare samples in C order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.errors import InputError


@dataclass(frozen=True)
class RawArray:
    """Not memory-mapped: pages would stay resident, and a full disk would crash the process."""

    file: IO[bytes]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def count_surplus_bytes(self) -> int:
        """Return the bytes after the last sample."""
        size = self.file.seek(0, 2)
        if size < self.end:
            raise InputError(
                f"it is cut off, at {size:,} of {self.end:,} bytes; copy or save it again"
            )
        return size - self.end

    def __getitem__(self, box: tuple[slice, ...]) -> Array:
        values = np.empty([len(span) for span in self._compute_spans(box)], self.dtype)
        for position, run in self._iterate_runs(box, values):
            self.file.seek(position)
            if self.file.readinto(run) < len(run):  # type: ignore[attr-defined]
                raise InputError("it was cut off while it was being read")
        return values

    def __setitem__(self, box: tuple[slice, ...], values: Array) -> None:
        for position, run in self._iterate_runs(box, np.ascontiguousarray(values, self.dtype)):
            self.file.seek(position)
            self.file.write(run)

    def _compute_spans(self, box: tuple[slice, ...]) -> list[range]:
        return [range(size)[part] for size, part in zip(self.shape, box, strict=True)]

    def _iterate_runs(
        self, box: tuple[slice, ...], values: Array
    ) -> Iterator[tuple[int, memoryview]]:
        """Yield the file offset and the bytes of each contiguous run of the box."""
        spans = self._compute_spans(box)
        split_axis = max(
            (axis for axis, span in enumerate(spans) if len(span) < self.shape[axis]), default=0
        )
        starts = [*spans[:split_axis], *(span[:1] for span in spans[split_axis:])]
        run_starts = np.ravel_multi_index(np.ix_(*starts), self.shape).ravel()
        content, length = values.reshape(-1).view(np.uint8).data, values.nbytes // len(run_starts)
        for index, position in enumerate((run_starts * self.dtype.itemsize + self.offset).tolist()):
            yield position, content[index * length : (index + 1) * length]
