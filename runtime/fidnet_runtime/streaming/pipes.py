"""Bare rows on standard input and output."""

import math
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from fidnet_runtime.core.arrays import Array, cast_without_wrapping
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.streaming.alignment import (
    CONFIRMING_ROW_COUNT,
    PatternShiftDetector,
    ShiftDetector,
    SpectrumShiftDetector,
)

# Beyond either, the camera's writes block.
MAX_BUFFERED_BYTES, MAX_BUFFERED_ROWS = 128_000_000, 1000
PIPE_CAPACITY_BYTES = 65_536  # Linux's default; so much is still read after a stop
POLL_SECONDS = 0.1


class RowReader:
    """Reads standard input on a thread, so that a pause in it can be timed.

    Attributes:
        arrival_times: the monotonic time of each row that has been read, until it is taken out.
    """

    def __init__(self, shape: tuple[int, int], band_axis: int, dtype: np.dtype[Any]) -> None:
        self._shape, self._dtype, self._size = shape, dtype, math.prod(shape) * dtype.itemsize
        self._band_axis = band_axis
        self._queue: queue.Queue[bytearray | OSError] = queue.Queue(
            min(1 + MAX_BUFFERED_BYTES // self._size, MAX_BUFFERED_ROWS)
        )
        self._byte_count, self._byte_limit = 0, math.inf
        self.arrival_times: deque[float] = deque()
        threading.Thread(target=self._read_rows, daemon=True).start()

    def request_stop(self) -> None:
        """End after the rows that have been sent already. A signal handler may call this."""
        self._byte_limit = min(self._byte_limit, self._byte_count + PIPE_CAPACITY_BYTES)

    def _read_rows(self) -> None:
        """End with a row that is short or empty. Python's buffered file would block the exit."""
        try:
            while self._byte_count < self._byte_limit:
                row = bytearray()
                while len(row) < self._size and (content := os.read(0, self._size - len(row))):
                    row += content
                    self._byte_count += len(content)
                if len(row) < self._size:
                    self._queue.put(row)
                    return
                self.arrival_times.append(time.monotonic())
                self._queue.put(row)
            self._queue.put(bytearray())
        except OSError as error:
            self._queue.put(error)

    def _take_row(self, timeout: float) -> bytearray | None:
        """Return None after `timeout` seconds, and an empty row if the input idles after a stop."""
        deadline = time.monotonic() + timeout
        while (remaining := deadline - time.monotonic()) > 0:
            is_stopping = self._byte_limit < math.inf
            try:
                row = self._queue.get(
                    timeout=POLL_SECONDS if is_stopping else min(POLL_SECONDS, remaining)
                )
            except queue.Empty:
                if is_stopping:
                    return bytearray()
                continue
            if isinstance(row, OSError):
                raise row
            return row
        return None

    def iterate_rows(self, pause_seconds: float, has_fixed_pattern: bool) -> Iterator[Array | None]:
        """Yield blocks of one row, and None at each pause of `pause_seconds`."""
        row_count, timeout = 0, pause_seconds
        detectors: list[ShiftDetector] = [SpectrumShiftDetector()]
        detectors += [PatternShiftDetector()] * has_fixed_pattern
        while (content := self._take_row(timeout)) is None or len(content) == self._size:
            timeout = math.inf if content is None else pause_seconds
            if content is None:
                yield None
                continue
            row = np.frombuffer(content, self._dtype).reshape(self._shape)
            if any(
                detector.detect_shift(row.swapaxes(self._band_axis, 1)) for detector in detectors
            ):
                raise InputError(
                    f"the input has lost samples: rows {row_count - CONFIRMING_ROW_COUNT} "
                    f"to {row_count - 1} are misaligned; discard those, and restart the camera"
                )
            row_count += 1
            yield row[None]
        if content and self._byte_limit == math.inf:
            raise InputError(
                f"the last row is cut off, at {len(content):,} of {self._size:,} bytes; the others "
                "were written, but check --columns, --bands and --dtype"
            )


def write_rows(rows: Array, dtype: np.dtype[Any]) -> None:
    """Write all of `rows` to standard output, whatever signals arrive."""
    finite = rows if dtype.kind == "f" else np.nan_to_num(rows)
    content = np.ascontiguousarray(cast_without_wrapping(finite, dtype)).data.cast("B")
    while content:
        content = content[os.write(1, content) :]
