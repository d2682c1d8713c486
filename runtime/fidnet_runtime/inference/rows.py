"""The buffers that pass between the stages.

Each is (rows, channels, columns) on the engine's device, and padded to whole cells.
"""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.buffers import allocate_array
from fidnet_runtime.inference.parameters import NormalizationParameters


@dataclass(frozen=True)
class InputRows:
    """The samples of all bands in FP32. Nodata and the padding are not finite.

    Attributes:
        shape: the rows and columns without the padding.
        normalization: that of `values`.
        pixel_mask: (rows, 1, columns); 1 at the pixels that have data.
        minimum, maximum: of each band's valid samples; finite even if it has none.
        has_data: the (rows, columns) mask on the host, or None if the run is traced.
        is_complete: those pixels have a valid sample in every band.
    """

    values: Array
    shape: tuple[int, int]
    normalization: NormalizationParameters
    pixel_mask: Array
    minimum: Array
    maximum: Array
    has_data: Array | None = None
    is_complete: bool = False

    @property
    def pixel_count(self) -> int:
        """The number of pixels that have data; 0 if the run is traced."""
        return 0 if self.has_data is None else int(np.count_nonzero(self.has_data))

    def create_unit_weights(self, like: Array) -> Array:
        """Return a buffer of the shape of `like`, with 1 at the pixels that have data."""
        if self.has_data is None:
            return cast(Array, self.pixel_mask + 0 * cast(Any, like).new_ones(1, like.shape[1], 1))
        weight = allocate_array(like)
        weight[...] = 1
        return self.clear_empty_pixels(weight)

    def clear_empty_pixels(self, buffer: Array) -> Array:
        """Return `buffer` with zeros at the pixels without data. It may be changed in place."""
        if self.has_data is None:
            return cast(Array, cast(Any, buffer).where(self.pixel_mask > 0, 0))
        rows, columns = np.nonzero(~self.has_data)
        if len(rows):
            buffer[rows, :, columns] = 0
        return buffer


@dataclass(frozen=True)
class RepairedRows:
    """The active bands in the normalized unit, with outliers and missing samples predicted.

    Attributes:
        filled: 0 at pixels without data.
        weight: the probability that each sample is a measurement.
        is_repaired: the map of the pixels that have any weight below 1.
        residual_weight: a map of each pixel's mean weight.
        weight_sum: for each band, on the host; 0 if the run is traced.
    """

    filled: Array
    weight: Array
    is_repaired: Array
    residual_weight: Array
    weight_sum: Array


@dataclass(frozen=True)
class EncodedRows:
    """Rows that are ready for the network.

    Attributes:
        repaired: destriped and decorrelated.
        cell_sums: (cell rows, cell columns, bands), of those.
        encoded: (rows, columns, channels): the components in sigmas of their noise, any zeros that
            pad them, a constant 1, the energy outside the components, and its expectation.
    """

    source: InputRows
    repaired: RepairedRows
    cell_sums: Array
    encoded: Array


def select_bands(engine: GraphEngine, buffer: Array, bands: Array, axis: int = 1) -> Array:
    """Return these `bands` of a buffer, without a copy if they are all of them in order."""
    is_identity = np.array_equal(bands, np.arange(buffer.shape[axis]))
    return buffer if is_identity else engine.take(buffer, bands, axis)


def merge_bands(engine: GraphEngine, buffer: Array, other: Array, is_other: Array) -> Array:
    """Return `buffer` with the bands of `other` where `is_other`. It may be changed in place."""
    if engine.is_traced:
        mask = engine.to_device(is_other[:, None], "bool")
        return cast(Array, engine.array_module.where(mask, other, buffer))
    bands = np.flatnonzero(is_other)
    buffer[:, bands] = other[:, bands]
    return buffer
