"""The probability that a deviant sample is a measurement.

The model is a mixture. An inlier is its leave-one-out prediction under a factor model, plus
Gaussian noise. An outlier is uniform. Residuals are in sigmas of an inlier's.
"""

import math
from typing import NamedTuple, cast

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.thresholds import OUTLIER_RAMP_WIDTH, SAMPLE_THRESHOLD_SIGMA
from fidnet_runtime.inference.parameters import NormalizationParameters, OutlierParameters
from fidnet_runtime.inference.samples import BAND_AXIS, COLUMN_AXIS, ROW_AXIS, SampleSet

MISSING_MARGIN, MISSING_SIGMA = 0.05, 100.0  # a fraction of the bands; sigmas if all are missing
SPATIAL_SUPPORT = 2.5  # a spike is isolated: a third of it in the adjacent pixels makes it scene
ADJACENT_NOISE_SIGMA = 2.0  # so much of those pixels' residual is no evidence
SIGMA_PER_MEAN_MAGNITUDE = math.sqrt(math.pi / 2)


class PixelSums(NamedTuple):
    """(rows, 1, columns) sums over the bands, under the previous weights.

    Attributes:
        energy: of the squared residuals, each over its inflation.
        magnitude: of the residuals' magnitudes.
        weight, missing_count: of the weights, and of the samples without a value.
    """

    energy: Array
    magnitude: Array
    weight: Array
    missing_count: Array


class Candidates(NamedTuple):
    """`samples` whose residuals are large enough for outliers, and their values."""

    samples: SampleSet
    observed: Array
    estimate: Array
    residual: Array
    weight: Array


class BandInterpolation(NamedTuple):
    """Gives each band as `offset` plus the (2, bands) `weight` times the (2, bands) `bands`."""

    bands: Array
    weight: Array
    offset: Array

    @classmethod
    def create(cls, normalization: NormalizationParameters) -> "BandInterpolation":
        """The line through the two nearest bands is straight in the cube's unit."""
        center = normalization.center[normalization.active]
        scale, bands = normalization.scale[normalization.active], np.arange(len(center))
        index, weight = np.stack([bands - 1, bands + 1]), np.full((2, len(bands)), 0.5)
        index[:, 0], index[:, -1] = (1, 2), (len(bands) - 2, len(bands) - 3)
        weight[:, [0, -1]] = [[2], [-1]]
        if len(bands) < 3:
            index, weight = np.stack([bands[::-1]] * 2), np.full_like(weight, 0.5)
        with np.errstate(over="ignore"):
            offset = ((weight * center[index]).sum(axis=0) - center) / scale
            weight = weight * scale[index] / scale
        return cls(index, weight.clip(-1e6, 1e6), offset.clip(-1e9, 1e9))


class OutlierWeigher:
    """Weighs candidates against the other bands of their pixel, and against adjacent pixels."""

    def __init__(
        self, engine: GraphEngine, model: OutlierParameters, normalization: NormalizationParameters
    ) -> None:
        self._engine, self._module, self._model = engine, engine.array_module, model
        self._interpolation = BandInterpolation.create(normalization)

    def weigh(
        self, candidates: Candidates, filled: Array, residuals: Array, sums: PixelSums
    ) -> Array:
        """Return the candidates' new weights, given the buffers `filled` and `residuals`."""
        model, module, samples = self._model, self._module, candidates.samples
        select, square = samples.select, candidates.residual * candidates.residual
        shared = module.maximum(
            square - self._measure_curvature(candidates, filled),
            self._measure_spatial_support(candidates, residuals),
        )
        unexplained = square - select(model.support) * shared.clip(0)
        threshold, variance = select(model.threshold), self._estimate_variance(candidates, sums)
        weight: Array = 0.5 + (threshold - unexplained / variance) * (1 / OUTLIER_RAMP_WIDTH)
        if (model.partner_minimum < np.inf).any():
            partner = samples.gather_displaced(residuals, BAND_AXIS, model.partner_index)
            is_scene = select(model.threshold[model.partner_index]) < partner * partner
            is_scene = is_scene & (select(model.partner_minimum) < candidates.observed)
            weight = module.maximum(weight, self._engine.to_device(is_scene))
        return weight.clip(0, 1)

    def count_runs(self, samples: SampleSet, weights: Array, residuals: Array) -> Array:
        """Return each pixel's number of separate runs of outliers. A missing sample is none."""
        weight, residual = (
            samples.gather_displaced(buffer, BAND_AXIS, self._interpolation.bands[0])
            for buffer in (weights, residuals)
        )
        is_start = (samples.gather(weights) < 0.5) & ~((weight < 0.5) & (abs(residual) > 0))
        return samples.sum_by_pixel(self._engine.to_device(is_start))

    def _estimate_variance(self, candidates: Candidates, sums: PixelSums) -> Array:
        """Return the variance of inlier residuals. Every band of an unknown material deviates.

        The pixel's mean magnitude is robust to many outliers. The energy of its other bands, as in
        a studentized residual, is exact for a single one.
        """
        model, module, samples = self._model, self._module, candidates.samples
        select, weighted = samples.select, candidates.residual * candidates.weight
        energy, magnitude, weight, missing_count = map(samples.gather, sums)
        sigma = SIGMA_PER_MEAN_MAGNITUDE * magnitude / (weight + 1e-3)
        studentized = (energy - weighted * weighted) * select(model.studentized_threshold)
        variance: Array = module.maximum(
            module.minimum(sigma * sigma, studentized).clip(1),
            candidates.estimate * select(model.variance_slope) + select(model.variance_intercept),
        )
        # The predictions of a pixel with unusually many missing bands are not to be relied on.
        expected_fraction = 1 - float(model.inlier_fraction.mean()) + MISSING_MARGIN
        excess = (missing_count * (1 / len(model.bias)) - expected_fraction).clip(0) * MISSING_SIGMA
        tail: Array = select(model.skewness) * candidates.residual.clip(0)
        return cast(Array, variance + excess * excess + tail)

    def _measure_curvature(self, candidates: Candidates, filled: Array) -> Array:
        """Return the residual times the sample's distance from the line through adjacent bands.

        If the spectrum runs smoothly through a sample, in the cube's unit or in the normalized one,
        it is the prediction that has failed.
        """
        samples, (index, weight, offset) = candidates.samples, self._interpolation
        below, above = (samples.gather_displaced(filled, BAND_AXIS, side) for side in index)
        line = below * samples.select(weight[0]) + above * samples.select(weight[1])
        # That line is no evidence in a band where even the typical spectrum is far from it.
        is_smooth = abs(offset) * self._model.residual_scale < SAMPLE_THRESHOLD_SIGMA
        is_smooth[[0, -1]] = True  # there it is an extrapolation, which any curvature moves
        first = candidates.observed - line - samples.select(np.where(is_smooth, offset, 1e9))
        second = candidates.observed - (below + above) * 0.5
        distance: Array = self._module.where(abs(first) < abs(second), first, second)
        return cast(
            Array, distance * candidates.residual * samples.select(self._model.residual_scale)
        )

    def _measure_spatial_support(self, candidates: Candidates, residuals: Array) -> Array:
        """Return the part of the squared residual that adjacent pixels share."""
        samples, residual, module = candidates.samples, candidates.residual, self._module

        def gather_neighbor(axis: int, distance: int) -> Array:
            """Beyond the image, an adjacent pixel is absent, and a further one is the edge's."""
            positions = np.arange(residuals.shape[axis]) + distance
            clipped = positions.clip(0, len(positions) - 1)
            values = samples.gather_displaced(residuals, axis, clipped)
            return values * samples.select(clipped == positions, axis) if distance % 2 else values

        # A deviation that goes on for two rows in both directions is a column's defect.
        far = module.minimum(*(gather_neighbor(ROW_AXIS, side) * residual for side in (-2, 2)))
        row_weight = self._engine.to_device(far < residual * residual / 3)
        down, across = (
            gather_neighbor(axis, -1) + gather_neighbor(axis, 1) for axis in (ROW_AXIS, COLUMN_AXIS)
        )
        products = (
            (adjacent - adjacent.clip(-ADJACENT_NOISE_SIGMA, ADJACENT_NOISE_SIGMA)) * residual
            for adjacent in (down * row_weight * samples.select(self._model.row_support), across)
        )
        support: Array = module.maximum(*products) * SPATIAL_SUPPORT
        return support
