"""PyTorch behind the runtime's backend interface, for validation and for GPUs without TensorRT."""

import threading
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from fidnet.network import FIDNet
from fidnet.pipeline.engine import TorchGraphs
from fidnet.replay import Replayed
from fidnet_runtime import Backend
from fidnet_runtime.training_api import (
    MAX_BATCH_SIZE,
    Array,
    GraphEngine,
    TileRules,
    balance_batch_size,
    run_in_batches,
)

# One tile would leave a GPU mostly idle, and a CPU takes a slow path for one small volume.
_GPU_BATCH_SAMPLES, _CPU_BATCH_SAMPLES = 16_000_000, 120_000
_SHAPES_RECORDED = 8  # each graph keeps its own working memory


class TorchBackend(Backend):
    """Runs the network on whichever device it is: `Denoiser(TorchBackend(network.cuda()))`.

    A `module` runs in the network's place, such as the export's FP16 rewrite of it.
    """

    def __init__(self, network: FIDNet, module: Callable[[Tensor], Tensor] | None = None) -> None:
        self._module = module or network
        self._device = next(network.parameters()).device
        self._graphs: dict[tuple[int, ...], Replayed[Tensor]] = {}
        self._lock = threading.Lock()
        self.info, self.on_gpu = network.info, self._device.type == "cuda"
        self.description = f"pytorch ({self._device})"

    def open_host_graphs(self, thread_count: int) -> GraphEngine:
        return TorchGraphs()

    @cached_property
    def device_graphs(self) -> GraphEngine:
        return TorchGraphs(on_gpu=True) if self.on_gpu else super().device_graphs

    def _run(self, tiles: Array) -> Array:
        samples = _GPU_BATCH_SAMPLES if self.on_gpu else _CPU_BATCH_SAMPLES
        maximum = max(1, min(MAX_BATCH_SIZE, samples // tiles[0].size))
        keeps_shape = self.on_gpu and TileRules.from_info(self.info).has_few_shapes
        with self._lock:
            return run_in_batches(
                tiles,
                maximum if keeps_shape else balance_batch_size(len(tiles), maximum),
                self._infer,
            )

    @torch.inference_mode()
    def _infer(self, tiles: Array, outputs: Array) -> None:
        if tiles.shape not in self._graphs and len(self._graphs) >= _SHAPES_RECORDED:
            self._graphs.clear()
        replayed = self._graphs.setdefault(tiles.shape, Replayed(self._module))
        inputs = from_dlpack(tiles)
        from_dlpack(outputs).copy_(replayed(inputs.to(self._device)))
