"""ONNX Runtime, on the CPU or on CUDA."""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import onnxruntime

from fidnet_runtime.backends.base import (
    Backend,
    choose_gpu_batch_size,
    count_cpu_workers,
    run_in_batches,
)
from fidnet_runtime.backends.gpu import CUDA_REMEDY, find_gpu
from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.backends.onnxruntime_graphs import (
    CUDA_PROVIDER,
    CUDA_PROVIDERS,
    OnnxRuntimeGraphs,
    create_session_options,
    describe_buffer,
)
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import synchronize_device
from fidnet_runtime.core.errors import BackendError
from fidnet_runtime.core.resources import Resources
from fidnet_runtime.model.camera_graph import CAMERA_INPUT_NAME, CameraGraphFile
from fidnet_runtime.model.file import INPUT_NAME, OUTPUT_NAME, ModelFile
from fidnet_runtime.model.graphs import Shape
from fidnet_runtime.model.onnx_message import convert_for_cpu


def open_cpu_session(content: bytes, thread_count: int = 0) -> onnxruntime.InferenceSession:
    """Open a session on the CPU. A `thread_count` of 0 means one for each core."""
    options = create_session_options()
    options.intra_op_num_threads = thread_count
    options.enable_mem_pattern = False  # it would keep a plan for every shape ever seen
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def open_cuda_session(content: bytes) -> onnxruntime.InferenceSession:
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise BackendError(f"this ONNX Runtime has no CUDA; {CUDA_REMEDY}")
    find_gpu()
    with redirect_stdout(io.StringIO()):  # it prints what it could not load
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN where pip put them
    session = onnxruntime.InferenceSession(
        content, create_session_options(), CUDA_PROVIDERS, enable_fallback=False
    )
    # Without its libraries the provider is still listed, and the session takes the CPU.
    if CUDA_PROVIDER not in session.get_providers():
        raise BackendError(f"ONNX Runtime could not load CUDA or cuDNN; {CUDA_REMEDY}")
    return session


class CpuBackend(Backend):
    def __init__(self, model: ModelFile, resources: Resources) -> None:
        self.info, self._resources = model.info, resources
        self.description = "onnxruntime (CPU, fp32)"
        self._session = lru_cache(2)(partial(open_cpu_session, convert_for_cpu(model.content)))

    @classmethod
    def open_camera_graph(cls, graph: CameraGraphFile) -> tuple[Callable[[Array], Array], str]:
        session = open_cpu_session(convert_for_cpu(graph.content))
        return partial(_run_camera_graph, session), "onnxruntime (CPU, fp32)"

    def close(self) -> None:
        super().close()
        self._session.cache_clear()

    def _run(self, tiles: Array) -> Array:
        workers = count_cpu_workers(tiles, self.info, self._resources)
        outputs = np.empty_like(tiles)
        # Each worker computes too, beside the one pool that they all share.
        session = self._session(self._resources.threads - workers + 1)
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(partial(_infer, session), tiles[:, None], outputs[:, None]))
        return outputs


class CudaBackend(Backend):
    on_gpu = True

    def __init__(self, model: ModelFile, resources: Resources) -> None:
        self._session = open_cuda_session(model.content)
        self.info, self._resources = model.info, resources
        self.precision = model.info.precision
        self.description = f"cuda ({find_gpu().name}, {model.info.precision})"

    @classmethod
    def open_camera_graph(cls, graph: CameraGraphFile) -> tuple[Callable[[Array], Array], str]:
        session = open_cuda_session(graph.content)
        return partial(_run_camera_graph, session), f"cuda ({find_gpu().name})"

    def prepare(self, tile_shape: Shape) -> str:
        return f"cuda {onnxruntime.__version__}"

    @cached_property
    def device_graphs(self) -> GraphEngine:
        return OnnxRuntimeGraphs(on_gpu=True)

    def _run(self, tiles: Array) -> Array:
        size = choose_gpu_batch_size(tiles, self.info, self._resources)
        return run_in_batches(tiles, size, partial(_infer, self._session))


def _run_camera_graph(session: onnxruntime.InferenceSession, raw: Array) -> Array:
    return np.asarray(session.run(None, {CAMERA_INPUT_NAME: raw})[0])


def _infer(session: onnxruntime.InferenceSession, tiles: Any, outputs: Any) -> None:
    """Run on the arrays' own memory. On CUDA, a run waits for the session's own stream."""
    binding = session.io_binding()
    binding.bind_input(INPUT_NAME, *describe_buffer(tiles))
    binding.bind_output(OUTPUT_NAME, *describe_buffer(outputs))
    synchronize_device(tiles)
    session.run_with_iobinding(binding)
