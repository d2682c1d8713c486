"""Exports `fidnet.pipeline` to the runtime's bundled graphs. `make graphs` runs this module."""

import sys

import onnx
import torch
from torch import Tensor, nn

from fidnet.pipeline import MODULES
from fidnet_export.graph import to_onnx
from fidnet_runtime.export_api import GRAPH_DIRECTORY, GRAPHS, get_dtype, resolve_shape

# All different and above 1, or the tracer would fix them or tie them together.
EXAMPLE_SIZES = {
    "rows": 12,
    "columns": 20,
    "bands": 23,
    "row_segments": 9,
    "column_segments": 11,
    "components": 17,
    "weak": 6,
    "leading": 8,
    "network_depth": 13,
    "tiles": 3,
    "height": 16,
    "width": 28,
    "coarse_height": 5,
    "coarse_width": 10,
    "pixel_count": 241,
    "tile_pixels": 1345,
}


class PositionalInputs(nn.Module):
    """Passes positional tensors to a pipeline module by the names in its signature."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.module, self.input_names = MODULES[name], list(GRAPHS[name].inputs)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...] = self.module(
            **dict(zip(self.input_names, inputs, strict=True))
        )
        return outputs


def export_graph(name: str) -> onnx.ModelProto:
    """Trace the module `name`, with all named axes of its signature dynamic."""
    signature = GRAPHS[name]
    examples = {
        tensor: torch.ones(
            resolve_shape(axes, EXAMPLE_SIZES), dtype=getattr(torch, get_dtype(tensor))
        )
        for tensor, axes in signature.inputs.items()
    }
    dynamic_shapes = tuple(
        [torch.export.Dim.STATIC if axis.isdigit() else torch.export.Dim.DYNAMIC for axis in axes]
        for axes in signature.inputs.values()
    )
    module = PositionalInputs(name).eval()
    model = to_onnx(module, examples, list(signature.outputs), (dynamic_shapes,))
    declared = {**signature.inputs, **signature.outputs}
    for tensor in (*model.graph.input, *model.graph.output):
        dimensions = tensor.type.tensor_type.shape.dim
        for dimension, axis in zip(dimensions, declared[tensor.name], strict=True):
            if not axis.isdigit():
                dimension.dim_param = axis
    return model


def main() -> None:
    GRAPH_DIRECTORY.mkdir(exist_ok=True)
    for name in sys.argv[1:] or GRAPHS:
        onnx.save(export_graph(name), GRAPH_DIRECTORY / f"{name}.onnx")


if __name__ == "__main__":
    main()
