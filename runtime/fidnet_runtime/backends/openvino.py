"""OpenVINO on the CPU, in bf16 where the processor has it."""

import io
import threading
from collections import deque
from collections.abc import Callable
from functools import cached_property

import numpy as np
import openvino

from fidnet_runtime.backends.base import Backend, count_cpu_workers
from fidnet_runtime.backends.cache import load_or_build
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.resources import Resources
from fidnet_runtime.model.camera_graph import CameraGraphFile
from fidnet_runtime.model.file import ModelFile
from fidnet_runtime.model.onnx_message import convert_for_cpu
from fidnet_runtime.model.tile_rules import TileRules

_MAX_SMALL_SHAPE_COUNT, _MAX_LARGE_SHAPE_COUNT = 10, 2  # compiled

# The bindings initialize on their first array, and deadlock if two threads race to do so.
openvino.Tensor(np.zeros(1, np.float32))


def read_graph(content: bytes) -> openvino.Model:
    from openvino.frontend import FrontEndManager

    # read_model guesses the format from the order of the first fields, and guesses wrong.
    reader = FrontEndManager().load_by_framework("onnx")
    return reader.convert(reader.load(io.BytesIO(convert_for_cpu(content))))


class OpenVINOBackend(Backend):
    def __init__(self, model: ModelFile, resources: Resources) -> None:
        self.info, self._model, self._resources = model.info, model, resources
        self._core = openvino.Core()
        self._capabilities = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        # Some processors list BF16 although it is slower there, so OpenVINO's own choice counts.
        preferred = self._core.get_property("CPU", "INFERENCE_PRECISION_HINT")
        self.precision = "bf16" if preferred == openvino.Type.bf16 else "fp32"
        integers = " and int8" if model.info.precision == "int8" else ""
        self.description = f"openvino (CPU, {self.precision}{integers})"
        self._compiled: dict[tuple[int, ...], openvino.CompiledModel] = {}
        self._lock = threading.Lock()
        is_small = TileRules.from_info(self.info).has_few_shapes
        self._max_shape_count = _MAX_SMALL_SHAPE_COUNT if is_small else _MAX_LARGE_SHAPE_COUNT

    @classmethod
    def open_camera_graph(cls, graph: CameraGraphFile) -> tuple[Callable[[Array], Array], str]:
        settings = {"INFERENCE_PRECISION_HINT": "f32"}
        compiled = openvino.Core().compile_model(read_graph(graph.content), "CPU", settings)
        return lambda raw: np.asarray(compiled(raw)[0]), "openvino (CPU, fp32)"

    def close(self) -> None:
        super().close()
        self._compiled.clear()

    @cached_property
    def _graph(self) -> openvino.Model:
        return read_graph(self._model.content)

    def _compile(self, shape: tuple[int, ...], workers: int) -> openvino.CompiledModel:
        settings = {
            "INFERENCE_PRECISION_HINT": self.precision.replace("fp", "f"),
            "NUM_STREAMS": str(workers),
            "INFERENCE_NUM_THREADS": str(self._resources.threads),
            "ENABLE_CPU_PINNING": "NO",  # two runs would otherwise contend for the same cores
        }
        built = []

        def build() -> bytes:
            # A fixed shape turns the DFT matrices into constants, computed in FP32.
            graph = self._graph.clone()
            graph.reshape([1, *shape])
            built.append(self._core.compile_model(graph, "CPU", settings))
            return bytes(built[0].export_model().getvalue())

        def load(content: bytes) -> openvino.CompiledModel:
            return (
                built[0] if built else self._core.import_model(io.BytesIO(content), "CPU", settings)
            )

        machine = (self._core.get_property("CPU", "FULL_DEVICE_NAME"), self._capabilities)
        identity = f"{self._model.digest} {openvino.get_version()} {machine} {shape} {settings}"
        return load_or_build("openvino", identity, build, load)[0]

    def _run(self, tiles: Array) -> Array:
        workers = count_cpu_workers(tiles, self.info, self._resources)
        key = (*tiles[0].shape, workers)
        with self._lock:
            compiled = self._compiled.pop(key, None) or self._compile(key[:-1], workers)
            self._compiled[key] = compiled
            if len(self._compiled) > self._max_shape_count:
                del self._compiled[next(iter(self._compiled))]
        # Twice as many as run at once, so that a fast core never waits for a slow one.
        requests = deque(compiled.create_infer_request() for _ in tiles[: 2 * workers])
        outputs, request_count = np.empty_like(tiles), len(requests)
        for request, tile in zip(requests, tiles, strict=False):
            request.start_async(tile[None], share_inputs=True)
        for index in range(len(tiles)):
            requests[0].wait()
            outputs[index] = requests[0].get_output_tensor().data[0]
            if index + request_count < len(tiles):
                requests[0].start_async(tiles[None, index + request_count], share_inputs=True)
            requests.rotate(-1)
        return outputs
