"""Fits a section's outlier model and line offsets by expectation-maximization.

The E-step is the repair graph, and the M-step runs on the section's sample.
"""

from dataclasses import dataclass, replace

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.core.statistics import compute_robust_sigma
from fidnet_runtime.core.thresholds import MAX_NORMALIZED_MAGNITUDE
from fidnet_runtime.estimation.band_stripes import (
    BandStripes,
    build_segment_pooling,
    estimate_band_stripes,
)
from fidnet_runtime.estimation.images import sample_evenly
from fidnet_runtime.estimation.outliers import (
    MIN_INLIER_FRACTION,
    OutlierSample,
    compute_misfit,
    create_marginal_model,
    find_contaminated_bands,
    find_dead_lines,
    fit_contaminated_bands,
    fit_outlier_model,
    measure_noise_ratio,
)
from fidnet_runtime.estimation.stuck_values import (
    MIN_LINE_LENGTH,
    find_flat_lines,
    find_noisy_lines,
    find_stuck_values,
)
from fidnet_runtime.estimation.texture import MAX_INDEPENDENT_CORRELATION
from fidnet_runtime.inference.parameters import (
    NormalizationParameters,
    OutlierParameters,
    StuckValues,
)
from fidnet_runtime.inference.stages import (
    Lines,
    RepairedRows,
    create_empty_lines,
    destripe_rows,
    mask_stuck_values,
    repair_rows,
    sum_lines,
)
from fidnet_runtime.pipeline.section import Section, gather_images, gather_pixels

MAX_ROUND_COUNT = 4
# The mean square change of a round, and the most that one outlier adds to it, in noise variances.
MAX_CONVERGED_CHANGE, MAX_COUNTED_CHANGE = 0.02, 4.0
MANY_OUTLIERS_FRACTION = 0.04  # with more, the M-step is repeated on the sample
MAX_NOISE_CHANGE = 1.5  # the factor by which a model's sigmas may be off before it is fitted anew
MAX_EXCESS_OUTLIER_FRACTION = 0.005  # beyond it, a model is fitted anew
MAX_SINGLE_STEP_LEVERAGE = 0.5  # that of a pixel's missing bands together
MAX_SHIFT_SIGMA = 2.0  # a line that is off by less gives few false outliers
MAX_CLIPPED_FRACTION = 0.25  # with more, the sums of short segments are far from Gaussian
LINE_SAMPLE_COUNT = 16


@dataclass(frozen=True)
class RepairFit:
    """A section after its last E-step.

    Attributes:
        valid_pixel_mask: on the host, without the padding.
        stripes: the estimates behind the offsets of `lines`.
    """

    repaired: RepairedRows
    valid_pixel_mask: Array
    lines: Lines
    stripes: tuple[BandStripes, ...]
    outliers: OutlierParameters
    stuck: StuckValues
    stuck_count: Array


def compute_inlier_fraction(repaired: RepairedRows, pixel_count: int) -> Array:
    return np.asarray((repaired.weight_sum / max(1, pixel_count)).clip(MIN_INLIER_FRACTION, 1))


def compute_excess_outliers(outliers: OutlierParameters, repaired: RepairedRows) -> float:
    """Return the most by which a band's outliers exceed twice the expected ones, as a fraction."""
    fraction = 1 - (repaired.weight_sum + 1) / (repaired.valid_count + 1)
    return float((fraction - 2 * (1 - outliers.inlier_fraction)).max())


def has_expected_noise(outliers: OutlierParameters, spectra: Array) -> bool:
    """Return whether normalized (bands, pixels) `spectra` have about the model's residuals."""
    ratios = measure_noise_ratio(outliers, spectra)
    typical = float(np.median(ratios))
    is_typical = 1 / MAX_NOISE_CHANGE < typical < MAX_NOISE_CHANGE
    return is_typical and bool(np.quantile(ratios, 0.9) < MAX_NOISE_CHANGE * max(1, typical))


class RepairFitter:
    """The buffers and samples of one section's fit."""

    def __init__(
        self,
        engine: GraphEngine,
        section: Section,
        normalization: NormalizationParameters,
        graph_values: Array,
        graph_normalization: NormalizationParameters,
    ) -> None:
        self._engine, self._section, self._normalization = engine, section, normalization
        self._graph_normalization = graph_normalization
        index, active = section.sample_index, normalization.active
        spectra = self._normalize_samples(gather_pixels(graph_values, index)[active])
        step = graph_values.shape[2] if section.shape[0] > 1 else 1
        above = self._normalize_samples(gather_pixels(graph_values, abs(index[::4] - step))[active])
        differences = np.nan_to_num(spectra[:, ::4] - above)
        sigma = compute_robust_sigma(differences)[:, 0] / np.sqrt(2)
        self._pixel_noise_sigma = np.where(sigma > 0, sigma, abs(differences).mean(axis=1))
        self._stuck = find_stuck_values(spectra, self._pixel_noise_sigma)
        self._values, self._stuck_count = mask_stuck_values(
            engine, graph_values, graph_normalization, self._stuck
        )
        self._unmasked_values = graph_values
        self._spectra = (
            np.where(self._stuck.find_members(spectra), np.nan, spectra)
            if self._stuck_count.any()
            else spectra
        )
        bounds = (ufunc.reduce(self._spectra, 1, keepdims=True) for ufunc in (np.fmin, np.fmax))
        clipped_fraction = sum((self._spectra == bound).mean(axis=1) for bound in bounds)
        self._is_unclipped = clipped_fraction < MAX_CLIPPED_FRACTION

    def fit(self) -> RepairFit:
        """Fit the section without an initial model."""
        return self._iterate_until_converged(
            self._run_first_step(create_marginal_model(self._spectra)), has_model=False
        )

    def refit(self, outliers: OutlierParameters) -> RepairFit | None:
        """Apply the model of a section with few defects. Return None if this one has many."""
        fit = self._run_first_step(outliers)
        if compute_excess_outliers(outliers, fit.repaired) > MAX_EXCESS_OUTLIER_FRACTION:
            return None
        return self._iterate_until_converged(fit, has_model=True)

    def matches_noise(self, outliers: OutlierParameters) -> bool:
        return has_expected_noise(outliers, np.nan_to_num(self._spectra[:, ::4]))

    def _run_first_step(self, outliers: OutlierParameters) -> RepairFit:
        """Find the flat and flickering lines, and run the first E-step."""
        section, values, all_defects = self._section, self._values, []
        for axis, defects in enumerate(create_empty_lines(section.shape, values.shape[1])):
            positions = sample_evenly(section.shape[axis], LINE_SAMPLE_COUNT)
            samples = to_host(
                self._unmasked_values.swapaxes(0, 2 * axis)[positions, :, : len(defects.offset)]
            )
            samples = self._normalize_samples(samples[:, self._normalization.active]).swapaxes(1, 2)
            is_dead = find_flat_lines(samples, self._pixel_noise_sigma)
            is_dead |= find_noisy_lines(samples, self._pixel_noise_sigma)
            all_defects.append(replace(defects, is_dead=is_dead))
        lines = all_defects[0], all_defects[1]
        repaired = repair_rows(self._engine, values, self._graph_normalization, lines, outliers)
        mask = gather_images(repaired.pixel_mask, section.shape, np.s_[:])[0] > 0
        return RepairFit(repaired, mask, lines, (), outliers, self._stuck, self._stuck_count)

    def _normalize_samples(self, samples: Array) -> Array:
        """Return (..., bands, n) `samples` as the graph normalizes them."""
        active = self._normalization.active[:, None]
        center = self._graph_normalization.center[active]
        scale = self._graph_normalization.scale[active]
        with np.errstate(over="ignore"):
            normalized = (samples - center.astype("f4")) * (1 / scale).astype("f4")
        return np.asarray(normalized.clip(-MAX_NORMALIZED_MAGNITUDE, MAX_NORMALIZED_MAGNITUDE))

    def _iterate_until_converged(self, fit: RepairFit, has_model: bool) -> RepairFit:
        """Alternate line offsets, M-steps and E-steps until the repaired samples stop changing."""
        total_count = 0
        for round_number in range(1, MAX_ROUND_COUNT + 1):
            previous_lines, fit = fit.lines, self._estimate_lines(fit)
            if has_model and (shifted := self._subtract_small_offsets(fit, previous_lines)):
                return shifted
            sample = self._gather_sample(fit, previous_lines)
            outliers = fit.outliers if has_model else self._run_m_step(fit, sample)
            # Missing bands that the others depend on need several E-steps to be predicted.
            leverages = (1 - 1 / outliers.inflation).astype("f4") @ ~sample.prior
            is_coupled = ~sample.prior & (leverages > MAX_SINGLE_STEP_LEVERAGE)
            count = 1 + bool(is_coupled.any(axis=0).mean() > 0.05)
            stepped = replace(outliers, iteration_count=count)
            repaired = repair_rows(
                self._engine,
                self._values,
                self._graph_normalization,
                fit.lines,
                stepped,
                fit.repaired,
            )
            change = gather_pixels(repaired.filled, self._section.sample_index) - sample.filled
            squares = np.square(change * outliers.residual_scale[:, None].astype("f4"))
            fit = replace(fit, repaired=repaired, outliers=outliers)
            total_count = total_count + count
            squares = np.where(is_coupled, squares, squares.clip(0, MAX_COUNTED_CHANGE))
            if squares.mean() < MAX_CONVERGED_CHANGE * round_number:  # later rounds gain less
                break
            has_model = False
        inlier_fraction = compute_inlier_fraction(fit.repaired, int(fit.valid_pixel_mask.sum()))
        count = fit.outliers.iteration_count if has_model else total_count
        return replace(
            fit,
            outliers=replace(fit.outliers, inlier_fraction=inlier_fraction, iteration_count=count),
        )

    def _subtract_small_offsets(self, fit: RepairFit, previous_lines: Lines) -> RepairFit | None:
        """Apply new line offsets without an E-step. Return None if they would change weights."""
        shifts = list(create_empty_lines(self._section.shape, self._values.shape[1]))
        for axis, (defects, previous) in enumerate(zip(fit.lines, previous_lines, strict=True)):
            shift = previous.offset - defects.offset
            is_large = abs(shift * fit.outliers.residual_scale) > MAX_SHIFT_SIGMA
            if (is_large | (defects.is_dead != previous.is_dead)).any():
                return None
            shifts[axis] = replace(shifts[axis], bias=shift)
        repaired = destripe_rows(self._engine, fit.repaired, (shifts[0], shifts[1]))
        return replace(fit, repaired=repaired)

    def _estimate_lines(self, fit: RepairFit) -> RepairFit:
        """Estimate the offsets of both axes anew, and add the lines that are mostly outliers."""
        mask = fit.valid_pixel_mask.astype("f4")
        repaired = fit.repaired
        band_count = self._values.shape[1]
        poolings = [
            build_segment_pooling(mask.shape[axis], mask.shape[1 - axis], band_count)
            for axis in (0, 1)
        ]
        all_sums = sum_lines(self._engine, repaired.filled, mask.shape, poolings)
        lines = []
        all_stripes = []
        has_outliers = (repaired.valid_count - repaired.weight_sum).max() > MIN_LINE_LENGTH
        weight_sums = sum_lines(self._engine, repaired.weight, mask.shape) if has_outliers else None
        for axis, (defects, sums) in enumerate(zip(fit.lines, all_sums, strict=True)):
            sizes = poolings[axis] @ mask.swapaxes(0, axis)
            removed = defects.offset
            is_dead = defects.is_dead
            if weight_sums:
                weights, counts = weight_sums[axis][:, 0].T, sizes.sum(axis=0)
                is_dead = is_dead | (
                    find_dead_lines(weights, counts) & (repaired.valid_count >= counts.sum())
                )
                removed = removed * weights / counts[:, None].clip(1)  # predictions have no offset
            stripes = estimate_band_stripes(sums, sizes, removed.T, self._normalization)
            gain = 1 - stripes.gains.T
            is_partial = (stripes.is_partial.T & self._is_unclipped & ~is_dead) | defects.is_partial
            lines.append(
                replace(
                    defects,
                    offset=stripes.offsets.T.astype("f4"),
                    is_dead=is_dead | is_partial,
                    is_partial=is_partial,
                    is_striped=stripes.is_striped.T,
                    gain=gain,
                    bias=(1 - gain) * stripes.means.T,
                )
            )
            all_stripes.append(stripes)
        return replace(fit, lines=(lines[0], lines[1]), stripes=tuple(all_stripes))

    def _gather_sample(self, fit: RepairFit, previous_lines: Lines) -> OutlierSample:
        """Return the sample as if the last E-step had used the offsets of `fit`."""
        index, spectra = self._section.sample_index, self._spectra
        rows, columns = np.divmod(index, self._values.shape[2])
        prior, observed = np.isfinite(spectra), spectra
        filled, weight = (
            gather_pixels(buffer, index) for buffer in (fit.repaired.filled, fit.repaired.weight)
        )
        for defects, previous, positions in zip(
            fit.lines, previous_lines, (columns, rows), strict=True
        ):
            if defects.has_correction or previous.has_correction:
                prior &= ~defects.is_dead.T[:, positions]
                observed = observed - defects.offset.T[:, positions]
                filled += weight * (previous.offset - defects.offset).T[:, positions]
        return OutlierSample(np.where(prior, observed, 0), prior, filled, weight * prior)

    def _run_m_step(self, fit: RepairFit, sample: OutlierSample) -> OutlierParameters:
        inlier_fraction = compute_inlier_fraction(fit.repaired, int(fit.valid_pixel_mask.sum()))
        outliers, predicted = fit_outlier_model(sample, inlier_fraction)
        bands = find_contaminated_bands(sample, predicted, outliers.skewness)
        if len(bands := self._drop_textured_bands(bands, fit, outliers)):
            weight = sample.weight.copy()
            weight[bands], predicted[bands] = fit_contaminated_bands(
                sample.observed[bands], predicted[bands], sample.prior[bands]
            )
            inlier_fraction[bands] = weight[bands].mean(axis=1).clip(MIN_INLIER_FRACTION)
            sample = replace(sample, weight=weight)
        for _ in range(
            2 if len(bands) or inlier_fraction.mean() < 1 - MANY_OUTLIERS_FRACTION else 0
        ):
            sample = replace(
                sample, filled=predicted + sample.weight * (sample.observed - predicted)
            )
            outliers, predicted = fit_outlier_model(sample, inlier_fraction)
        return outliers

    def _drop_textured_bands(
        self, bands: Array, fit: RepairFit, outliers: OutlierParameters
    ) -> Array:
        """Return those `bands` whose residuals do not correlate with the diagonal neighbour's."""
        if not len(bands):
            return bands
        index, buffer = self._section.sample_index, fit.repaired.filled
        first, second = (
            compute_misfit(outliers, gather_pixels(buffer, pixels))[bands]
            for pixels in (index, (index - buffer.shape[2] - 1).clip(0))
        )
        return np.asarray(
            bands[
                (first * second).sum(axis=1)
                < MAX_INDEPENDENT_CORRELATION * (first * first).sum(axis=1)
            ]
        )
