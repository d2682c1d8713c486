"""fidnet denoise"""

import json
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

from fidnet_runtime.cli.base import PATH, Command, format_arguments_as_flags
from fidnet_runtime.cli.options import (
    DTYPE_CHOICE,
    JSON,
    OVERWRITE,
    denoiser_options,
    reading_options,
)
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.denoiser import Denoiser
from fidnet_runtime.jobs import batch
from fidnet_runtime.jobs.denoise import denoise_file

_FILE_OPTIONS = ("variable", "layout", "nodata", "dtype", "overwrite")


@click.command(cls=Command)
@click.argument("paths", metavar="IN OUT", type=PATH, nargs=-1, required=True)
@reading_options
@click.option(
    "--dtype",
    type=DTYPE_CHOICE,
    metavar="TYPE",
    help="Such as float32 [default: IN's, unless too coarse].",
)
@OVERWRITE
@click.option("--report", type=PATH, help="Also write an HTML page that shows what was done.")
@click.option("--uncertainty", type=PATH, help="Also write a cube of each sample's standard error.")
@click.option("--quality-mask", type=PATH, help="Also write a cube of each sample's flags.")
@JSON
@click.option(
    "--out-dir", type=PATH, help="Take every path as an input, and write into this directory."
)
@click.option("--scheduler", metavar="ADDRESS", help="With --out-dir, run on this Dask cluster.")
@denoiser_options
def denoise(
    paths: tuple[Path, ...],
    out_dir: Path | None,
    scheduler: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Denoise the cube in IN into OUT, in the same unit, with its metadata.

    Files are ENVI, GeoTIFF, HDF5, netCDF-4, Zarr, MAT, .npy or .npz.
    OUT's extension picks its format.
    For many files: fidnet denoise IN... --out-dir DIR
    """
    options = {name: settings.pop(name) for name in _FILE_OPTIONS}
    outputs = {name: settings.pop(name) for name in ("report", "uncertainty", "quality_mask")}
    with _raise_on_sigterm():
        if out_dir is None:
            if len(paths) != 2 or scheduler:
                raise InputError("give IN and OUT, or any number of inputs and --out-dir")
            _denoise_one(*paths, settings, options | outputs, as_json)
        elif as_json or any(outputs.values()):
            raise InputError(
                "--report, --json, --uncertainty and --quality-mask describe one file; "
                "drop them or --out-dir"
            )
        else:
            _denoise_many(batch.plan_targets(paths, out_dir), scheduler, settings, options)


def _denoise_one(
    source: Path, target: Path, settings: dict[str, Any], options: dict[str, Any], as_json: bool
) -> None:
    start = time.perf_counter()
    with Denoiser(**settings, wait=False) as denoiser, _open_progress_bar(source) as progress:
        result = denoise_file(source, target, denoiser, progress=progress, **options)
    rows, columns, bands = result.shape
    if as_json:
        metadata: dict[str, Any] = {
            "verdict": result.verdict,
            "files": list(map(str, result.files)),
        }
        metadata |= {"shape": result.shape, "dtype": result.dtype.name, "widened": result.widened}
        metadata |= {"left_out": result.left_out, "backend": denoiser.description}
        click.echo(json.dumps(metadata | result.findings.as_json()))
        return
    click.echo("\n".join(result.verdict))
    click.echo(
        f"Wrote {' and '.join(map(click.format_filename, result.files))}: "
        f"{rows} rows x {columns} columns x {bands} bands "
        f"on {denoiser.description} in {time.perf_counter() - start:.1f} s"
    )
    if result.widened:
        click.echo(
            f"Stored as {result.dtype.name}: rounding to integers would add more error than is left"
        )
    if result.left_out:
        click.echo(click.format_filename(f"Left out: {'; '.join(result.left_out)}"))


def _denoise_many(
    targets: dict[Path, Path],
    scheduler: str | None,
    settings: dict[str, Any],
    options: dict[str, Any],
) -> None:
    def run_locally(denoiser: Denoiser) -> Iterator[batch.Outcome]:
        for source, target in targets.items():
            with _open_progress_bar(source) as progress:
                outcome = batch.run_job(source, target, denoiser, options | {"progress": progress})
            yield outcome

    if scheduler:
        settings |= {
            key: path.absolute() for key, path in settings.items() if isinstance(path, Path)
        }
        outcomes = batch.run_on_cluster(scheduler, targets, settings, options)
    else:
        outcomes = run_locally(Denoiser(**settings))
    next(iter(targets.values())).parent.mkdir(parents=True, exist_ok=True)
    counts: Counter[str] = Counter()
    for outcome in outcomes:
        counts[outcome.status] += 1
        detail = format_arguments_as_flags(outcome.detail)
        line = f"{outcome.status.capitalize()}: {outcome.source.name}: {detail}"
        click.echo(click.format_filename(line), err=outcome.status == "failed")
    click.echo(
        ", ".join(f"{counts[status]} {status}" for status in ("written", "skipped", "failed"))
    )
    if counts["failed"]:
        sys.exit(1)


@contextmanager
def _open_progress_bar(source: Path) -> Iterator[Callable[[int, int], None]]:
    with ExitStack() as exit_stack:
        bars: list[Any] = []

        def update_progress(finished_count: int, rows: int) -> None:
            if not bars:
                label, hidden = click.format_filename(source.name), not sys.stderr.isatty()
                bars.append(
                    exit_stack.enter_context(
                        click.progressbar(length=rows, label=label, file=sys.stderr, hidden=hidden)
                    )
                )
            bars[0].update(finished_count - bars[0].pos)

        yield update_progress


@contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    """Python's default would end the process with its temporary files still there."""
    with ExitStack() as exit_stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in {signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}:
                if signal.getsignal(signal_number) == signal.SIG_DFL:  # nohup ignores a hang-up
                    signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
                    exit_stack.callback(signal.signal, signal_number, signal.SIG_DFL)
        yield
