"""A fake GPU that enforces the documented rules of TensorRT and CuPy, and computes on the CPU.

It replaces the `tensorrt` and `cupy` modules and answers the driver's device query. No code of the
project is patched. It says nothing of a card's kernels, its FP16 rounding or its speed.
"""

import ctypes
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest import mock

from tests.fake_gpu import cupy_module, tensorrt_module
from tests.fake_gpu.device import Device, DeviceMisuseError

__all__ = ["Device", "DeviceMisuseError", "install_fake_gpu"]


def _create_module(name, attributes):
    module = ModuleType(name)
    module.__spec__ = ModuleSpec(name, None)
    vars(module).update(attributes)
    return module


def _create_driver(device):
    """Return the driver API's device queries. Each returns 0, which is CUDA_SUCCESS."""

    def assign(target, value):
        getattr(target, "_obj", target).value = value
        return 0

    return SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGet=assign,
        cuDriverGetVersion=lambda version: assign(version, 12060),
        cuDeviceGetName=lambda name, size, index: assign(name, device.name.encode()),
        cuDeviceTotalMem_v2=lambda size, index: assign(size, device.memory_bytes),
        cuDeviceGetAttribute=lambda value, attribute, index: assign(
            value, device.compute_capability[attribute - 75]
        ),
    )


@contextmanager
def install_fake_gpu(**properties):
    """Yield a new `Device`, which the runtime finds and uses within the context."""
    device, load_library = Device(**properties), ctypes.CDLL
    modules = {
        "cupy": _create_module("cupy", cupy_module.create_attributes(device)),
        "tensorrt": _create_module("tensorrt", tensorrt_module.create_attributes(device)),
    }

    class Library(load_library):
        def __new__(cls, name, *arguments, **options):
            if name in ("libcuda.so.1", "nvcuda.dll"):
                return _create_driver(device)
            return load_library(name, *arguments, **options)

    replaced = {name: sys.modules.pop(name) for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        with mock.patch.object(ctypes, "CDLL", Library):
            yield device
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(replaced)
