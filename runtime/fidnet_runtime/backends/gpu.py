"""Queries the NVIDIA driver for the GPU, without loading any engine."""

import ctypes
import importlib.util
import platform
import sys
from dataclasses import dataclass
from typing import Any

from fidnet_runtime.core.errors import BackendError

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
_NO_GPU_MESSAGE = "no NVIDIA GPU was found; check the driver with nvidia-smi"
CUDA_REMEDY = (
    "with driver 580 or later, run pip uninstall -y onnxruntime onnxruntime-gpu && "
    "pip install 'onnxruntime-gpu[cuda,cudnn]'"
)


@dataclass(frozen=True)
class Gpu:
    """`capability` is the compute capability, and `cuda_version` the driver's."""

    name: str
    capability: str
    memory_bytes: int
    cuda_version: str


def find_gpu() -> Gpu:
    """Return the first visible GPU, which is the one that the engines use."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError as error:
        raise BackendError(_NO_GPU_MESSAGE) from error
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    name, memory_bytes = ctypes.create_string_buffer(256), ctypes.c_size_t()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory_bytes), device)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    )
    if failed:
        raise BackendError(_NO_GPU_MESSAGE)
    cuda_version = f"{version.value // 1000}.{version.value % 1000 // 10}"
    return Gpu(
        name.value.decode(), f"{major.value}.{minor.value}", memory_bytes.value, cuda_version
    )


def has_gpu() -> bool:
    try:
        find_gpu()
    except BackendError:
        return False
    return True


def get_install_hint() -> str:
    """Return how to get TensorRT and CuPy for this machine."""
    if platform.machine() == "aarch64":  # JetPack brings TensorRT, and PyPI has none for it
        return (
            "use a venv made with --system-site-packages, and run pip install '.[gpu]' in the "
            "FIDNet directory, or '.[gpu-cuda12]' on JetPack 6"
        )
    return (
        "run pip install '.[gpu]' in the FIDNet directory, or '.[gpu-cuda12]' if nvidia-smi "
        "shows a driver before 580"
    )


def import_cupy() -> Any:
    """Return the CuPy module, or raise BackendError with an install hint."""
    if importlib.util.find_spec("cupy") is None:
        raise BackendError(f"CuPy is not installed; {get_install_hint()}")
    return importlib.import_module("cupy")
