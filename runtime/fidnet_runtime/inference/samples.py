"""Sets of a buffer's samples, so that a computation on the few flagged ones is written once.

A run lists the samples. A traced run cannot, and computes on whole buffers under a mask.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import cast

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array, split_into_blocks

ROW_AXIS, BAND_AXIS, COLUMN_AXIS = range(3)


class SampleSet(ABC):
    """Some samples of (rows, bands, columns) buffers. Their values broadcast against each other."""

    @abstractmethod
    def gather(self, buffer: Array) -> Array:
        """Return each sample's value in a buffer, which may have axes of length 1."""

    @abstractmethod
    def gather_displaced(self, buffer: Array, axis: int, positions: Array) -> Array:
        """Return the values at other `positions`, which the host lists for each one of `axis`."""

    @abstractmethod
    def select(self, vector: Array, axis: int = BAND_AXIS) -> Array:
        """Return each sample's element of the host's `vector` along `axis`."""

    @abstractmethod
    def scatter(self, buffer: Array, values: Array | float) -> Array:
        """Return `buffer` with `values` at the samples. It may be changed in place."""

    @abstractmethod
    def sum_by_pixel(self, values: Array) -> Array:
        """Return the (rows, 1, columns) sums of `values`."""

    @abstractmethod
    def keep(self, mask: Array) -> "SampleSet":
        """Return those samples whose value in `mask` is True."""

    def join(self, others: Sequence["SampleSet"]) -> "SampleSet":
        """Return the union with disjoint `others`. Only a list is ever split into parts."""
        assert not others
        return self


class SampleList(SampleSet):
    """The samples at the flat `index` of buffers of `shape`."""

    def __init__(self, engine: GraphEngine, index: Array, shape: Sequence[int]) -> None:
        self._engine, self.index, self._shape = engine, index, tuple(shape)

    @cached_property
    def coordinates(self) -> tuple[Array, Array, Array]:
        _, band_count, column_count = self._shape
        lines = self.index // column_count
        rows = lines // band_count
        return rows, lines - rows * band_count, self.index - lines * column_count

    @cached_property
    def _pixel_index(self) -> Array:
        rows, _, columns = self.coordinates
        return cast(Array, rows * self._shape[2] + columns)

    def gather(self, buffer: Array) -> Array:
        if buffer.shape == self._shape:
            return buffer.take(self.index)
        if buffer.shape == (self._shape[0], 1, self._shape[2]):
            return buffer.take(self._pixel_index)
        values: Array = np.broadcast_to(buffer, self._shape)[self.coordinates]
        return values

    def gather_displaced(self, buffer: Array, axis: int, positions: Array) -> Array:
        steps = (positions - np.arange(len(positions))) * int(np.prod(self._shape[axis + 1 :]))
        offsets = self._engine.to_device(steps, "int64").take(self.coordinates[axis])
        return buffer.take(self.index + offsets)

    def select(self, vector: Array, axis: int = BAND_AXIS) -> Array:
        return self._engine.to_device(vector).take(self.coordinates[axis])

    def scatter(self, buffer: Array, values: Array | float) -> Array:
        buffer.reshape(-1)[self.index] = values
        return buffer

    def sum_by_pixel(self, values: Array) -> Array:
        row_count, _, column_count = self._shape
        sums = self._sum_groups(values, self._pixel_index, row_count * column_count)
        return sums.reshape(row_count, 1, column_count)

    def sum_by_band(self, values: Array) -> Array:
        return self._sum_groups(values.astype(float), self.coordinates[BAND_AXIS], self._shape[1])

    def _sum_groups(self, values: Array, groups: Array, group_count: int) -> Array:
        sums: Array = np.zeros(group_count, values.dtype, like=values)
        np.add.at(sums, groups, values)
        return sums

    def keep(self, mask: Array) -> "SampleList":
        return SampleList(self._engine, self.index[mask], self._shape)

    def join(self, others: Sequence[SampleSet]) -> "SampleList":
        parts = [other.index for other in others if isinstance(other, SampleList)]
        return SampleList(self._engine, np.concatenate([self.index, *parts]), self._shape)


class SampleMask(SampleSet):
    """The samples at which the buffer `mask` is True."""

    def __init__(self, engine: GraphEngine, mask: Array) -> None:
        self._engine, self.mask = engine, mask

    def gather(self, buffer: Array) -> Array:
        return buffer

    def gather_displaced(self, buffer: Array, axis: int, positions: Array) -> Array:
        return self._engine.take(buffer, positions, axis)

    def select(self, vector: Array, axis: int = BAND_AXIS) -> Array:
        return self._engine.to_device(vector.reshape(-1, *[1] * (COLUMN_AXIS - axis)))

    def scatter(self, buffer: Array, values: Array | float) -> Array:
        merged: Array = self._engine.array_module.where(self.mask, values, buffer)
        return merged

    def sum_by_pixel(self, values: Array) -> Array:
        sums: Array = self._engine.array_module.where(self.mask, values, 0).sum(1)[:, None]
        return sums

    def keep(self, mask: Array) -> "SampleMask":
        return SampleMask(self._engine, self.mask & mask)


def find_samples(
    engine: GraphEngine,
    buffer: Array,
    limit: Array | float,
    pixels: tuple[Array, Array] | None = None,
) -> SampleSet:
    """Return the samples whose magnitude is not below their band's `limit`, which includes NaN.

    Args:
        pixels: the rows and columns to search, on the host. The default is all.
    """
    _, band_count, column_count = buffer.shape
    limits = np.broadcast_to(limit, band_count)[:, None]
    if engine.is_traced:
        return SampleMask(engine, ~(abs(buffer) < engine.to_device(limits)))
    if pixels:
        rows, columns = (engine.to_device(positions, "int64") for positions in pixels)
        slots, bands = np.nonzero(~(abs(buffer[rows, :, columns]) < engine.to_device(limits.T)))
        index = (rows[slots] * band_count + bands) * column_count + columns[slots]
        return SampleList(engine, index, buffer.shape)
    limits = engine.to_device(limits.repeat(column_count, 1))
    parts = engine.map_blocks(
        lambda rows: np.flatnonzero(~(abs(buffer[rows]) < limits)) + rows.start * limits.size,
        split_into_blocks(buffer),
    )
    return SampleList(engine, np.concatenate(parts), buffer.shape)
