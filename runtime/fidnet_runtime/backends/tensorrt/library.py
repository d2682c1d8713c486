"""Imports TensorRT, records its error messages, and builds engines."""

import importlib
import logging
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from fidnet_runtime.backends.gpu import get_install_hint
from fidnet_runtime.core.errors import BackendError, summarize_error
from fidnet_runtime.model.graphs import Shape

logger = logging.getLogger(__name__)

STANDARD_LIBRARY, RTX_LIBRARY = "tensorrt", "tensorrt_rtx"
RTX_COMPUTE_CAPABILITIES = ("8.0", "8.6", "8.9", "12.0", "12.1")
_MAX_ERROR_COUNT = 100

Profile = Mapping[str, Sequence[Shape]]  # the minimum, typical and maximum shape of each input


class Library:
    """A TensorRT module and its logger, which is global and must outlive every other object."""

    def __init__(self, module: Any) -> None:
        self.module, self.version = module, str(module.__version__)
        self._errors = errors = deque[str](maxlen=_MAX_ERROR_COUNT)

        class Logger(module.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                logger.debug("%s", message)
                if int(severity) <= int(module.ILogger.Severity.ERROR):
                    errors.append(" ".join(message.split()))

        self.logger = Logger()

    def pop_error(self) -> str:
        """Return the first error since the last call. A failed call returns only False or None."""
        cause = self._errors[0] if self._errors else "no cause was logged"
        self._errors.clear()
        return cause

    def build_engine(self, content: bytes, profile: Profile, workspace_bytes: int = 0) -> bytes:
        """Return the serialized engine of an ONNX graph, in the precision that the graph declares.

        Args:
            workspace_bytes: the limit on each kernel's scratch memory; 0 is TensorRT's default.
        """
        trt = self.module
        self._errors.clear()
        try:
            builder = trt.Builder(self.logger)
        except TypeError as error:  # the bindings' report of a CUDA that did not start
            raise self._create_build_error() from error
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser, config = trt.OnnxParser(network, self.logger), builder.create_builder_config()
        if not parser.parse(content):
            raise self._create_build_error()
        config.clear_flag(trt.BuilderFlag.TF32)  # its 10 bits are too few for our products
        if workspace_bytes:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes)
        if profile:
            optimization_profile = builder.create_optimization_profile()
            for name, shapes in profile.items():
                optimization_profile.set_shape(name, *shapes)
            config.add_optimization_profile(optimization_profile)
        if trt.__name__ == RTX_LIBRARY:  # it builds for a list of architectures, without a GPU
            config.num_compute_capabilities = len(RTX_COMPUTE_CAPABILITIES)
            for index, capability in enumerate(RTX_COMPUTE_CAPABILITIES):
                target = getattr(trt.ComputeCapability, "SM" + capability.replace(".", ""))
                config.set_compute_capability(target, index)
        if (serialized := builder.build_serialized_network(network, config)) is None:
            raise self._create_build_error()
        return bytes(serialized)

    def _create_build_error(self) -> BackendError:
        return BackendError(
            f"TensorRT {self.version} could not build the engine ({self.pop_error()}); it needs "
            "version 10.3 or later, free GPU memory and, with CUDA 13, driver 580 or later"
        )


_wrap_module = cache(Library)


def load_library(name: str = STANDARD_LIBRARY) -> Library:
    """Import standard TensorRT or TensorRT for RTX, or raise BackendError with an install hint."""
    try:
        return _wrap_module(importlib.import_module(name))
    except ImportError as error:
        hint = get_install_hint() if name == STANDARD_LIBRARY else "run pip install tensorrt-rtx"
        raise BackendError(f"{name} did not load ({summarize_error(error)}); {hint}") from error
