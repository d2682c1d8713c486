"""Denoises many files into one directory, locally or on a Dask cluster."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from fidnet_runtime.core.atomic import list_files
from fidnet_runtime.core.errors import FIDNetError, InputError, require_extra, summarize_error
from fidnet_runtime.denoiser import Denoiser
from fidnet_runtime.io import list_output_files, open_cube
from fidnet_runtime.io.envi import names as envi_names
from fidnet_runtime.io.metadata import JOB_KEY
from fidnet_runtime.jobs.denoise import denoise_file
from fidnet_runtime.version import VERSION

_CONNECT_TIMEOUT_SECONDS, _WORKER_TIMEOUT_SECONDS = 10, 120
_READ_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class Outcome:
    source: Path
    status: Literal["written", "skipped", "failed"]
    detail: str = ""


def plan_targets(sources: Sequence[Path], directory: Path) -> dict[Path, Path]:
    """Return each source's target.

    A header and its data file, as a wildcard gives them, count once.
    """
    targets: dict[Path, Path] = {}
    owners: dict[Path, Path] = {}
    for source in sources:
        outputs = [directory / source.name]
        with suppress(InputError):  # the job itself reports the error
            if source.suffix.lower() in (".hdr", *envi_names.PDS_LABEL_SUFFIXES):
                source = envi_names.find_data_file(source)
            outputs = list_output_files(directory / source.name, source)
        for output in outputs:
            if owners.setdefault(output, source).resolve() != source.resolve():
                raise InputError(
                    f"{owners[output]} and {source} would both become {output}; use two directories"
                )
        if directory.resolve() == source.parent.resolve():
            raise InputError(f"{source} is already in {directory}; choose another --out-dir")
        targets[owners[outputs[0]]] = outputs[0]
    return targets


def _compute_job_digest(source: Path, denoiser: Denoiser, options: Mapping[str, Any]) -> str:
    """Return a digest of the input's bytes, the model and the options."""
    file_options = [options.get(name) for name in ("variable", "layout", "nodata", "dtype")]
    processor = denoiser.processor
    identity = [
        VERSION,
        processor.model_name,
        processor.options.describe_result_options(),
        file_options,
    ]
    digest = hashlib.sha256(repr(identity).encode())
    for path in (*list_files(source), *envi_names.list_descriptions(source), *processor.files):
        with path.open("rb") as file:
            while content := file.read(_READ_CHUNK_BYTES):
                digest.update(content)
    return digest.hexdigest()[:32]


def _read_job_digest(target: Path, variable: str | None) -> str | None:
    with (
        suppress(InputError),
        open_cube(target, variable, temporary_directory=target.parent) as cube,
    ):
        return cube.metadata.other.get(JOB_KEY)
    return None


def run_job(source: Path, target: Path, denoiser: Denoiser, options: Mapping[str, Any]) -> Outcome:
    """Denoise one file of a batch.

    An output is skipped only if it records this job, and no other is replaced unasked.
    """
    try:
        job = _compute_job_digest(source, denoiser, options) if source.exists() else None
        if not options.get("overwrite") and all(
            map(Path.exists, list_output_files(target, source))
        ):
            if job and _read_job_digest(target, options.get("variable")) == job:
                return Outcome(source, "skipped", f"{target} is up to date")
            raise InputError(
                f"{target} exists, but not from this input, model and options; "
                "add --overwrite to replace it"
            )
        result = denoise_file(source, target, denoiser, job=job, **options)
    except Exception as error:  # no failure of one file may end the batch
        return Outcome(source, "failed", summarize_error(error))
    rows, columns, bands = result.shape
    shape = f"{rows} rows x {columns} columns x {bands} bands"
    shape += f" as {result.dtype.name}" if result.widened else ""
    dropped = f"; left out: {'; '.join(result.left_out)}" if result.left_out else ""
    return Outcome(source, "written", f"{target}, {shape} in {result.seconds:.1f} s{dropped}")


@lru_cache(1)
def _get_worker_denoiser(_run: str, settings: tuple[tuple[str, Any], ...]) -> Denoiser:
    """Return one Denoiser for each `_run`, since the model file may change between runs."""
    return Denoiser(**dict(settings))


def _run_on_worker(
    source: Path, target: Path, run: str, settings: Mapping[str, Any], options: Mapping[str, Any]
) -> Outcome:
    return run_job(source, target, _get_worker_denoiser(run, tuple(settings.items())), options)


def run_on_cluster(
    address: str,
    targets: Mapping[Path, Path],
    settings: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Iterator[Outcome]:
    """Run the jobs on Dask workers, which need this package and the same paths.

    `settings` are the arguments of `Denoiser`.
    """
    require_extra("cluster", "distributed")
    import asyncio

    import distributed

    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise FIDNetError(f"no Dask scheduler responds at {address}; check --scheduler") from error
    with client:
        try:
            client.wait_for_workers(1, _WORKER_TIMEOUT_SECONDS)
        except (TimeoutError, asyncio.TimeoutError) as error:  # the same from Python 3.11
            raise FIDNetError(f"the scheduler at {address} has no workers; start some") from error
        sources = {
            client.submit(
                _run_on_worker,
                source.absolute(),
                target.absolute(),
                client.id,
                dict(settings),
                dict(options),
                pure=False,
            ): source
            for source, target in targets.items()
        }
        for future in distributed.as_completed(sources, loop=client.loop):
            try:
                yield future.result()
            except Exception as error:  # such as a file that kills every worker that takes it
                yield Outcome(sources[future], "failed", summarize_error(error))
