"""Detects that samples were lost from, or inserted into, a stream of bare rows.

All later rows are then rotated against the detector. A scene can move sideways too, but it cannot
rotate its mean spectrum, nor take the detector's fixed pattern along.
"""

from abc import ABC, abstractmethod
from collections import deque

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.thresholds import SAMPLE_THRESHOLD_SIGMA

CONFIRMING_ROW_COUNT = 8  # consecutive rows must show the same shift
REFERENCE_ROW_COUNT = 16  # the time constant of the reference
MIN_BAND_COUNT = 8  # fewer can match a rotation of themselves by chance
MIN_MISMATCH_RATIO = 8.0  # of the unshifted mean spectrum, over the rotated one
# A rotated spectrum matches nearly as well as the rows before it did, plus a scene's drift.
MAX_DRIFT_RATIO, MAX_DRIFT = 3.0, 0.01
MIN_PATTERN_RATIO = 3.0  # of a fixed pattern's match when shifted, over the unshifted one
PATTERN_SAMPLE_COUNT = 16_384


class ShiftDetector(ABC):
    """Correlates a signature of each row with that of the earlier rows, at every circular lag."""

    def __init__(self) -> None:
        self._reference: Array | float = 0.0
        self._recent_matches = deque([0.0], maxlen=3)  # the row with the loss is partly shifted
        self._row_count = self._lag = self._lag_count = 0

    @abstractmethod
    def _compute_signature(self, row: Array) -> Array:
        """Return a vector, from a row of (columns, bands) that is a view of its stored order."""

    @abstractmethod
    def _is_shifted(self, unshifted: float, shifted: float, size: int) -> bool:
        """Return whether these correlations of a signature of `size` values show a shift."""

    def detect_shift(self, row: Array) -> bool:
        signature = self._compute_signature(row)
        signature = signature - signature.mean()
        signature /= np.linalg.norm(signature) + 1e-30
        reference = self._reference / (np.linalg.norm(self._reference) + 1e-30)
        unshifted, lag = float(np.sum(signature * reference)), 0
        # A loss is abrupt, so the rows before it matched as well as the shifted ones do.
        is_suspect = self._is_shifted(unshifted, max(self._recent_matches), len(signature))
        if is_suspect and self._row_count >= CONFIRMING_ROW_COUNT:
            spectrum = np.fft.rfft(signature).conj() * np.fft.rfft(reference)
            matches = np.fft.irfft(spectrum, len(signature))
            lag = int(matches.argmax()) * self._is_shifted(unshifted, matches.max(), len(signature))
        self._lag, self._lag_count = lag, self._lag_count * (lag == self._lag) + 1
        if not lag:
            self._recent_matches.append(unshifted)
            self._row_count = min(self._row_count + 1, REFERENCE_ROW_COUNT)
            self._reference += (signature - self._reference) / self._row_count
        return bool(lag) and self._lag_count >= CONFIRMING_ROW_COUNT


class SpectrumShiftDetector(ShiftDetector):
    """The steps of the mean spectrum include the one from its last band to its first.

    A loss moves that step with all the others. Without it, a rotation may be another material.
    """

    def _compute_signature(self, row: Array) -> Array:
        spectrum = np.nan_to_num(row.mean(axis=0, dtype=float), posinf=0, neginf=0)
        return np.asarray(spectrum - np.roll(spectrum, 1))

    def _is_shifted(self, unshifted: float, shifted: float, size: int) -> bool:
        squares = np.square(np.atleast_1d(self._reference))
        return bool(
            size >= MIN_BAND_COUNT
            and squares[0] > squares.mean()
            and 1 - shifted < MAX_DRIFT_RATIO * (1 - max(self._recent_matches)) + MAX_DRIFT
            and 1 - unshifted > MIN_MISMATCH_RATIO * (1 - shifted) + 1e-6
        )


class PatternShiftDetector(ShiftDetector):
    """For raw counts. Differences along both axes hold their fixed pattern, and little scene."""

    def _compute_signature(self, row: Array) -> Array:
        column_step, band_step = (stride // row.itemsize for stride in row.strides)
        values = row.ravel("K")[: PATTERN_SAMPLE_COUNT + 2 * band_step + column_step].astype("f4")
        with np.errstate(invalid="ignore"):
            for step in (band_step, band_step, column_step):
                values = np.roll(values, -step) - values
        return np.asarray((values[:PATTERN_SAMPLE_COUNT] > 0).astype("f4"))

    def _is_shifted(self, unshifted: float, shifted: float, size: int) -> bool:
        # The differences correlate, which doubles the spread of a match by chance.
        return shifted > max(MIN_PATTERN_RATIO * unshifted, 2 * SAMPLE_THRESHOLD_SIGMA / size**0.5)
