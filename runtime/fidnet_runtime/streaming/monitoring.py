"""A piped stream's status, for logs and for Prometheus."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fidnet_runtime.core.errors import InputError
from fidnet_runtime.streaming.stream import Status

LATENCY_HISTORY_ROWS = 10_000
LATENCY_BUCKETS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)


class StreamMonitor:
    """Follows rows from their arrival until they are written.

    Args:
        arrival_times: of the rows that have been read, in order. Written rows are taken out.
    """

    def __init__(self, status: Status, arrival_times: deque[float]) -> None:
        self._status, self._arrival_times = status, arrival_times
        self._latencies: deque[float] = deque(maxlen=LATENCY_HISTORY_ROWS)
        self._written_count, self._max_latency = 0, 0.0
        self._histogram: Any = None
        self._counter: Any = None

    def record_rows(self, row_count: int) -> None:
        now = time.monotonic()
        for _ in range(row_count):
            self._latencies.append(latency := now - self._arrival_times.popleft())
            self._max_latency = max(self._max_latency, latency)
            if self._histogram:
                self._histogram.observe(latency)
                self._counter.inc()
        self._written_count += row_count

    def _get_noise(self) -> float:
        return float(np.median(noise)) if len(noise := self._status.noise) else 0.0

    def summarize(self) -> dict[str, Any]:
        """Return the totals. The latency's quantiles are those of the latest rows."""
        median, high = np.quantile(self._latencies or [0], [0.5, 0.99]).tolist()
        backlog = len(self._arrival_times)
        return {
            "rows_in": self._written_count + backlog,
            "rows_out": self._written_count,
            "backlog": backlog,
            "rows_per_second": self._status.rows_per_second,
            "latency_seconds": {"median": median, "p99": high, "max": self._max_latency},
            "median_noise": self._get_noise(),
            "dead_pixel_count": len(self._status.dead_pixels),
        }

    @contextmanager
    def serve_metrics(self, address: str, port: int) -> Iterator[None]:
        from prometheus_client import (
            CollectorRegistry,
            Counter,
            Gauge,
            Histogram,
            start_http_server,
        )

        registry = CollectorRegistry()
        self._counter = Counter("fidnet_rows_written", "Rows written.", registry=registry)
        self._histogram = Histogram(
            "fidnet_row_latency_seconds",
            "From a row's arrival until it is written.",
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        for name, description, function in (
            (
                "backlog_rows",
                "Rows that were read and not yet written.",
                lambda: len(self._arrival_times),
            ),
            ("rows_per_second", "Over the last few seconds.", lambda: self._status.rows_per_second),
            ("median_noise", "The median band's sigma, in the output's unit.", self._get_noise),
            ("dead_pixels", "Dead or hot detector pixels.", lambda: len(self._status.dead_pixels)),
            ("frozen", "1 while the camera repeats one row.", lambda: self._status.is_frozen),
        ):
            Gauge(f"fidnet_{name}", description, registry=registry).set_function(function)
        try:
            server, _ = start_http_server(port, address, registry)
        except OSError as error:
            raise InputError(
                f"cannot serve metrics on {address}, port {port} ({error.strerror}); choose "
                "another --metrics-port or --metrics-address"
            ) from error
        with server:
            try:
                yield
            finally:
                server.shutdown()
