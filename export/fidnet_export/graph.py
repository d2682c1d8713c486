"""Tracing the rewritten network into ONNX."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import nn

from fidnet_runtime import ModelInfo
from fidnet_runtime.export_api import INPUT_NAME, OUTPUT_NAME

# Within what TensorRT 10 and the last ONNX Runtime for Python 3.10 take.
OPSET, IR_VERSION = 18, 10
_PUBLIC_PREFIX = "public."
_AXES = ("batch", "bands", "rows", "columns")
# All different and above 1, or the tracer would fix them or tie them together.
_EXAMPLE_BATCH, _EXAMPLE_BANDS, _EXAMPLE_SIDES = 2, 5, (40, 56)


def trace_network(portable: nn.Module, info: ModelInfo) -> onnx.ModelProto:
    bands = info.training_bands if info.folded else _EXAMPLE_BANDS
    dynamic, static = torch.export.Dim.DYNAMIC, torch.export.Dim.STATIC
    shapes = ([dynamic, static if info.folded else dynamic, dynamic, dynamic],)
    example = torch.zeros(_EXAMPLE_BATCH, bands, *_EXAMPLE_SIDES)
    model = to_onnx(portable, {INPUT_NAME: example}, [OUTPUT_NAME], shapes)
    for tensor in (*model.graph.input, *model.graph.output):
        dimensions = tensor.type.tensor_type.shape.dim
        for dimension, name in zip(dimensions, _AXES, strict=True):
            dimension.dim_param = name
        if info.folded:
            dimensions[1].dim_value = bands
    return model


def to_onnx(
    module: nn.Module,
    examples: Mapping[str, torch.Tensor],
    output_names: Sequence[str],
    dynamic_shapes: Any = None,
) -> onnx.ModelProto:
    """Trace `module` on the positional inputs `examples`, whose keys name the graph's inputs."""
    # It warns of torchvision's absence and of its own deprecations, on which users cannot act.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module,
            tuple(examples.values()),
            dynamic_shapes=dynamic_shapes,
            input_names=[_PUBLIC_PREFIX + name for name in examples],
            output_names=[_PUBLIC_PREFIX + name for name in output_names],
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    model.ir_version = IR_VERSION
    _drop_tracing_metadata(model.graph)
    _strip_public_prefix(model.graph, {*examples, *output_names})
    return model


def _strip_public_prefix(graph: onnx.GraphProto, public_names: set[str]) -> None:
    """Give the graph's inputs and outputs their public names.

    The tracer names values after operators, such as "mean", even if an input has that name.
    """

    def rename(name: str) -> str:
        return f"{name}.internal" if name in public_names else name.removeprefix(_PUBLIC_PREFIX)

    for tensor in (*graph.input, *graph.output, *graph.initializer):
        tensor.name = rename(tensor.name)
    for node in graph.node:
        node.input[:] = map(rename, list(node.input))
        node.output[:] = map(rename, list(node.output))


def _drop_tracing_metadata(graph: onnx.GraphProto) -> None:
    """Remove the tracer's metadata, whose stack traces hold paths of the exporting machine."""
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    graph.ClearField("value_info")
