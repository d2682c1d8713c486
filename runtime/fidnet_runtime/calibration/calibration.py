"""Turns a camera's raw counts into reflectance, or into counts above the dark level."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array, choose_float_dtype
from fidnet_runtime.core.buffers import allocate_array
from fidnet_runtime.core.devices import is_on_gpu, to_device, to_host
from fidnet_runtime.core.nodata import copy_with_nan, reduce_extreme
from fidnet_runtime.findings import Findings

CALIBRATION_GRAPH_NAMES = ("calibrate",)
_MAX_COLUMN_DISTANCE = 2  # a wider gap would be filled with a guess
_MIN_PEAK_COUNT = 8  # noise ties this many samples at a row's highest value once in 10^8 rows
# Of converters with 8 to 16 bits, and of those whose counts are shifted to fill 16 bits.
FULL_SCALE_COUNTS = (255, 1023, 4095, 16383, 65472, 65520, 65532, 65535)


@dataclass(frozen=True)
class Calibration:
    """What the references say of each detector pixel, as (bands, columns).

    Attributes:
        dark: the counts without light.
        gain: the result for each count above that. It is NaN where no light arrives.
        bad: True at the dead and hot pixels.
        read_variance, shot_variance: each band's noise in the dark, and what a result of 1 adds to
            it. They are 0 if the references have too few rows to tell.
        brightest: the references' highest count. The detector cannot saturate below it.
        saturation: the count at which it is known to saturate.
        exposure: the integration time that `gain` is for, or NaN.
        exposure_ratio: that of the white reference over it.
        is_clipped: True where the white reference was saturated, so that `gain` is NaN.
    """

    dark: Array
    gain: Array
    bad: Array
    read_variance: Array
    shot_variance: Array
    brightest: float
    saturation: float
    exposure: float = math.nan
    exposure_ratio: float = 1.0
    is_clipped: Array | None = None

    def scale_to_exposure(self, exposure: float) -> "Calibration":
        """Return the calibration of rows with this integration time, if both times are known."""
        if math.isnan(ratio := self.exposure / exposure):
            return self
        gain = (self.gain * ratio).astype("f4")
        return replace(
            self, gain=gain, exposure=exposure, exposure_ratio=self.exposure_ratio * ratio
        )

    @property
    def full_scale_counts(self) -> list[int]:
        """The counts at which a converter that could have given the references saturates."""
        return [count for count in FULL_SCALE_COUNTS if count >= self.brightest]

    def mark_findings(self, findings: Findings, columns: slice = slice(None)) -> None:
        """Add what the references showed to the findings of a section with these columns."""
        findings.dead |= self.bad[:, columns]
        findings.exposure_ratio = self.exposure_ratio
        if self.is_clipped is not None:
            findings.uncalibrated |= self.is_clipped.any(axis=1)

    def apply(self, engine: GraphEngine, counts: Array, ceilings: Array) -> Array:
        """Calibrate (rows, bands, columns) counts. Those that reach their row's ceiling become inf.

        Bad pixels get a first estimate from their neighbours, which the denoising then refines.
        """
        ceiling = np.nextafter(ceilings.astype(np.float32), np.float32(-np.inf))[:, None, None]
        outputs = engine.run("calibrate", counts=counts, ceiling=ceiling, **self._graph_inputs)
        return outputs["values"]

    @cached_property
    def _graph_inputs(self) -> dict[str, Array]:
        targets, before, after, fractions = self._repairs
        index = np.arange(self.dark.size, dtype=np.int32).reshape(self.dark.shape)
        neighbors, weight = np.stack([index, index]), np.full(index.shape, 0.5, np.float32)
        for side, (band, column) in enumerate((before, after)):
            neighbors[side, targets[0], targets[1]] = index[band, column]
        weight[targets[0], targets[1]] = fractions
        return {
            "dark": self.dark,
            "gain": self.gain,
            "interpolation_weight": weight,
            "neighbor_index": neighbors.reshape(2, -1),
        }

    @cached_property
    def _repairs(self) -> tuple[Array, Array, Array, Array]:
        """The pixels to fill, the two that each is interpolated from, and the second one's weight.

        They are the nearest good bands or, where a whole column is bad, the columns beside it.
        """
        is_good = ~self.bad & np.isfinite(self.gain)
        band, column = np.nonzero(self.bad | ~is_good.any(axis=0))
        along_bands = [indices[band, column] for indices in _find_nearest_valid(is_good)]
        along_columns = [indices[column, band] for indices in _find_nearest_valid(is_good.T)]
        in_column = is_good.any(axis=0)[column]
        first, second = np.where(in_column, along_bands, along_columns)
        index = np.where(in_column, band, column)
        is_near = np.maximum(abs(first - index), abs(second - index)) <= _MAX_COLUMN_DISTANCE
        is_repairable = in_column | (is_near & (first >= 0))
        fractions = np.where(second > first, (index - first) / np.maximum(second - first, 1), 0.5)
        before, after = (
            np.where(in_column, [side, column], [band, side])[:, is_repairable]
            for side in (first, second)
        )
        return np.array([band, column])[:, is_repairable], before, after, fractions[is_repairable]


def _find_nearest_valid(is_good: Array) -> tuple[Array, Array]:
    """Return the nearest valid indices before and after each one, along the first axis.

    At an end both are on one side, and without any valid index both are -1.
    """
    index, count = np.arange(len(is_good))[:, None], len(is_good)
    before = np.maximum.accumulate(np.where(is_good, index, -1))
    after = np.minimum.accumulate(np.where(is_good, index, count)[::-1])[::-1]
    after = np.where(after < count, after, before)
    return np.where(before >= 0, before, after), after


class Calibrator:
    """Calibrates one run of rows, and detects the saturation level from them."""

    def __init__(self, calibration: Calibration, engine: GraphEngine) -> None:
        self.calibration, self._engine = calibration, engine
        self.ceiling = math.inf  # the last saturation level that was detected
        self._bad_pixel_offset = engine.to_device(np.where(calibration.bad, np.nan, 0))

    def __call__(self, rows: Array) -> Array:
        """Calibrate (bands, rows, columns) counts. Masked and nodata samples become NaN."""
        counts = allocate_array(rows, rows.swapaxes(0, 1).shape, choose_float_dtype(rows.dtype))
        copy_with_nan(rows, counts.swapaxes(0, 1))
        highest = self.calibration.saturation
        if rows.dtype.kind in "iu":
            highest = min(highest, np.iinfo(rows.dtype).max)
        ceilings = np.minimum(self._detect_saturation_levels(counts), highest)
        values = self.calibration.apply(self._engine, counts, ceilings)
        if is_on_gpu(rows) and not self._engine.on_gpu:
            values = to_device(values, like=rows)
        return values.swapaxes(0, 1)

    def _detect_saturation_levels(self, counts: Array) -> Array:
        """Return each row's highest count if samples are clipped there, and otherwise infinity."""
        samples = self._engine.to_device(counts) + self._bad_pixel_offset
        maxima = to_host(reduce_extreme(samples.reshape(len(counts), -1), 1, is_maximum=True))
        levels = np.full(len(maxima), math.inf)
        for row in np.flatnonzero(maxima >= self.calibration.brightest).tolist():
            top = float(maxima[row])
            top_count, near_count = (
                int((samples[row] >= limit).sum()) for limit in (top, 0.995 * top - 1)
            )
            is_peak = top_count >= _MIN_PEAK_COUNT + 2 * (near_count - top_count)
            if (
                is_peak and top > self.calibration.brightest
            ) or top in self.calibration.full_scale_counts:
                self.ceiling = top
            if top == self.ceiling:  # clipping gives one and the same count
                levels[row] = self.ceiling
        return levels
