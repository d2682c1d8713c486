"""The pipeline's modules, run eagerly behind the runtime's engine interface."""

from collections.abc import Sequence

import torch
from torch.utils.dlpack import from_dlpack

from fidnet.pipeline import MODULES
from fidnet_runtime.training_api import GraphCall, GraphEngine


class TorchGraphs(GraphEngine):
    """Needs no ONNX engine, so training and `TorchBackend` work wherever PyTorch does."""

    def __init__(self, on_gpu: bool = False) -> None:
        super().__init__()
        self.on_gpu = on_gpu

    @torch.inference_mode()
    def _execute(self, name: str, calls: Sequence[GraphCall]) -> None:
        for call in calls:
            results = MODULES[name](
                **{key: from_dlpack(array) for key, array in call.inputs.items()}
            )
            for array, result in zip(call.outputs.values(), results, strict=True):
                from_dlpack(array).copy_(result)
        if self.on_gpu:
            torch.cuda.current_stream().synchronize()
