"""What every inference engine offers the denoiser."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.core.errors import (
    BackendError,
    NonFiniteError,
    translate_engine_errors,
)
from fidnet_runtime.core.resources import Resources
from fidnet_runtime.model.camera_graph import CameraGraphFile
from fidnet_runtime.model.file import ModelInfo
from fidnet_runtime.model.graphs import Shape
from fidnet_runtime.model.tile_rules import TileRules

MAX_BATCH_SIZE = 48  # tiles; a whole section of components
_LIVE_TENSOR_COUNT = 3  # of the widest size
# Export demands 80, 50 and 35 dB, and a correct bf16 run can be as low as 48.
_MIN_PARITY_DB = {"fp32": 65, "fp16": 45, "bf16": 40, "int8": 32}


def open_cpu_graphs(thread_count: int) -> GraphEngine:
    """Return ONNX Runtime, which runs the graphs as fast as OpenVINO, and loads them sooner."""
    from fidnet_runtime.backends.onnxruntime_graphs import OnnxRuntimeGraphs

    return OnnxRuntimeGraphs(thread_count)


class Backend(ABC):
    """A network loaded into an engine.

    Attributes:
        info: the network's size rules.
        description: the engine, device and precision, as display text.
        precision: the coarsest arithmetic that it uses: "fp32", "fp16" or "bf16".
        on_gpu: it runs on a GPU, and takes CuPy's arrays as well as NumPy's.
    """

    info: ModelInfo
    description: str
    precision: str = "fp32"
    on_gpu: bool = False

    def close(self) -> None:
        """Free the engine's memory."""
        if engine := vars(self).pop("device_graphs", None):
            engine.close()

    @classmethod
    def open_camera_graph(cls, graph: CameraGraphFile) -> tuple[Callable[[Array], Array], str]:
        """Return a function from `raw` to `clean` on the host, and its engine's description."""
        raise BackendError(f"{cls.__name__} does not run a camera's graph")

    def prepare(self, tile_shape: Shape) -> str:
        """Build what tiles of up to (bands, rows, columns) need, and return that build's digest."""
        return self.description

    def open_host_graphs(self, thread_count: int) -> GraphEngine:
        """Return a new engine for the pipeline's graphs on the CPU."""
        return open_cpu_graphs(thread_count)

    @cached_property
    def device_graphs(self) -> GraphEngine:
        """The engine that runs the pipeline's graphs on the GPU."""
        raise BackendError(f"{self.description} does not run on a GPU; choose another `backend`")

    @abstractmethod
    def _run(self, tiles: Array) -> Array:
        """Return a new array of the same shape and library. `tiles` are contiguous float32."""

    def run(self, tiles: Array) -> Array:
        """Denoise (tiles, bands, rows, columns). The result is on the same device."""
        inputs = tiles if self.on_gpu else to_host(tiles)
        with translate_engine_errors(self.description, "try a smaller `tile` or another `backend`"):
            outputs = self._run(inputs.astype(np.float32, order="C", copy=False))
            if not np.isfinite(outputs).all():
                raise NonFiniteError(
                    f"{self.description} gave non-finite values; the network needs values "
                    "near 0 to 1, so drop `plain`, or try an FP32 model or another `backend`"
                )
            return np.asarray(outputs, like=tiles)


def get_min_parity_db(backend: Backend) -> int:
    """Return the parity with PyTorch that the coarser of its and its model's precision reaches."""
    return min(_MIN_PARITY_DB[backend.precision], _MIN_PARITY_DB[backend.info.precision])


def _estimate_working_bytes(tiles: Array, info: ModelInfo) -> int:
    return int(tiles[0].nbytes) * info.widest_channels * _LIVE_TENSOR_COUNT


def count_cpu_workers(tiles: Array, info: ModelInfo, resources: Resources) -> int:
    """Return how many tiles to run at once. One tile a core is faster than shared tiles."""
    workers = resources.count_concurrent(_estimate_working_bytes(tiles, info))
    # A tile of a fixed shape is too small to split, and one count means one compilation.
    return workers if TileRules.from_info(info).has_few_shapes else min(workers, len(tiles))


def choose_gpu_batch_size(tiles: Array, info: ModelInfo, resources: Resources) -> int:
    """Return the tile count of each batch.

    Large tiles change shape with every cube, and are never padded.
    """
    size = min(MAX_BATCH_SIZE, resources.count_fitting(_estimate_working_bytes(tiles, info)))
    return (
        size if TileRules.from_info(info).has_few_shapes else balance_batch_size(len(tiles), size)
    )


def balance_batch_size(count: int, maximum: int) -> int:
    """Return the size of the fewest equal batches that hold this many tiles."""
    return -(-count // -(-count // maximum))


def run_in_batches(tiles: Array, size: int, infer: Callable[[Array, Array], None]) -> Array:
    """Call `infer(inputs, outputs)` for each batch. Padding gives all batches one shape.

    `infer` must have read its inputs when it returns, since the padded copy is then freed.
    """
    padding_count = -len(tiles) % size
    padded = (
        np.concatenate([tiles, np.zeros((padding_count, *tiles.shape[1:]), "f4", like=tiles)])
        if padding_count
        else tiles
    )
    outputs: Array = np.empty_like(padded)
    for first in range(0, len(padded), size):
        infer(padded[first : first + size], outputs[first : first + size])
    return outputs[: len(tiles)]
