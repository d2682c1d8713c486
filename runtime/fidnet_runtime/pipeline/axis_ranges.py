"""The sizes that each axis of the graphs can have, from which TensorRT's profiles are derived."""

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.estimation.band_stripes import MAX_SEGMENT_COUNT
from fidnet_runtime.estimation.texture import MAX_LAG_PIXELS
from fidnet_runtime.inference.spatial import MAX_SPATIAL_COMPONENT_COUNT
from fidnet_runtime.inference.tile_layout import round_to_cells
from fidnet_runtime.model.graphs import AxisRanges, Shape
from fidnet_runtime.model.tile_rules import SIDE_STEP, round_up
from fidnet_runtime.tiling.tiles import Tiling

# One set of engines serves every section of a file with up to 512 bands, and every stream of up to
# 1,056 columns.
DEFAULT_BAND_COUNT, DEFAULT_ROW_COUNT, DEFAULT_COLUMN_COUNT = 512, 404, 1056
DEFAULT_PIXEL_COUNT = 248 * DEFAULT_COLUMN_COUNT
MIN_BAND_COUNT = 16  # the self-check's cube has so many
MAX_BLOCK_TILE_COUNT = 64


def derive_axis_ranges(tiling: Tiling, section_shape: Shape = (1, 1, 1)) -> AxisRanges:
    """Return ranges that hold every section of a file, and sections up to `section_shape`.

    Args:
        section_shape: the bands, rows and columns of the largest section that spans a whole frame.
    """
    band_count, row_count, column_count = section_shape[0], *map(round_to_cells, section_shape[1:])
    pixel_count = max(DEFAULT_PIXEL_COUNT, row_count * column_count)
    if band_count > DEFAULT_BAND_COUNT or column_count <= DEFAULT_COLUMN_COUNT:
        band_count = round_up(band_count, DEFAULT_BAND_COUNT)
    band_count = max(band_count, MIN_BAND_COUNT)
    row_count = max(row_count, DEFAULT_ROW_COUNT)
    column_count = max(column_count, DEFAULT_COLUMN_COUNT)
    rows = np.arange(1, row_count + 1)
    columns = np.minimum(column_count, pixel_count // rows)
    tile_pixel_count = (
        _bound_tiled_length(tiling, rows) * _bound_tiled_length(tiling, columns)
    ).max()
    depth, side = tiling.info.training_bands, max(tiling.max_side, tiling.rules.max_uncut_side)
    leading_count = min(depth, band_count)
    weak_count = max(1, min(band_count, MAX_SPATIAL_COMPONENT_COUNT) - leading_count)
    ranges = {
        "rows": (1, 96, row_count),
        "columns": (1, 256, column_count),
        "bands": (1, 200, band_count),
        "row_segments": (1, 8, MAX_SEGMENT_COUNT),
        "column_segments": (1, 8, MAX_SEGMENT_COUNT),
        "components": (3, 25, band_count + 2),  # with the constant and a component of zeros
        "leading": (1, depth, leading_count),
        "weak": (1, 16, weak_count),
        "network_depth": (1, depth, depth),
        "tiles": (1, 32, MAX_BLOCK_TILE_COUNT),
        "height": (1, tiling.rules.side, side),
        "width": (1, tiling.rules.side, side),
        "pixel_count": (1, 49_152, pixel_count),
        "tile_pixels": (1, 73_728, int(tile_pixel_count)),
    }
    return {axis: (low, min(typical, high), high) for axis, (low, typical, high) in ranges.items()}


def _bound_tiled_length(tiling: Tiling, sizes: Array) -> Array:
    """Return the largest total length of the tiles along axes of `sizes`, for any lattice step."""
    steps = np.arange(1, MAX_LAG_PIXELS + 1)[:, None]
    lengths = np.ceil(sizes / steps)
    counts = np.ceil((lengths - tiling.overlap) / (tiling.tile - tiling.overlap))
    padded = np.ceil(lengths / SIDE_STEP) * SIDE_STEP
    tiled = np.maximum(padded, counts * tiling.tile * (lengths > tiling.tile))
    return np.asarray((steps * tiled).max(axis=0))
