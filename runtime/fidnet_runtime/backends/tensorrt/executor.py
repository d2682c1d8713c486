"""Loads and runs TensorRT engines, on CuPy's memory and a stream of their own."""

import hashlib
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fidnet_runtime.backends.cache import load_or_build
from fidnet_runtime.backends.gpu import find_gpu, import_cupy
from fidnet_runtime.backends.graph_engine import GraphCall
from fidnet_runtime.backends.tensorrt.library import STANDARD_LIBRARY, Profile, load_library
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import get_address
from fidnet_runtime.core.errors import BackendError
from fidnet_runtime.model.engine_file import EngineTarget

logger = logging.getLogger(__name__)

ADDRESS_ALIGNMENT_BYTES = 256  # NvInferRuntime.h, IExecutionContext::setTensorAddress
BUILDER_MEMORY_FRACTION = 0.5  # a Jetson's GPU shares its memory with the system


@dataclass(frozen=True)
class Engine:
    """A loaded engine. `digest` is that of its serialization, which differs between builds."""

    name: str
    digest: str


class Executor:
    """Runs one engine at a time, so that all share one workspace. Any thread may call it.

    Args:
        target: what an engine file was built for. It selects the library, and must be this GPU.
    """

    def __init__(self, target: EngineTarget | None = None) -> None:
        self.gpu = find_gpu()
        self.library = load_library(target.library if target else STANDARD_LIBRARY)
        if target:
            target.check_compatibility(self.library.version, self.gpu.capability)
        self._cupy, self._lock = import_cupy(), threading.Lock()
        self._runtime = self.library.module.Runtime(self.library.logger)
        self._stream = self._cupy.cuda.Stream(non_blocking=True)
        self._loaded: dict[Engine, tuple[Any, Any]] = {}  # TensorRT's engine and its context
        self._workspace: Array | None = None

    def close(self) -> None:
        """Free all engines and the workspace."""
        with self._lock:
            self._loaded.clear()
            self._workspace = None
        self._cupy.get_default_memory_pool().free_all_blocks()

    def load_serialized(self, name: str, serialized: bytes) -> Engine:
        """Load an engine. `name` identifies it in messages."""
        strategy = self.library.module.ExecutionContextAllocationStrategy.USER_MANAGED
        engine = Engine(name, hashlib.sha256(serialized).hexdigest())
        with self._lock:
            if engine not in self._loaded:
                loaded = self._runtime.deserialize_cuda_engine(serialized)
                if loaded is None or (context := loaded.create_execution_context(strategy)) is None:
                    raise BackendError(
                        f"TensorRT did not load the engine {name} ({self.library.pop_error()}); "
                        "free GPU memory, or build it again on this machine"
                    )
                self._loaded[engine] = loaded, context
        return engine

    def load_onnx(self, name: str, content: bytes, profile: Profile) -> Engine:
        """Load the engine of an ONNX graph from the cache, and build it if it is not there."""

        def build_engine() -> bytes:
            logger.info("Building the TensorRT engine %s for %s", name, self.gpu.name)
            workspace_bytes = int(BUILDER_MEMORY_FRACTION * self.gpu.memory_bytes)
            return self.library.build_engine(content, profile, workspace_bytes)

        device = self.library.version, self.gpu.name, self.gpu.capability
        identity = f"{hashlib.sha256(content).hexdigest()} {profile} {device}"
        return load_or_build(
            "engines", identity, build_engine, lambda content: self.load_serialized(name, content)
        )[0]

    def serialize(self, engine: Engine) -> bytes:
        return bytes(self._loaded[engine][0].serialize())

    def run(self, engine: Engine, calls: Sequence[GraphCall]) -> None:
        """Run `engine` on each call's contiguous CuPy arrays, and wait for the outputs."""
        self._cupy.cuda.get_current_stream().synchronize()
        with self._lock, self._stream:
            if engine not in self._loaded:
                raise BackendError(f"the engine {engine.name} is closed; open another backend")
            loaded, context = self._loaded[engine]
            if self._workspace is None or self._workspace.size < loaded.device_memory_size_v2:
                self._workspace = None  # freed before the larger one is allocated
                sizes = (other.device_memory_size_v2 for other, _ in self._loaded.values())
                self._workspace = self._cupy.empty(max(1, *sizes), "u1")
            context.set_device_memory(get_address(self._workspace), self._workspace.size)
            # These references keep every buffer allocated until the stream is synchronized.
            aligned_calls = [GraphCall(*map(_align_buffers, call)) for call in calls]
            try:
                for call in aligned_calls:
                    self._enqueue(engine.name, context, call)
                for call, aligned in zip(calls, aligned_calls, strict=True):
                    for name, output in call.outputs.items():
                        if aligned.outputs[name] is not output:
                            output[...] = aligned.outputs[name]
            finally:
                self._stream.synchronize()

    def _enqueue(self, engine_name: str, context: Any, call: GraphCall) -> None:
        buffers = (call.inputs | call.outputs).items()
        if not (
            all(context.set_input_shape(name, array.shape) for name, array in call.inputs.items())
            and all(context.set_tensor_address(name, get_address(array)) for name, array in buffers)
            and context.execute_async_v3(self._stream.ptr)
        ):
            raise BackendError(
                f"TensorRT did not run the engine {engine_name} ({self.library.pop_error()}); "
                "try another `backend`"
            )


def _align_buffers(buffers: dict[str, Array]) -> dict[str, Array]:
    """Replace each misaligned view by a copy. CuPy aligns a new array to 512 bytes."""
    return {
        name: array.copy() if get_address(array) % ADDRESS_ALIGNMENT_BYTES else array
        for name, array in buffers.items()
    }
