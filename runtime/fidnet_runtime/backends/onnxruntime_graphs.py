"""The pipeline's graphs on ONNX Runtime, on the CPU or on CUDA."""

import hashlib
import threading
from functools import cache
from typing import Any

import onnxruntime

from fidnet_runtime.backends.graph_engine import GraphCall, GraphEngine
from fidnet_runtime.core.devices import get_address, is_on_gpu
from fidnet_runtime.model.graphs import AxisRanges, read_graph

CUDA_PROVIDER = "CUDAExecutionProvider"
CUDA_PROVIDERS = [(CUDA_PROVIDER, {"use_tf32": "0"})]  # TF32 keeps 10 bits, which is too few
_FATAL_SEVERITY = 4  # failures also arrive as exceptions, which we report ourselves


def create_session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_SEVERITY
    return options


@cache
def register_shared_arena() -> None:
    """Let the graphs share host memory for their temporaries, instead of each keeping its own."""
    memory_info = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(memory_info, None)


def describe_buffer(array: Any) -> tuple[Any, ...]:
    """Return what an I/O binding takes: device type and number, element type, shape and address."""
    device = ("cuda", array.device.id) if is_on_gpu(array) else ("cpu", 0)
    return *device, array.dtype, array.shape, get_address(array)


class OnnxRuntimeGraphs(GraphEngine):
    """On CUDA, each session has a stream of its own, which a run waits for."""

    def __init__(self, thread_count: int = 1, on_gpu: bool = False) -> None:
        super().__init__(thread_count)
        self.on_gpu, self._lock = on_gpu, threading.Lock()
        self._sessions: dict[str, onnxruntime.InferenceSession] = {}

    def prepare(self, name: str, ranges: AxisRanges) -> str:
        self._load_graph(name)
        return hashlib.sha256(read_graph(name)).hexdigest()

    def close(self) -> None:
        super().close()
        self._sessions.clear()

    def _load_graph(self, name: str) -> onnxruntime.InferenceSession:
        with self._lock:
            if name not in self._sessions:
                options = create_session_options()
                options.intra_op_num_threads = 1  # blocks run in parallel instead
                # On a CPU, optimizing doubles the loading time and makes no graph faster.
                levels = onnxruntime.GraphOptimizationLevel
                options.graph_optimization_level = (
                    levels.ORT_ENABLE_EXTENDED if self.on_gpu else levels.ORT_DISABLE_ALL
                )
                options.enable_mem_pattern = False  # it would keep a plan for every shape
                register_shared_arena()
                options.add_session_config_entry("session.use_env_allocators", "1")
                providers = CUDA_PROVIDERS if self.on_gpu else ["CPUExecutionProvider"]
                self._sessions[name] = onnxruntime.InferenceSession(
                    read_graph(name), options, providers, enable_fallback=False
                )
            return self._sessions[name]

    def _execute(self, name: str, call: GraphCall) -> None:
        session = self._load_graph(name)
        binding = session.io_binding()
        for key, array in call.inputs.items():
            binding.bind_input(key, *describe_buffer(array))
        for key, array in call.outputs.items():
            binding.bind_output(key, *describe_buffer(array))
        session.run_with_iobinding(binding)
