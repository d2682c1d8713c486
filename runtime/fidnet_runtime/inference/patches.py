"""Gathers a few square patches of a buffer into a small one, for a graph to run on those alone."""

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array

MOSAIC_COLUMN_COUNT = 96


class Mosaic:
    """Patches of one shape, in rows of `MOSAIC_COLUMN_COUNT` columns.

    The first patches are repeated to fill the last row. Beyond the image, its edge is repeated.

    Args:
        tops, lefts: each patch's first pixel.
        patch_shape, image_shape: the rows and columns of a patch, and of the buffers.
    """

    def __init__(
        self,
        engine: GraphEngine,
        tops: Array,
        lefts: Array,
        patch_shape: tuple[int, int],
        image_shape: tuple[int, ...],
    ) -> None:
        self._engine, self._patch_shape, self._count = engine, patch_shape, len(tops)
        across = MOSAIC_COLUMN_COUNT // patch_shape[1]
        self._grid = -(-len(tops) // across), across
        self._centers = tuple(np.s_[side // 2 :: side] for side in patch_shape)
        self.row_offsets, self.column_offsets = (
            np.tile(offsets, self._grid) for offsets in np.indices(patch_shape)
        )
        rows, columns = (
            self.expand(tops) + self.row_offsets,
            self.expand(lefts) + self.column_offsets,
        )
        self._index = rows.clip(0, image_shape[0] - 1), columns.clip(0, image_shape[1] - 1)
        self.is_inside = (rows == self._index[0]) & (columns == self._index[1])
        self._rows, self._columns = (engine.to_device(index, "int64") for index in self._index)

    def expand(self, values: Array) -> Array:
        """Return the host's (rows, columns) map that has each patch's value at all its pixels."""
        height, width = self._patch_shape
        return np.resize(values, self._grid).repeat(height, 0).repeat(width, 1)

    def gather(self, buffer: Array) -> Array:
        return self._engine.to_device(buffer[self._rows, :, self._columns].swapaxes(1, 2))

    def scatter(self, mosaic: Array, buffer: Array, is_written: Array | None = None) -> None:
        """Write the central pixels, or those of the host's mask `is_written`, into `buffer`."""
        index = self._centers if is_written is None else np.nonzero(is_written)
        buffer[self._rows[index], :, self._columns[index]] = mosaic.swapaxes(1, 2)[index]

    def mark(self, mask: Array) -> None:
        """Set the patches' pixels in a (rows, columns) `mask` on the host."""
        mask[self._index] = True

    def list_centers(self, mosaic: Array) -> Array:
        """Return the (patches, channels) of the central pixels, without the repetitions."""
        return mosaic.swapaxes(1, 2)[self._centers].reshape(-1, mosaic.shape[1])[: self._count]
