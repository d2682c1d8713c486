"""Builds and checks the engine file of an exported model or camera."""

import importlib.util
from contextlib import closing
from pathlib import Path

from fidnet_runtime.backends import check_camera_graph, gpu, open_backend
from fidnet_runtime.backends.tensorrt.executor import Executor
from fidnet_runtime.backends.tensorrt.library import (
    RTX_COMPUTE_CAPABILITIES,
    RTX_LIBRARY,
    STANDARD_LIBRARY,
    load_library,
)
from fidnet_runtime.backends.tensorrt.network import derive_network_profile
from fidnet_runtime.core.errors import BackendError, ModelError
from fidnet_runtime.model.camera_graph import CameraGraphFile, ExportedFile
from fidnet_runtime.model.engine_file import EngineTarget, write_engine_files
from fidnet_runtime.model.file import INPUT_NAME
from fidnet_runtime.model.onnx_message import read_metadata


def describe_missing_builder() -> str | None:
    """Return what to install if no engine can be built here, and otherwise None."""
    if _has_standard_builder() or importlib.util.find_spec(RTX_LIBRARY):
        return None
    if gpu.has_gpu():
        return f"TensorRT is not installed; {gpu.get_install_hint()}"
    return (
        "there is no NVIDIA GPU; run fidnet build --model FILE -o FILE.engine on the station, or "
        "pip install '.[rtx]' in the FIDNet directory to build for desktop cards without one"
    )


def export_engine(exported: ExportedFile, path: Path) -> str:
    """Write the engine of an ONNX file to `path`, and return a message about its devices."""
    if exported.engine_target:
        raise ModelError("the model is an engine already; give its .onnx file as `model`")
    if problem := describe_missing_builder():
        raise BackendError(problem)
    is_standard = _has_standard_builder()
    backend_name = "tensorrt" if is_standard else "onnxruntime"
    if isinstance(exported, CameraGraphFile):
        profile, maximum_shape = {}, exported.shape
        check_camera_graph(exported, backend_name)
    else:
        profile = dict(derive_network_profile(exported.info))
        maximum_shape = profile[INPUT_NAME][2]
        open_backend(exported, backend_name).close()
    if is_standard:  # the cache holds the engine that has just passed
        with closing(Executor()) as executor:
            serialized = executor.serialize(
                executor.load_onnx(path.name, exported.content, profile)
            )
        library, device_name = executor.library, executor.gpu.name
        capabilities, status = [executor.gpu.capability], "it passed its self-check"
    else:
        library, device_name = load_library(RTX_LIBRARY), "desktop cards, not Jetson boards"
        serialized = library.build_engine(exported.content, profile)
        capabilities = list(RTX_COMPUTE_CAPABILITIES)
        status = "the graph passed its self-check on the CPU, but the engine has not been run"
    target = EngineTarget(
        library.module.__name__, library.version, device_name, capabilities, maximum_shape
    )
    write_engine_files(path, serialized, target, read_metadata(exported.content))
    shapes = f"shapes from {profile[INPUT_NAME][0]} to" if profile else "the shape"
    return f"Wrote {path} for {target}; {status}. It takes {shapes} {maximum_shape}"


def _has_standard_builder() -> bool:
    return gpu.has_gpu() and importlib.util.find_spec(STANDARD_LIBRARY) is not None
