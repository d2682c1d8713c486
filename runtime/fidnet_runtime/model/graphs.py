"""Signatures of the bundled pipeline graphs. Their PyTorch source is `fidnet.pipeline`.

The export, the engines and the TensorRT profiles all derive from this table.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

GRAPH_DIRECTORY = Path(__file__).parents[1] / "bundled" / "graphs"
CELL_SIDE = 4  # pixels; sections are padded to a multiple of this

Axes = tuple[str, ...]
Shape = tuple[int, ...]
AxisRanges = Mapping[str, tuple[int, int, int]]  # the minimum, typical and maximum size

# Each must grow with the axes that it depends on, or a profile's corners would not bound it.
_DERIVED_AXES: dict[str, Callable[[Mapping[str, int]], int]] = {
    "cell_rows": lambda sizes: sizes["rows"] // CELL_SIDE,
    "cell_columns": lambda sizes: sizes["columns"] // CELL_SIDE,
    "coarse_height": lambda sizes: max(2, sizes["height"] // CELL_SIDE),
    "coarse_width": lambda sizes: max(2, sizes["width"] // CELL_SIDE),
    "detector_pixels": lambda sizes: sizes["columns"] * sizes["bands"],
    "channels": lambda sizes: sizes["components"] + 2,  # the residual energy and its expectation
    "spatial": lambda sizes: sizes["leading"] + sizes["weak"],
    "tile_channels": lambda sizes: sizes["leading"] + sizes["weak"] + 3,  # and the constant
    "noise_channels": lambda sizes: sizes["leading"] + sizes["weak"] + 1,  # the noise level
}


@dataclass(frozen=True)
class GraphSignature:
    """The axes of a graph's tensors, by tensor name. A numeric axis has that fixed size.

    Tensors whose name ends in "index" are int32, and all others float32.

    Attributes:
        split_axis: the graph may run on consecutive blocks of this leading axis. Outputs without
            that axis are then sums, which add up over the blocks.
        halo: the rows before and after a block that its outputs depend on.
        is_split_on_cpu: False if blocks only bound a GPU's memory, and make a CPU no faster.
    """

    inputs: Mapping[str, Axes]
    outputs: Mapping[str, Axes]
    split_axis: str
    halo: tuple[int, int] = (0, 0)
    is_split_on_cpu: bool = True

    @cached_property
    def block_unit(self) -> int:
        """What the start of a block is a multiple of."""
        tensors = {**self.inputs, **self.outputs}.values()
        return CELL_SIDE if any(axes[0] == "cell_rows" for axes in tensors) else 1

    @cached_property
    def block_divisors(self) -> dict[str, int]:
        """For each tensor that is split, how many steps of the split axis one of its own spans."""
        divisors = {self.split_axis: 1} | ({"cell_rows": CELL_SIDE} if self.block_unit > 1 else {})
        tensors = {**self.inputs, **self.outputs}
        return {name: divisors[axes[0]] for name, axes in tensors.items() if axes[0] in divisors}

    @property
    def has_cells(self) -> bool:
        return CELL_SIDE in self.block_divisors.values()

    def bind_axes(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        """Return the size of each axis that the shapes of the inputs determine."""
        sizes = {
            axis: size
            for name, axes in self.inputs.items()
            for axis, size in zip(axes, shapes[name], strict=True)
        }
        if "cell_rows" in sizes:
            sizes["rows"] = CELL_SIDE * sizes["cell_rows"]
        if "spatial" in sizes:
            sizes["weak"] = sizes["spatial"] - sizes["leading"]
        return sizes


def resolve_shape(axes: Axes, sizes: Mapping[str, int]) -> Shape:
    """Return the shape of a tensor with `axes`. Axes missing from `sizes` are derived from it."""

    def resolve_size(axis: str) -> int:
        if axis.isdigit():
            return int(axis)
        return sizes[axis] if axis in sizes else _DERIVED_AXES[axis](sizes)

    return tuple(map(resolve_size, axes))


def get_dtype(tensor_name: str) -> str:
    return "int32" if tensor_name.endswith("index") else "float32"


def _define_graph(split_axis: str, inputs: str, outputs: str, **options: Any) -> GraphSignature:
    """Parse declarations of the form "name, name: axis axis; name: axis"."""

    def parse_tensors(text: str) -> dict[str, Axes]:
        declarations = (declaration.split(":") for declaration in text.split(";"))
        return {
            name.strip(): tuple(axes.split())
            for names, axes in declarations
            for name in names.split(",")
        }

    return GraphSignature(parse_tensors(inputs), parse_tensors(outputs), split_axis, **options)


# Columns are the innermost axis, so that a cube of few bands fills vector registers too.
_CUBE, _MAP = "rows bands columns", "rows 1 columns"
_CELLS = "cell_rows cell_columns"
_TILE_FILTERS = """
    row_blur: 4 height height; column_blur: 4 width width;
    row_window: 3 coarse_height height; column_window: 3 coarse_width width;
    row_interpolation: height coarse_height; column_interpolation: width coarse_width"""
_COMPONENTS = "rows components columns"

GRAPHS = {
    "calibrate": _define_graph(
        "rows",
        f"""counts: {_CUBE}; dark, gain, interpolation_weight: bands columns; ceiling: rows 1 1;
        neighbor_index: 2 detector_pixels""",
        f"values: {_CUBE}",
    ),
    "predict": _define_graph(
        "rows",
        f"""filled: {_CUBE}; pixel_mask: {_MAP}; analysis: components bands;
        synthesis: bands components; constant: components; residual_scale, energy_weight: bands""",
        f"residual: {_CUBE}; energy, magnitude: {_MAP}",
    ),
    "encode": _define_graph(
        "rows",
        f"""filled: {_CUBE}; pixel_mask, expected_energy: {_MAP}; analysis: components bands;
        synthesis: bands components; constant: components; energy_weight: bands""",
        "encoded: rows columns channels",
    ),
    "sum_samples": _define_graph(
        "rows",
        f"filled: {_CUBE}; row_pooling: rows row_segments; column_pooling: column_segments columns",
        f"""cell_sums: {_CELLS} bands; column_sums: row_segments bands columns;
        row_sums: rows bands column_segments""",
        is_split_on_cpu=False,
    ),
    "encode_tiles": _define_graph(
        "tiles",
        f"""pixels: pixel_count tile_channels; pixel_index: tiles height width;
        target_scale: spatial; network_padding: network_depth leading; level_limit: 1;
        {_TILE_FILTERS}""",
        """network_input: tiles network_depth height width; weak_noise: tiles weak height width;
        rotation: tiles spatial spatial; level: tiles 1 height width""",
    ),
    "decode_tiles": _define_graph(
        "tiles",
        f"""network_input, network_output: tiles network_depth height width;
        network_padding: network_depth leading; weak_noise: tiles weak height width;
        rotation: tiles spatial spatial; level: tiles 1 height width; target_scale: spatial;
        {_TILE_FILTERS}""",
        "noise_tiles: tiles height width noise_channels",
    ),
    "join_tiles": _define_graph(
        "rows",
        f"""encoded: rows columns channels; filled: {_CUBE}; pixel_mask: {_MAP};
        noise_pixels: tile_pixels noise_channels; tile_index: rows columns;
        shrinkage: components""",
        f"""denoised: rows components columns; level: {_MAP};
        cell_components: {_CELLS} components; cell_level: {_CELLS} 1;
        gram_matrix: components components; cross_products: components bands;
        removed_energy: components; level_energy: 1""",
    ),
    "detect_signal": _define_graph(
        "rows",
        f"""cell_sums: {_CELLS} bands; cell_components: {_CELLS} components; cell_level: {_CELLS} 1;
        loadings: components bands; cell_scale, cell_floor: bands""",
        f"cell_signal: {_CELLS} bands",
        halo=(CELL_SIDE, CELL_SIDE),
        is_split_on_cpu=False,
    ),
    "reconstruct": _define_graph(
        "rows",
        f"""filled: {_CUBE}; denoised: {_COMPONENTS}; level, pixel_mask: {_MAP};
        cell_signal: {_CELLS} bands; loadings: components bands; energy_threshold: 1;
        sample_scale, energy_weight, removed_scale, scale, center, minimum, maximum: bands""",
        f"""estimate, scores: {_CUBE}; is_suspect: {_MAP};
        column_scores: cell_rows bands columns; row_scores: rows bands""",
    ),
    "restore": _define_graph(
        "rows",
        f"""values, estimate, filled, weight, line_codes: {_CUBE}; level: {_MAP};
        energy_threshold: 1; sample_scale, window_scale, energy_weight, center, scale, noise_limit,
        offset_limit, minimum, maximum, ceiling, saturation_limit: bands""",
        f"output, flags, restored: {_CUBE}; replaced_count, restored_count: rows bands",
    ),
    "estimate_errors": _define_graph(
        "rows",
        f"""filled, restored: {_CUBE}; denoised: {_COMPONENTS}; level, pixel_mask: {_MAP};
        loadings: components bands; inverse_energy: components; squared_loadings: bands components;
        column_variance: bands columns; row_variance: rows bands 1;
        sliding_scale, base_variance, noise_variance, min_variance, error_scale: bands""",
        f"standard_error: {_CUBE}",
        halo=(2, 2),
    ),
}


def read_graph(name: str) -> bytes:
    """Return the bundled ONNX file of the graph `name`."""
    return (GRAPH_DIRECTORY / f"{name}.onnx").read_bytes()
