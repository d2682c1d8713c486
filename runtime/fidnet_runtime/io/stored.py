"""The arrays of an HDF5 file or a Zarr store, seen as one cube with three axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fidnet_runtime.core.arrays import Array


@dataclass(frozen=True)
class Arrangement:
    """How a cube lies in a container.

    Attributes:
        names: its arrays. Several are joined along the bands, as a sensor's spectrometers are.
        axes: the three axes of each that count. Any others have a length of 1.
        layout: their order.
        is_descending: each array lists its bands from the longest wavelength down.
    """

    names: Sequence[str]
    axes: Sequence[int]
    layout: str
    is_descending: bool = False


class StoredCube:
    """Reads and writes boxes. Integers may be stored with a sign that `dtype` does not have."""

    def __init__(self, group: Any, arrangement: Arrangement, dtype: np.dtype[Any]) -> None:
        self._arrays = arrays = [group[name] for name in arrangement.names]
        self._axes, self._band_axis = list(arrangement.axes), arrangement.layout.index("b")
        self._order = slice(None, None, -1 if arrangement.is_descending else 1)
        self._counts = [array.shape[self._axes[self._band_axis]] for array in arrays]
        shape = [arrays[0].shape[axis] for axis in self._axes]
        shape[self._band_axis] = sum(self._counts)
        self.shape, self.dtype = tuple(shape), dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        chunks = getattr(arrays[0], "shards", None) or arrays[0].chunks
        self.chunks = [chunks[axis] for axis in self._axes] if chunks else None
        if len(arrays) > 1 or arrangement.is_descending:  # each box must then hold all the bands
            self.chunks = self.chunks or [1, 1, shape[2]]
            self.chunks[self._band_axis] = shape[self._band_axis]

    def _create_index(self, array: Any, box: tuple[slice, ...]) -> tuple[slice | int, ...]:
        parts = dict(zip(self._axes, box, strict=True))
        return tuple(parts.get(axis, 0) for axis in range(array.ndim))

    def __getitem__(self, box: tuple[slice, ...]) -> Array:
        order = (*[slice(None)] * self._band_axis, self._order)
        parts = [array[self._create_index(array, box)][order] for array in self._arrays]
        values: Array = parts[0] if len(parts) == 1 else np.concatenate(parts, self._band_axis)
        return values.astype(self.dtype, copy=False)

    def __setitem__(self, box: tuple[slice, ...], values: Array) -> None:
        order = (*[slice(None)] * self._band_axis, self._order)
        parts = np.split(values, np.cumsum(self._counts[:-1], dtype=int), self._band_axis)
        for array, part in zip(self._arrays, parts, strict=True):
            array[self._create_index(array, box)] = part[order].astype(array.dtype, copy=False)
