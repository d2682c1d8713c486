"""Choosing an inference engine. Each is imported only when it is opened."""

import importlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fidnet_runtime.backends.base import Backend, get_min_parity_db
from fidnet_runtime.backends.gpu import has_gpu
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.errors import (
    BackendError,
    FIDNetError,
    raise_if_out_of_memory,
    summarize_error,
)
from fidnet_runtime.core.resources import Resources
from fidnet_runtime.model.camera_graph import CameraGraphFile, ExportedFile
from fidnet_runtime.model.file import ModelFile

__all__ = ["BACKEND_NAMES", "Backend", "open_backend", "open_unchecked", "run_self_check"]

logger = logging.getLogger(__name__)

# Both engines send telemetry unless these are set before they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

# Fastest first.
_CLASSES = {
    "tensorrt": ("tensorrt.network", "TensorRTBackend"),
    "cuda": ("onnxruntime", "CudaBackend"),
    "openvino": ("openvino", "OpenVINOBackend"),
    "onnxruntime": ("onnxruntime", "CpuBackend"),
}
_GPU_BACKENDS = ("tensorrt", "cuda")
BACKEND_NAMES = tuple(_CLASSES)


def open_backend(
    model: ModelFile,
    name: str | None = None,
    resources: Resources | None = None,
    verify: Callable[[Backend], None] = lambda _: None,
) -> Backend:
    """Open the backend `name`, or if that is None, the fastest one that passes its self-check.

    Args:
        verify: a further check after the probe, which fails by raising BackendError.
    """
    name = name or ("tensorrt" if model.engine_target else None)
    *preferred, last = _list_candidates() if name is None else [name]
    for candidate in preferred:
        try:
            return _open_checked(model, candidate, resources, verify)
        except BackendError as error:
            # An unused GPU deserves a warning. A missing OpenVINO, as on Arm, does not.
            is_expected = isinstance(error.__cause__, ImportError) and candidate == "openvino"
            level = logging.DEBUG if is_expected else logging.WARNING
            logger.log(level, "%s. Trying the next backend.", error)
    return _open_checked(model, last, resources, verify)


def _list_candidates() -> list[str]:
    unavailable = () if has_gpu() else _GPU_BACKENDS
    return [name for name in BACKEND_NAMES if name not in unavailable]


def _open_checked(
    model: ModelFile, name: str, resources: Resources | None, verify: Callable[[Backend], None]
) -> Backend:
    backend = open_unchecked(model, name, resources)
    try:
        run_self_check(backend, model)
        verify(backend)
    except BackendError as error:
        backend.close()
        raise BackendError(f"cannot use {name}: {error}") from error
    return backend


def run_self_check(backend: Backend, model: ModelFile) -> float:
    """Return the parity in dB with PyTorch's output on the probe.

    Raise BackendError if it is too low.
    """
    [output] = backend.run(model.probe.noisy[None])
    parity = (
        model.probe.measure_parity(output)
        if output.shape == model.probe.expected_output.shape
        else 0.0
    )
    if parity < (minimum := get_min_parity_db(backend)):
        raise BackendError(
            f"{backend.description} failed its self-check, at {parity:.0f} dB of the {minimum} "
            "needed; try another `backend`, or export the model again"
        )
    return parity


def open_unchecked(model: ModelFile, name: str, resources: Resources | None = None) -> Backend:
    with report_loading_errors(name):
        backend: Backend = _import_backend_class(model, name)(model, resources or Resources())
    return backend


def check_camera_graph(graph: CameraGraphFile, name: str) -> tuple[Callable[[], Array], str, float]:
    """Run a camera's probe on the backend `name`, or raise BackendError.

    Returns:
        A function that runs the probe again, the engine's description, and the parity in dB.
    """
    with report_loading_errors(name):
        run_graph, description = _import_backend_class(graph, name).open_camera_graph(graph)
        run_probe = partial(run_graph, graph.create_input())
        return run_probe, description, graph.check_output(run_probe(), description)


def _import_backend_class(exported: ExportedFile, name: str) -> Any:
    if name not in _CLASSES:
        raise BackendError(f"the backend is unknown; choose from {', '.join(BACKEND_NAMES)}")
    if exported.engine_target and name != "tensorrt":
        raise BackendError("the model is a TensorRT engine; give its .onnx file as `model`")
    module, class_name = _CLASSES[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), class_name)


@contextmanager
def report_loading_errors(name: str) -> Iterator[None]:
    """Raise any failure of the backend `name` in the block as a BackendError with a remedy."""
    try:
        yield
    except FIDNetError as error:
        raise BackendError(f"cannot use {name}: {error}") from error
    except ModuleNotFoundError as error:
        raise BackendError(f"cannot use {name}: run pip install {error.name}") from error
    except Exception as error:  # the engines share no narrower class
        raise_if_out_of_memory(error)
        raise BackendError(
            f"cannot use {name}: it did not load the model ({summarize_error(error)}); "
            "export the model again, or try another `backend`"
        ) from error
