"""fidnet stream"""

import json
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click
import numpy as np

from fidnet_runtime.calibration.acquisition import Scan
from fidnet_runtime.cli.base import Command, format_arguments_as_flags
from fidnet_runtime.cli.options import DTYPE_CHOICE, denoiser_options
from fidnet_runtime.core.arrays import check_size
from fidnet_runtime.core.errors import FIDNetError, InputError
from fidnet_runtime.denoiser import Denoiser
from fidnet_runtime.findings import Findings
from fidnet_runtime.streaming.monitoring import StreamMonitor
from fidnet_runtime.streaming.pipes import RowReader, write_rows
from fidnet_runtime.streaming.stream import Stream
from fidnet_runtime.summary import describe_calibration, format_pixels

DEFAULT_FLUSH_SECONDS, STATUS_INTERVAL_SECONDS = 0.5, 10.0
# As shells report a program that a signal ended.
SIGNAL_EXIT_BASE, BROKEN_PIPE_EXIT_STATUS = 128, 141


@click.command(cls=Command)
@click.option(
    "--columns", type=click.IntRange(1), help="Pixels in a row [default: the camera file's]."
)
@click.option("--bands", type=click.IntRange(1), help="Samples in a pixel [default: the same].")
@click.option("--dtype", type=DTYPE_CHOICE, metavar="TYPE", required=True, help="Such as uint16.")
@click.option(
    "--out-dtype", type=DTYPE_CHOICE, metavar="TYPE", default="float32", help="[default: float32]"
)
@click.option(
    "--layout",
    type=click.Choice(["hwb", "hbw"]),
    default="hwb",
    help="A row holds pixel after pixel, as in BIP [default], or band after band, as in BIL.",
)
@click.option(
    "--delay",
    type=click.IntRange(0),
    metavar="ROWS",
    help="Hold back at most this many rows, such as 16 [default: as many as a file needs].",
)
@click.option(
    "--flush-after",
    type=click.FloatRange(0, 3600, min_open=True),
    metavar="SECONDS",
    help=f"Write all rows after so long a pause [default: {DEFAULT_FLUSH_SECONDS} with --delay].",
)
@click.option("--json", "as_json", is_flag=True, help="Write the status as lines of JSON.")
@click.option("--metrics-port", type=click.IntRange(1, 65535), help="Serve Prometheus metrics.")
@click.option("--metrics-address", default="127.0.0.1", help="Where [default: 127.0.0.1].")
@denoiser_options
def stream(
    columns: int | None,
    bands: int | None,
    dtype: str,
    out_dtype: str,
    layout: str,
    delay: int | None,
    flush_after: float | None,
    as_json: bool,
    metrics_port: int | None,
    metrics_address: str,
    **settings: Any,
) -> None:
    """Read raw rows on standard input, and write clean ones on standard output.

    Both are bare samples in this machine's byte order. Findings go to standard error.
    """
    if sys.stdin.isatty() or sys.stdout.isatty():
        raise InputError("the rows are binary; connect standard input and output to pipes or files")
    if not (settings["camera"] or (columns and bands)):
        raise click.UsageError("give --columns and --bands, or a --camera file")
    pause_seconds = flush_after or (math.inf if delay is None else DEFAULT_FLUSH_SECONDS)
    log = _StatusLog(as_json)
    with ExitStack() as exit_stack:
        denoiser = exit_stack.enter_context(Denoiser(**settings))
        stored = denoiser.processor.camera.frame_shape if denoiser.processor.camera else (0, 0)
        columns, bands = columns or stored[0], bands or stored[1]
        check_size((bands, 1, columns))
        shape = (columns, bands) if layout == "hwb" else (bands, columns)
        denoiser.processor.prepare_engines(bands, columns, is_online=delay is not None)
        reader = RowReader(shape, layout.index("b") - 1, np.dtype(dtype))
        signal_numbers = exit_stack.enter_context(_defer_signals(reader.request_stop))
        if denoiser.processor.is_calibrated and np.dtype(out_dtype).kind != "f":
            raise InputError("calibrated values need a float type; drop --out-dtype")
        if calibration := denoiser.processor.get_calibration(Scan(bands, columns, layout)):
            calibration.mark_findings(findings := Findings.create_empty((bands, 0, columns)))
            for sentence in describe_calibration(findings):
                log.write("notice", sentence, {"message": sentence})
        results = denoiser.stream(
            reader.iterate_rows(pause_seconds, denoiser.processor.is_calibrated),
            layout=layout,
            delay=delay,
        )
        monitor = StreamMonitor(results.status, reader.arrival_times)
        if metrics_port:
            exit_stack.enter_context(monitor.serve_metrics(metrics_address, metrics_port))
        try:
            _write_results(results, np.dtype(out_dtype), monitor, log)
        except BrokenPipeError:
            log.write_status("total", monitor)
            sys.exit(BROKEN_PIPE_EXIT_STATUS)
        except (FIDNetError, OSError) as error:
            if not as_json:
                raise
            log.write(
                "total", "", monitor.summarize() | {"error": format_arguments_as_flags(str(error))}
            )
            sys.exit(1)
        log.write_status("total", monitor)
    if signal_numbers:
        sys.exit(SIGNAL_EXIT_BASE + signal_numbers[0])


class _StatusLog:
    """Writes events to standard error, as sentences or as JSON."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json

    def write(self, event: str, sentence: str, fields: dict[str, Any]) -> None:
        click.echo(json.dumps({"event": event, **fields}) if self._as_json else sentence, err=True)

    def write_status(self, event: str, monitor: StreamMonitor) -> None:
        sentence = (
            "{rows_out} rows written, at {rows_per_second:.0f} a second; backlog {backlog}; "
            "median noise {median_noise:.3g}"
        )
        self.write(event, sentence.format_map(fields := monitor.summarize()), fields)


def _write_results(
    results: Stream, dtype: np.dtype[Any], monitor: StreamMonitor, log: _StatusLog
) -> None:
    next_status_time, was_frozen = -math.inf, False
    for rows in results:
        write_rows(rows, dtype)
        monitor.record_rows(len(rows))
        if pixels := results.status.new_dead_pixels:
            log.write("dead_pixels", f"Filled in: {format_pixels(pixels)}", {"pixels": pixels})
        if (is_frozen := results.status.is_frozen) and not was_frozen:
            sentence = (
                f"The camera is frozen: its rows are identical at row {results.status.rows_out}."
            )
            log.write("frozen", sentence, {"rows_out": results.status.rows_out})
        was_frozen = is_frozen
        if time.monotonic() > next_status_time:
            log.write_status("status", monitor)
            next_status_time = time.monotonic() + STATUS_INTERVAL_SECONDS


@contextmanager
def _defer_signals(request_stop: Callable[[], None]) -> Iterator[list[int]]:
    """Yield the list of the SIGINT or SIGTERM that arrives. A second one ends the process."""
    signal_numbers: list[int] = []

    def handle_signal(number: int, _: object) -> None:
        signal_numbers.append(number)
        signal.signal(number, signal.SIG_DFL)
        request_stop()

    with ExitStack() as exit_stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            exit_stack.callback(signal.signal, number, signal.signal(number, handle_signal))
        yield signal_numbers
