"""The pipeline's modules, run eagerly behind the runtime's engine interface."""

import torch
from torch.utils.dlpack import from_dlpack

from fidnet.pipeline import MODULES
from fidnet_runtime.training_api import GRAPHS, GraphCall, GraphEngine


class TorchGraphs(GraphEngine):
    """Needs no ONNX engine, so training and `TorchBackend` work wherever PyTorch does."""

    def __init__(self, on_gpu: bool = False) -> None:
        super().__init__()
        self.on_gpu = on_gpu

    @torch.inference_mode()
    def _execute(self, name: str, call: GraphCall) -> None:
        results = MODULES[name](**{key: from_dlpack(array) for key, array in call.inputs.items()})
        for key, result in zip(GRAPHS[name].outputs, results, strict=True):
            from_dlpack(call.outputs[key]).copy_(result)
        if self.on_gpu:
            torch.cuda.current_stream().synchronize()
