"""Checks every backend on this machine, and gives a remedy for each that fails."""

import importlib.util
import statistics
import timeit
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata

from fidnet_runtime.backends import (
    BACKEND_NAMES,
    check_camera_graph,
    open_unchecked,
    run_self_check,
)
from fidnet_runtime.backends.gpu import CUDA_REMEDY
from fidnet_runtime.core.errors import BackendError
from fidnet_runtime.engines import check_gpu, prepare_graphs
from fidnet_runtime.model.camera_graph import CameraGraphFile, ExportedFile
from fidnet_runtime.model.file import ModelFile
from fidnet_runtime.pipeline.axis_ranges import derive_axis_ranges
from fidnet_runtime.self_check import PipelineCheck
from fidnet_runtime.tiling.tiles import Tiling

_CUPY_PACKAGES = ("cupy", "cupy-cuda12x", "cupy-cuda13x")
_PACKAGES = {
    "tensorrt": ("tensorrt", "tensorrt-cu12", "tensorrt-cu13", "tensorrt-rtx", *_CUPY_PACKAGES),
    "cuda": ("onnxruntime-gpu", *_CUPY_PACKAGES),
    "openvino": ("openvino",),
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
}
_CONFLICT_MESSAGE = f"onnxruntime and onnxruntime-gpu overwrite each other's files; {CUDA_REMEDY}"
_TIMED_RUNS = 9


@dataclass
class Diagnosis:
    """`problem` says why a backend is unusable, and how to fix it. `pipeline` is for a GPU."""

    name: str
    versions: dict[str, str]
    device: str | None = None
    parity_db: float | None = None
    probe_ms: float | None = None
    pipeline: PipelineCheck | None = None
    problem: str | None = None
    warning: str | None = None


def get_installed_versions(*packages: str) -> dict[str, str]:
    versions = {}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def diagnose_backends(exported: ExportedFile) -> list[Diagnosis]:
    """Return a diagnosis for each backend, fastest first."""
    return [_diagnose_backend(exported, name) for name in BACKEND_NAMES]


def _diagnose_backend(exported: ExportedFile, name: str) -> Diagnosis:
    versions, runtime_packages = get_installed_versions(*_PACKAGES[name]), _PACKAGES["onnxruntime"]
    has_conflict = name in ("cuda", "onnxruntime") and len(
        get_installed_versions(*runtime_packages)
    ) == len(runtime_packages)
    diagnosis = Diagnosis(name, versions, warning=_CONFLICT_MESSAGE if has_conflict else None)
    try:
        if isinstance(exported, CameraGraphFile):
            run_probe, diagnosis.device, parity = check_camera_graph(exported, name)
            _record_probe(diagnosis, parity, run_probe)
        else:
            _diagnose_model(exported, diagnosis)
    except BackendError as error:
        diagnosis.problem = str(error).removeprefix(f"cannot use {name}: ")
    except MemoryError:
        diagnosis.problem = "it ran out of memory; close other programs"
    return diagnosis


def _diagnose_model(model: ModelFile, diagnosis: Diagnosis) -> None:
    with closing(open_unchecked(model, diagnosis.name)) as backend:
        diagnosis.device, parity = backend.description, run_self_check(backend, model)
        _record_probe(diagnosis, parity, partial(backend.run, model.probe.noisy[None]))
        if backend.on_gpu and not importlib.util.find_spec("cupy"):
            diagnosis.warning = "only the network runs on the GPU, since CuPy is not installed"
        elif backend.on_gpu:
            names = list(prepare_graphs(backend, derive_axis_ranges(Tiling(model.info))))
            diagnosis.pipeline = check_gpu(backend, model, names)
            if diagnosis.pipeline.problem:
                diagnosis.problem = f"it failed its self-check, in {diagnosis.pipeline.problem}"


def _record_probe(diagnosis: Diagnosis, parity: float, run_probe: Callable[[], object]) -> None:
    diagnosis.parity_db = round(min(parity, 999), 1)  # JSON cannot hold an exact match's infinity
    seconds = statistics.median(timeit.repeat(run_probe, number=1, repeat=_TIMED_RUNS))
    diagnosis.probe_ms = round(1000 * seconds, 2)
