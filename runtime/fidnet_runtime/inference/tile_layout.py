"""Index arrays and filter matrices, by which the graphs cut, filter and join tiles."""

import math
from functools import lru_cache

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.model.graphs import CELL_SIDE
from fidnet_runtime.tiling.tiles import Span, Tiling

# Stored networks were trained on layers that these sigmas separate; a change needs a new format.
LAYER_SIGMAS_PIXELS = (1.0, 3.0)
WIENER_WINDOW_SIGMAS_PIXELS = (3.0, 6.0, 10.0)


@lru_cache(128)
def build_blur_matrix(size: int, sigma: float) -> Array:
    """Return the (size, size) Gaussian blur of one axis, renormalized at the ends."""
    positions = np.arange(size)
    weights = np.exp(-0.5 * ((positions[:, None] - positions) / sigma) ** 2)
    weights[weights < 1e-6] = 0  # denormal numbers are slow
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


@lru_cache(32)
def build_tile_filters(height: int, width: int, level_sigma: float = 1.0) -> dict[str, Array]:
    """Return the matrices of `fidnet.pipeline.spatial.TileFilters`.

    The blurs are those of the two layers, and of the noise level and its wider cap. The windows
    average onto a coarse grid, from which the interpolation leads back.
    """
    matrices = {}
    for axis, size in (("row", height), ("column", width)):
        sigmas = (*LAYER_SIGMAS_PIXELS, level_sigma, 3 * level_sigma)
        grid = np.linspace(0, size - 1, max(2, size // CELL_SIDE)).round().astype(int)
        windows = [build_blur_matrix(size, sigma)[grid] for sigma in WIENER_WINDOW_SIGMAS_PIXELS]
        linear_bases = [np.interp(np.arange(size), grid, unit) for unit in np.eye(len(grid))]
        matrices[f"{axis}_blur"] = np.stack([build_blur_matrix(size, sigma) for sigma in sigmas])
        matrices[f"{axis}_window"] = np.stack(windows)
        matrices[f"{axis}_interpolation"] = np.stack(linear_bases, axis=1, dtype=np.float32)
    return matrices


def round_to_cells(size: int) -> int:
    return math.ceil(size / CELL_SIDE) * CELL_SIDE


def _lay_out_axis(size: int, step: int, spans: list[Span]) -> tuple[Array, Array, Array]:
    """Cover each of `step` interleaved lattices by `compute_spans`, mirrored beyond its end.

    Returns:
        The (tiles, side) positions that the tiles are taken from; and for each position up to whole
        cells, the tile whose middle it is nearest to, and its offset in that tile.
    """
    positions: list[Array] = []
    tiles, offsets = np.zeros((2, round_to_cells(size)), np.int32)
    best_weights = np.zeros(size)
    for phase in range(step):
        lattice = np.arange(min(phase, size - 1), size, step)
        mirrored = np.pad(lattice, (0, spans[-1].extent.stop - len(lattice)), "reflect")
        for span in spans:
            inside = lattice[span.extent]
            nearer = np.flatnonzero(span.weights[: len(inside)] > best_weights[inside])
            tiles[inside[nearer]], offsets[inside[nearer]] = len(positions), nearer
            best_weights[inside[nearer]] = span.weights[nearer]
            positions.append(mirrored[span.extent])
    return np.array(positions, np.int32), tiles, offsets


@lru_cache(16)
def build_tile_indices(
    tiling: Tiling, shape: tuple[int, int], correlation_length: tuple[int, int]
) -> tuple[Array, Array]:
    """Tile an image of `shape`. Resampled noise is white on lattices `correlation_length` apart.

    Returns:
        The (tiles, height, width) flat index of each tile pixel in the padded image, and the
        (rows, columns) flat index of each of its pixels in the tiles.
    """
    lattice_shape = (1, *np.ceil(np.divide(shape, correlation_length)).astype(int).tolist())
    padded_shape = np.add(lattice_shape, [0, *tiling.get_padding(lattice_shape)])
    all_spans = tiling.compute_spans(tuple(padded_shape.tolist()))[1:]
    (rows, row_tiles, row_offsets), (columns, column_tiles, column_offsets) = map(
        _lay_out_axis, shape, correlation_length, all_spans
    )
    height, width = rows.shape[1], columns.shape[1]
    pixel_index = rows[:, None, :, None] * round_to_cells(shape[1]) + columns[:, None]
    tiles = row_tiles[:, None] * len(columns) + column_tiles
    tile_index = (tiles * height + row_offsets[:, None]) * width + column_offsets
    return pixel_index.reshape(-1, height, width), tile_index


def map_nodata_pixels(valid_pixel_mask: Array) -> Array:
    """Return a valid flat index for each pixel: its mirror image about the nearest valid pixel.

    Mirroring keeps the statistics of the noise, which a smooth fill would not.
    """
    from scipy import ndimage

    shape = valid_pixel_mask.shape
    nearest = ndimage.distance_transform_edt(~valid_pixel_mask, None, False, True)
    mirrored = np.ravel_multi_index(2 * nearest - np.indices(shape), shape, mode="clip")
    is_valid = valid_pixel_mask.ravel()[mirrored]
    return np.ravel(np.where(is_valid, mirrored, np.ravel_multi_index(nearest, shape)))
