"""Choosing an inference engine. Each is imported only when it is opened."""

import importlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from fidnet_runtime.backends.base import Backend
from fidnet_runtime.backends.gpu import has_gpu
from fidnet_runtime.core.errors import (
    BackendError,
    FIDNetError,
    raise_if_out_of_memory,
    summarize_error,
)
from fidnet_runtime.core.resources import Resources
from fidnet_runtime.model.file import ModelFile

__all__ = ["BACKEND_NAMES", "Backend", "open_backend", "open_unchecked", "run_self_check"]

logger = logging.getLogger(__name__)

# Both engines send telemetry unless these are set before they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

# Fastest first.
_CLASSES = {
    "tensorrt": ("tensorrt", "TensorRTBackend"),
    "cuda": ("onnxruntime", "CudaBackend"),
    "openvino": ("openvino", "OpenVINOBackend"),
    "onnxruntime": ("onnxruntime", "CpuBackend"),
}
_GPU_BACKENDS = ("tensorrt", "cuda")
BACKEND_NAMES = tuple(_CLASSES)
# In dB. Export demands 80, 50 and 35, and a correct bf16 run can be as low as 48.
_MIN_PARITY_DB = {"fp32": 65, "fp16": 45, "bf16": 40, "int8": 32}


def open_backend(
    model: ModelFile, name: str | None = None, resources: Resources | None = None
) -> Backend:
    """Open the backend `name`, or if that is None, the fastest one that passes its self-check."""
    *preferred, last = _list_candidates() if name is None else [name]
    for candidate in preferred:
        try:
            return _open_checked(model, candidate, resources)
        except BackendError as error:
            # An unused GPU deserves a warning. A missing OpenVINO, as on Arm, does not.
            is_expected = isinstance(error.__cause__, ImportError) and candidate == "openvino"
            level = logging.DEBUG if is_expected else logging.WARNING
            logger.log(level, "%s. Trying the next backend.", error)
    return _open_checked(model, last, resources)


def _list_candidates() -> list[str]:
    unavailable = () if has_gpu() else _GPU_BACKENDS
    return [name for name in BACKEND_NAMES if name not in unavailable]


def _open_checked(model: ModelFile, name: str, resources: Resources | None) -> Backend:
    backend = open_unchecked(model, name, resources)
    try:
        run_self_check(backend, model)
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
    minimum = min(_MIN_PARITY_DB[backend.precision], _MIN_PARITY_DB[model.info.precision])
    if parity < minimum:
        raise BackendError(
            f"{backend.description} failed its self-check, at {parity:.0f} dB of the {minimum} "
            "needed; try another `backend`, or export the model again"
        )
    return parity


def open_unchecked(model: ModelFile, name: str, resources: Resources | None = None) -> Backend:
    if name not in _CLASSES:
        raise BackendError(f"unknown backend {name!r}; choose from {', '.join(BACKEND_NAMES)}")
    module, class_name = _CLASSES[name]
    with report_loading_errors(name):
        backend: Backend = getattr(importlib.import_module(f"{__name__}.{module}"), class_name)(
            model, resources or Resources()
        )
    return backend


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
