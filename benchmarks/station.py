"""What an engineer plans on: rows a second, delay, start-up time and memory over many calls."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

from cubes import PERIOD_ROWS, generate_camera_rows, generate_noisy_cube
from fidnet_runtime import Denoiser, fit_camera
from fidnet_runtime.backends import BACKEND_NAMES
from fidnet_runtime.cli.base import Command
from fidnet_runtime.core.arrays import Array
from measuring import (
    Latency,
    describe_processor,
    format_target,
    get_peak_megabytes,
    measure_median_run,
    run_in_new_process,
)

TARGET_RATE, TARGET_WAIT_SECONDS, TARGET_START_UP = 300, 0.4, 0.3
COLUMN_COUNT, BAND_COUNT, DELAY_ROWS, SETTLING_ROWS = 640, 224, 16, 300
PACED_ROW_COUNT, ADDED_SIGMA = 1500, 120


def measure_stream(
    options: dict[str, Any], row_count: int, rate: float, delay: int | None
) -> tuple[float, Array, float]:
    """Return the rows a second after settling, each row's wait, and the peak megabytes.

    A wait counts from when a camera at `rate` would have had the row. At a finite rate, the noise
    triples halfway through.
    """
    denoiser = Denoiser(**options)
    frames = list(generate_camera_rows(row_count, COLUMN_COUNT, BAND_COUNT))
    if rate < np.inf:
        rng = np.random.default_rng(0)
        noisier = [
            rng.normal(frame, ADDED_SIGMA).clip(0).astype("u2") for frame in frames[:PERIOD_ROWS]
        ]
        frames[row_count // 2 :] = (
            noisier[row % PERIOD_ROWS] for row in range(row_count // 2, row_count)
        )
    start, finished = time.perf_counter(), np.zeros(0)

    def generate_rows() -> Iterator[Array]:
        for row, frame in enumerate(frames):
            time.sleep(max(0, start + row / rate - time.perf_counter()))
            yield frame

    for block in denoiser.stream(generate_rows(), delay=delay):
        finished = np.r_[finished, np.full(len(block), time.perf_counter() - start)]
    settled = np.searchsorted(finished, finished[SETTLING_ROWS], "right") if delay else 0
    seconds = finished[-1] - (finished[settled - 1] if settled else 0)
    return (
        (row_count - settled) / seconds,
        finished - np.arange(row_count) / rate,
        get_peak_megabytes(),
    )


def fit_camera_file(directory: Path) -> Path:
    np.save(directory / "rows.npy", generate_noisy_cube(PERIOD_ROWS, COLUMN_COUNT, BAND_COUNT))
    fit_camera([directory / "rows.npy"], directory / "camera.npz", layout="hwb")
    return directory / "camera.npz"


def _measure_memory_growth(backend: str | None, calls: int) -> list[float]:
    """Resident megabytes after each fifth of the calls. Linux only."""
    denoiser = Denoiser(backend=backend)
    cube = generate_noisy_cube(64, 64, 40)
    rng = np.random.default_rng(0)
    sizes = []
    for _ in range(5):
        for rows, columns, bands in rng.integers(1, cube.shape, (calls // 5, 3), endpoint=True):
            denoiser(cube[:rows, :columns, :bands])
        status = Path("/proc/self/status").read_text()
        sizes.append(int(status.split("VmRSS:")[1].split()[0]) * 1024 / 1e6)
    return sizes


@click.command(cls=Command)
@click.option("--backend", type=click.Choice(BACKEND_NAMES))
@click.option("--rows", type=click.IntRange(400), default=3000, show_default=True)
@click.option(
    "--rate", type=float, default=100.0, show_default=True, help="The camera's rows a second."
)
@click.option("--calls", type=click.IntRange(5), default=1000, show_default=True)
def main(backend: str | None, rows: int, rate: float, calls: int) -> None:
    print(f"Measured on {describe_processor()}, with {Denoiser(backend=backend).description}")
    options: dict[str, Any] = {"backend": backend}
    for delay in (DELAY_ROWS, None):
        fastest, _, megabytes = run_in_new_process(measure_stream, options, rows, np.inf, delay)
        claim = (
            f"{fastest:.0f} rows a second of {COLUMN_COUNT} x {BAND_COUNT} in {megabytes:.0f} MB"
        )
        print(
            format_target(
                f"{claim} with delay={delay}, target {TARGET_RATE}", fastest >= TARGET_RATE
            )
        )
    print(f"A row's wait at {rate:g} rows a second: the median, the 99th percentile and the worst")
    with tempfile.TemporaryDirectory() as directory:
        camera_path = run_in_new_process(fit_camera_file, Path(directory))
        for name, camera, delay, first_row in (
            (f"after {SETTLING_ROWS} rows", None, DELAY_ROWS, SETTLING_ROWS),
            ("with a camera file", camera_path, DELAY_ROWS, 0),
            ("without a delay", None, None, 0),
        ):
            arguments = options | {"camera": camera}, min(rows, PACED_ROW_COUNT), rate, delay
            latency = Latency.from_seconds(
                run_in_new_process(measure_stream, *arguments)[1][first_row:].tolist()
            )
            claim = f"{latency} s {name}"
            is_met = latency.slowest_s <= TARGET_WAIT_SECONDS
            print(
                format_target(f"{claim}, target {TARGET_WAIT_SECONDS}", is_met) if delay else claim
            )
    for words in (("python", "-c", "import fidnet_runtime"), ("fidnet", "--help")):
        seconds, _ = measure_median_run(5, *words)
        print(
            format_target(
                f"{words[-1]} in {seconds:.2f} s, target {TARGET_START_UP}",
                seconds < TARGET_START_UP,
            )
        )
    sizes = run_in_new_process(_measure_memory_growth, backend, calls)
    print(
        f"MB after each fifth of {calls} calls of changing shapes:",
        *(f"{size:.0f}" for size in sizes),
    )


if __name__ == "__main__":
    main()
