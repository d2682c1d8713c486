"""Index arrays that link an image's tiles to those of the same image at half the resolution."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.inference.tile_layout import build_tile_indices, round_to_cells
from fidnet_runtime.tiling.tiles import Tiling

MIN_CONTEXT_SIDE_TILES = 1.15  # a smaller coarse image adds little, and its tiles overlap too much


@dataclass(frozen=True)
class ContextLayout:
    """All indices are flat, and coarse pixels are in reading order with padding to whole cells.

    Attributes:
        shape: the coarse image's rows and columns, without the padding.
        group_index: (4, coarse pixels), the pixels of the fine image that each one pools.
        group_tile_index: the same pixels, in the fine tiles.
        nearest_index: (4, fine tile pixels), the nearest coarse pixels, nearest first.
    """

    shape: tuple[int, int]
    group_index: Array
    group_tile_index: Array
    nearest_index: Array


@lru_cache(16)
def build_context_layout(tiling: Tiling, shape: tuple[int, int]) -> ContextLayout | None:
    """Return None if the image is too small to gain from a coarser one."""
    coarse_shape = shape[0] // 2, shape[1] // 2
    if min(coarse_shape) < MIN_CONTEXT_SIDE_TILES * tiling.tile:
        return None
    pixel_index, tile_index = build_tile_indices(tiling, shape, (1, 1))
    width, coarse_width = round_to_cells(shape[1]), round_to_cells(coarse_shape[1])
    tops, lefts = (2 * np.arange(round_to_cells(size)).clip(0, size - 1) for size in coarse_shape)
    groups = np.stack(
        [
            ((tops[:, None] + down) * width + lefts + across).ravel()
            for down, across in np.ndindex(2, 2)
        ]
    )
    rows, columns = (
        np.stack([positions // 2, positions // 2 + 2 * (positions % 2) - 1]).clip(0, size - 1)
        for positions, size in zip(np.divmod(pixel_index.ravel(), width), coarse_shape, strict=True)
    )
    nearest = (rows[:, None] * coarse_width + columns).reshape(4, -1)
    return ContextLayout(
        coarse_shape, groups.astype("i4"), tile_index.take(groups), nearest.astype("i4")
    )
