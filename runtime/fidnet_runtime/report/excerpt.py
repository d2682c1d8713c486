"""A part of a streamed cube that is small enough to keep for the report."""

import math

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.inference.annotation import Annotations

_MAX_SAMPLE_COUNT = 4_500_000
_MAX_SIDE = 512


class Excerpt:
    """The window with the most valid samples, and of those the one nearest the middle.

    Attributes:
        corner: its first row and column in the cube.
        before, after: (bands, rows, columns) in float64, with NaN for no-data samples.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        bands, self._rows, columns = shape
        side = min(_MAX_SIDE, math.isqrt(_MAX_SAMPLE_COUNT // bands))
        self._height, self._width = min(side, self._rows), min(side, columns)
        self._rank: tuple[int, float] = (-1, 0)
        self.corner = (0, 0)
        self.before = self.after = np.empty((bands, 0, 0))
        self.annotations: Annotations | None = None

    def add(
        self, top: int, original: Array, denoised: Array, annotations: tuple[Array, ...]
    ) -> None:
        rows, columns = denoised.shape[1:]
        height, surplus = min(rows, self._height), columns - self._width
        first = (rows - height) // 2
        valid = np.isfinite(denoised[:, first : first + height]).any(axis=0).sum(axis=0)
        for left in (surplus // 2, *range(0, surplus + 1, self._width)):
            rank = (
                int(valid[left : left + self._width].sum()),
                -abs(top + rows / 2 - self._rows / 2),
            )
            if rank > self._rank:
                window = np.s_[:, first : first + height, left : left + self._width]
                self._rank, self.corner = rank, (top + first, left)
                self.after = denoised[window].astype(np.float64)
                self.before = np.where(np.isnan(self.after), np.nan, original[window])
                if annotations:
                    self.annotations = Annotations(*(layer[window].copy() for layer in annotations))
