"""Runs a graph in exactly the types that it declares.

ONNX Runtime's CPU provider computes FP16 operators in FP32, and so hides their overflow.
"""

from typing import Any

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch.nn import functional

from fidnet_runtime.export_api import INPUT_NAME
from fidnet_runtime.training_api import Array, Float32Array


def _convolve(operands: tuple[Array, ...], function: Any, **settings: Any) -> tuple[Array]:
    """Convolve as a GPU does: sum in FP32, then round. ONNX's reference takes minutes."""
    tensors = [torch.from_numpy(operand.astype(np.float32)) for operand in operands]
    return (function(*tensors, **settings).numpy().astype(operands[0].dtype),)


class Conv(OpRun):
    def _run(self, *operands: Array, **attributes: Any) -> tuple[Array]:
        axes = operands[0].ndim - 2
        return _convolve(
            operands,
            functional.conv2d if axes == 2 else functional.conv3d,
            stride=attributes["strides"],
            padding=attributes["pads"][:axes],
            dilation=attributes["dilations"],
            groups=attributes["group"],
        )


class ConvTranspose(OpRun):
    def _run(self, *operands: Array, **attributes: Any) -> tuple[Array]:
        return _convolve(operands, functional.conv_transpose3d, stride=attributes["strides"])


class DequantizeLinear(OpRun):
    """The reference has none before opset 19. Ours are all symmetric."""

    def _run(self, values: Array, scale: Array, *_: Array, **attributes: Any) -> tuple[Array]:
        shape = [-1 if axis == attributes["axis"] else 1 for axis in range(values.ndim)]
        return (values.astype(np.float32) * scale.reshape(shape),)


def compute_all_tensors(model: onnx.ModelProto, tile: Float32Array) -> dict[str, Array]:
    """Return every tensor of the graph, by name, for one (bands, rows, columns) tile."""
    evaluator = ReferenceEvaluator(model, new_ops=[Conv, ConvTranspose, DequantizeLinear])
    with np.errstate(all="ignore"):
        tensors: Any = evaluator.run(None, {INPUT_NAME: tile[None]}, intermediate=True)
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def find_first_non_finite(tensors: dict[str, Array]) -> str | None:
    return next((name for name, tensor in tensors.items() if not np.isfinite(tensor).all()), None)
