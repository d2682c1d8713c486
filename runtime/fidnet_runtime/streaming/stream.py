"""The iterator that `Denoiser.stream` returns, and its status."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.findings import Findings
from fidnet_runtime.tiling.sections import Rows

_MIN_FROZEN_ROW_COUNT = 8  # a driver may repeat a few rows in place of dropped ones
_RATE_WINDOW_SECONDS = 5.0  # the time constant of `rows_per_second`


@dataclass
class Status:
    """What a stream has found so far. Bands and columns count from 0.

    Attributes:
        rows_in, rows_out: the rows that it has taken, and given back.
        rows_per_second: over the last few seconds, with any waiting for the camera.
        noise: each band's standard deviation in the latest rows, in the result's unit.
        dead_pixels: the (column, band) of every dead or hot detector pixel that was filled in.
        new_dead_pixels: those that were first seen in the latest rows.
        is_frozen: the latest rows are identical, noise and all, as those of a stalled camera.
    """

    rows_in: int = 0
    rows_out: int = 0
    rows_per_second: float = 0.0
    noise: Array = field(default_factory=lambda: np.zeros(0))
    dead_pixels: set[tuple[int, int]] = field(default_factory=set)
    new_dead_pixels: list[tuple[int, int]] = field(default_factory=list)
    is_frozen: bool = False

    @property
    def backlog(self) -> int:
        """The rows that are pending."""
        return self.rows_in - self.rows_out


class Stream(Iterator[Any]):
    """An iterator over blocks of denoised rows. Its `status` is up to date after each of them."""

    def __init__(
        self,
        blocks: Iterable[Array | None],
        denoise: Callable[[Iterable[Array]], Iterator[Rows[Findings]]],
        convert_rows: Callable[[Rows[Findings]], Any],
    ) -> None:
        self.status = Status()
        self._blocks, self._has_ended = iter(blocks), False
        self._failure: BaseException | None = None
        self._last_row, self._repeated_count = b"", 0
        self._results = self._iterate_results(denoise, convert_rows)

    def __next__(self) -> Any:
        return next(self._results)

    def close(self) -> None:
        """Stop early. The rows that are pending are dropped."""
        self._results.close()

    def _iterate_results(
        self,
        denoise: Callable[[Iterable[Array]], Iterator[Rows[Findings]]],
        convert_rows: Callable[[Rows[Findings]], Any],
    ) -> Generator[Any, None, None]:
        last, recent_rows, recent_seconds = time.perf_counter(), 0.0, 0.0
        while not self._has_ended:
            for rows in denoise(self._iterate_until_pause()):
                now = time.perf_counter()
                elapsed, last = now - last, now
                decay = np.exp(-elapsed / _RATE_WINDOW_SECONDS)
                recent_rows = decay * recent_rows + rows.denoised.shape[1]
                recent_seconds = decay * recent_seconds + elapsed
                self.status.rows_per_second = float(recent_rows / recent_seconds)
                self._update_status(rows)
                yield convert_rows(rows)
        if self._failure:
            raise self._failure

    def _iterate_until_pause(self) -> Iterator[Array]:
        try:
            for block in self._blocks:
                if block is None:
                    return
                self.status.rows_in += block.shape[1]
                yield block
        except (Exception, KeyboardInterrupt) as error:  # it is raised once the rows are out
            self._failure = error
        self._has_ended = True

    def _update_status(self, rows: Rows[Findings]) -> None:
        status, (bands, count, columns) = self.status, rows.denoised.shape
        findings = Findings.create_empty((bands, 0, columns))
        findings.add(rows.diagnostics)
        status.rows_out += count
        status.noise = findings.noise
        row = to_host(rows.original[:, -1]).tobytes()
        self._repeated_count = (self._repeated_count + count) * (row == self._last_row)
        self._last_row, status.is_frozen = row, self._repeated_count >= _MIN_FROZEN_ROW_COUNT
        status.new_dead_pixels = sorted(set(findings.dead_pixels) - status.dead_pixels)
        status.dead_pixels.update(status.new_dead_pixels)
