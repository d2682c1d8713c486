"""The network on TensorRT, from an ONNX file or from an engine file."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from fidnet_runtime.backends.base import (
    MAX_BATCH_SIZE,
    Backend,
    choose_gpu_batch_size,
)
from fidnet_runtime.backends.gpu import import_cupy
from fidnet_runtime.backends.graph_engine import GraphCall
from fidnet_runtime.backends.tensorrt.executor import Engine, Executor
from fidnet_runtime.backends.tensorrt.graphs import TensorRTGraphs
from fidnet_runtime.backends.tensorrt.library import Profile
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import is_on_gpu, to_host
from fidnet_runtime.core.errors import BackendError
from fidnet_runtime.core.resources import Resources
from fidnet_runtime.model.camera_graph import CAMERA_INPUT_NAME, CAMERA_OUTPUT_NAME, CameraGraphFile
from fidnet_runtime.model.file import INPUT_NAME, OUTPUT_NAME, ModelFile, ModelInfo
from fidnet_runtime.model.graphs import Shape
from fidnet_runtime.model.tile_rules import TileRules

MAX_TENSOR_ELEMENT_COUNT = 2**31 - 1
MAX_BATCH_SAMPLE_COUNT = 2_000_000


def derive_network_profile(info: ModelInfo, tile_shape: Shape = (1, 1, 1)) -> Profile:
    """Return the profile of all default tiles, or a larger one if `tile_shape` needs it.

    Args:
        tile_shape: bands, rows and columns.
    """
    rules, multiple = TileRules.from_info(info), info.size_multiple
    typical = (info.training_bands, rules.side, rules.side)
    side = max(rules.max_uncut_side, *info.probe_shape[1:])
    maximum: Shape = (rules.max_band_count, side, side)
    if not _is_within(tile_shape, maximum):
        maximum = tuple(map(max, tile_shape, info.probe_shape))
        typical = (maximum[0], maximum[1], maximum[2])
    if math.prod(maximum) * info.widest_channels > MAX_TENSOR_ELEMENT_COUNT:
        bands, rows, columns = maximum
        side = math.isqrt(MAX_TENSOR_ELEMENT_COUNT // (bands * info.widest_channels))
        raise BackendError(
            f"a tile of {rows} x {columns} x {bands} exceeds TensorRT's limit of 2^31 elements in "
            f"a tensor; use `tile={side - side % multiple}` or less"
        )
    batch = max(1, min(MAX_BATCH_SIZE, MAX_BATCH_SAMPLE_COUNT // math.prod(maximum)))
    minimum = (1, info.training_bands if info.folded else 1, multiple, multiple)
    return {INPUT_NAME: [minimum, (batch, *typical), (batch, *maximum)]}


def _is_within(shape: Shape, maximum: Shape) -> bool:
    return all(size <= limit for size, limit in zip(shape, maximum, strict=True))


class TensorRTBackend(Backend):
    on_gpu = True

    def __init__(self, model: ModelFile, resources: Resources) -> None:
        self._model, self._resources = model, resources
        self.executor = Executor(model.engine_target)
        self.info, self.precision = model.info, model.info.precision
        self.description = f"tensorrt ({self.executor.gpu.name}, {self.precision})"
        self._engines: dict[Shape, Engine] = {}  # by their maximum input shape

    @classmethod
    def open_camera_graph(cls, graph: CameraGraphFile) -> tuple[Callable[[Array], Array], str]:
        executor, cupy = Executor(graph.engine_target), import_cupy()
        engine = load_camera_engine(executor, graph)

        def run_graph(raw: Array) -> Array:
            inputs, clean = {CAMERA_INPUT_NAME: cupy.asarray(raw)}, cupy.empty(raw.shape, "f4")
            executor.run(engine, [GraphCall(inputs, {CAMERA_OUTPUT_NAME: clean})])
            return to_host(clean)

        return run_graph, f"tensorrt ({executor.gpu.name})"

    @cached_property
    def device_graphs(self) -> TensorRTGraphs:
        return TensorRTGraphs(self.executor)

    def close(self) -> None:
        super().close()
        self.executor.close()

    def prepare(self, tile_shape: Shape) -> str:
        return self.load_engine(tile_shape)[0].digest

    def load_engine(self, tile_shape: Shape = (1, 1, 1)) -> tuple[Engine, int]:
        """Return an engine for (bands, rows, columns) tiles, and its maximum batch size."""
        for maximum, engine in list(self._engines.items()):
            if _is_within(tile_shape, maximum[1:]):
                return engine, maximum[0]
        if target := self._model.engine_target:
            maximum = tuple(target.maximum_shape)
            if not _is_within(tile_shape, maximum[1:]):
                raise BackendError(
                    f"the engine file takes tiles of up to {maximum[2]} x {maximum[3]} pixels; "
                    "drop `tile`, or give the .onnx file as `model`"
                )
            engine = self.executor.load_serialized("network", self._model.content)
        else:
            profile = derive_network_profile(self.info, tile_shape)
            maximum = profile[INPUT_NAME][2]
            engine = self.executor.load_onnx("network", self._model.content, profile)
        self._engines[maximum] = engine
        return engine, maximum[0]

    def _run(self, tiles: Array) -> Array:
        engine, max_batch_size = self.load_engine(tiles.shape[1:])
        size = min(max_batch_size, choose_gpu_batch_size(tiles, self.info, self._resources))
        inputs = import_cupy().asarray(tiles)
        outputs: Array = np.empty_like(inputs)
        batches = (np.s_[start : start + size] for start in range(0, len(tiles), size))
        calls = [
            GraphCall({INPUT_NAME: inputs[batch]}, {OUTPUT_NAME: outputs[batch]})
            for batch in batches
        ]
        self.executor.run(engine, calls)
        return outputs if is_on_gpu(tiles) else to_host(outputs)


def load_camera_engine(executor: Executor, graph: CameraGraphFile) -> Engine:
    if graph.engine_target:
        return executor.load_serialized("camera", graph.content)
    return executor.load_onnx("camera", graph.content, {})
