"""Fits a section's outlier model and line offsets by expectation-maximization.

The E-step is the repair stage, and the M-step runs on the section's sample.
"""

from dataclasses import dataclass, replace

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.core.thresholds import (
    CONFIRMED_THRESHOLD_SIGMA,
    MAX_NORMALIZED_MAGNITUDE,
    SAMPLE_THRESHOLD_SIGMA,
)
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
    MIN_PEAK_FRACTION,
    find_flat_lines,
    find_noisy_lines,
    find_stuck_values,
)
from fidnet_runtime.estimation.texture import MAX_INDEPENDENT_CORRELATION
from fidnet_runtime.inference.observation import mask_stuck_values
from fidnet_runtime.inference.parameters import (
    LineDefects,
    Lines,
    NormalizationParameters,
    OutlierParameters,
    StuckValues,
)
from fidnet_runtime.inference.repair import Repair
from fidnet_runtime.inference.rows import RepairedRows, select_bands
from fidnet_runtime.inference.stages import SampleSums, destripe_rows, sum_samples
from fidnet_runtime.pipeline.scene_outliers import fit_scene_outliers
from fidnet_runtime.pipeline.section import Section, gather_pixels

MIN_REUSED_INLIER_FRACTION = 0.8  # a band with more outliers needs as many E-steps as a new fit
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
        stripes: the estimates behind the offsets of `lines`.
        sums: those of `repaired`, if they are known.
    """

    repaired: RepairedRows
    lines: Lines
    outliers: OutlierParameters
    stripes: tuple[BandStripes, ...] = ()
    sums: SampleSums | None = None


def compute_inlier_fraction(repaired: RepairedRows, pixel_count: int) -> Array:
    return np.asarray((repaired.weight_sum / max(1, pixel_count)).clip(MIN_INLIER_FRACTION, 1))


def compute_excess_outliers(
    outliers: OutlierParameters, repaired: RepairedRows, valid_count: Array
) -> Array:
    """Return the fraction by which each band's outliers exceed twice the expected ones."""
    fraction = 1 - (repaired.weight_sum + 1) / (valid_count + 1)
    return np.asarray(fraction - 2 * (1 - outliers.inlier_fraction))


def has_expected_noise(ratios: Array) -> bool:
    """Return whether the bands' residual sigmas, over a model's, are near 1."""
    typical = float(np.median(ratios))
    is_typical = 1 / MAX_NOISE_CHANGE < typical < MAX_NOISE_CHANGE
    return is_typical and bool(np.quantile(ratios, 0.9) < MAX_NOISE_CHANGE * max(1, typical))


class RepairFitter:
    """The buffers and samples of one section's fit.

    Attributes:
        values: the active bands of `rows`, with NaN in place of the `stuck` values.
    """

    def __init__(
        self,
        engine: GraphEngine,
        section: Section,
        normalization: NormalizationParameters,
        start: tuple[OutlierParameters, StuckValues] | None = None,
    ) -> None:
        self._engine, self._section, self.normalization = engine, section, normalization
        self.rows, active = section.to_input_rows(engine, normalization), normalization.active
        samples = (
            section.spectra
            if self.rows.values is section.values
            else gather_pixels(self.rows.values, section.sample_index)
        )
        self._spectra = self._normalize_samples(samples[active])
        self._pixel_noise_sigma = section.measure_step_sigma(active) / normalization.scale[active]
        self.stuck = find_stuck_values(
            self._spectra,
            self._pixel_noise_sigma,
            self._find_suspect_bands(*start) if start else True,
        )
        self.values = mask_stuck_values(engine, self.rows, self.stuck)
        if self.stuck.radius.any():
            self._spectra = np.where(self.stuck.find_members(self._spectra), np.nan, self._spectra)
        bounds = (ufunc.reduce(self._spectra, 1, keepdims=True) for ufunc in (np.fmin, np.fmax))
        clipped_fraction = sum((self._spectra == bound).mean(axis=1) for bound in bounds)
        self._is_unclipped = clipped_fraction < MAX_CLIPPED_FRACTION
        self._valid_count = section.valid_count[active]
        self._last_repair: Repair | None = None

    def fit(self, initial: OutlierParameters | None) -> RepairFit:
        """Fit the section, from the `initial` model of another one if both have few defects."""
        fit, has_model = None, False
        if initial and initial.inlier_fraction.min() > MIN_REUSED_INLIER_FRACTION:
            fit = self._run_first_step(initial)
            excess = compute_excess_outliers(initial, fit.repaired, self._valid_count)
            has_model = excess.max() <= MAX_EXCESS_OUTLIER_FRACTION
        if not (fit and has_model):
            fit = self._run_first_step(create_marginal_model(self._spectra))
        fit = self._iterate_until_converged(fit, has_model)
        outliers, has_changed = fit_scene_outliers(
            self._section, self.rows, fit.repaired, fit.lines, self.stuck, fit.outliers
        )
        last_repair, self._last_repair = self._last_repair, None
        if not has_changed:
            return replace(fit, outliers=outliers)
        assert last_repair
        repaired = last_repair.release_outliers(outliers)
        return replace(fit, repaired=repaired, outliers=outliers, sums=None)

    def matches_noise(self, outliers: OutlierParameters) -> bool:
        spectra = self._spectra[:, ::4]
        ratios = measure_noise_ratio(outliers, np.nan_to_num(spectra), np.isfinite(spectra))
        return has_expected_noise(ratios)

    def _find_suspect_bands(self, outliers: OutlierParameters, stuck: StuckValues) -> Array:
        """Return the bands that may have stuck values, given the fit of another section.

        New ones are outliers, or they add to the band's residual energy.
        """
        spectra = np.nan_to_num(self._spectra)
        scale = (outliers.inflation * outliers.residual_scale).astype("f4")[:, None]
        squares = np.square(compute_misfit(outliers, spectra) * scale)
        rates = (squares > SAMPLE_THRESHOLD_SIGMA**2).mean(axis=1)
        energy = squares.clip(0, SAMPLE_THRESHOLD_SIGMA**2).mean(axis=1)
        limit = np.median(energy) * (1 + CONFIRMED_THRESHOLD_SIGMA * np.sqrt(2 / spectra.shape[1]))
        return np.asarray(
            (rates > MIN_PEAK_FRACTION / 3) | (energy > limit) | stuck.radius.any(axis=0)
        )

    def _repair(
        self, lines: Lines, outliers: OutlierParameters, is_first: bool = False
    ) -> RepairedRows:
        """Run the E-steps, from the last ones' result unless `is_first`."""
        self._last_repair = None if is_first else self._last_repair
        self._last_repair = Repair(
            self._engine, self.rows, self.values, lines, outliers, self._last_repair
        )
        return self._last_repair.run()

    def _run_first_step(self, outliers: OutlierParameters) -> RepairFit:
        """Find the flat and flickering lines, and run the first E-step."""
        shape, all_defects, active = self._section.shape, [], self.normalization.active
        sigma = (self._pixel_noise_sigma * self.rows.normalization.scale[active]).astype("f4")
        for axis in (0, 1):
            positions = sample_evenly(shape[axis], LINE_SAMPLE_COUNT)
            samples = self.rows.values.swapaxes(0, 2 * axis)[positions, :, : shape[1 - axis]]
            samples = to_host(select_bands(self._engine, samples, active)).swapaxes(1, 2)
            with np.errstate(over="ignore", invalid="ignore"):
                is_dead = find_flat_lines(samples, sigma) | find_noisy_lines(samples, sigma)
            all_defects.append(replace(LineDefects.create_empty(*is_dead.shape), is_dead=is_dead))
        lines = all_defects[0], all_defects[1]
        return RepairFit(self._repair(lines, outliers, is_first=True), lines, outliers)

    def _normalize_samples(self, samples: Array) -> Array:
        """Return (..., bands, n) `samples` as the graph normalizes them."""
        active = self.normalization.active[:, None]
        center = self.rows.normalization.center[active]
        scale = self.rows.normalization.scale[active]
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
            repaired = self._repair(fit.lines, stepped)
            change = gather_pixels(repaired.filled, self._section.sample_index) - sample.filled
            squares = np.square(change * outliers.residual_scale[:, None].astype("f4"))
            fit = replace(fit, repaired=repaired, outliers=outliers, sums=None)
            total_count = total_count + count
            squares = np.where(is_coupled, squares, squares.clip(0, MAX_COUNTED_CHANGE))
            if squares.mean() < MAX_CONVERGED_CHANGE * round_number:  # later rounds gain less
                break
            has_model = False
        inlier_fraction = compute_inlier_fraction(fit.repaired, self._section.pixel_count)
        count = fit.outliers.iteration_count if has_model else total_count
        return replace(
            fit,
            outliers=replace(fit.outliers, inlier_fraction=inlier_fraction, iteration_count=count),
        )

    def _subtract_small_offsets(self, fit: RepairFit, previous_lines: Lines) -> RepairFit | None:
        """Apply new line offsets without an E-step. Return None if they would change weights."""
        shifts = []
        for defects, previous in zip(fit.lines, previous_lines, strict=True):
            shift = previous.offset - defects.offset
            is_large = abs(shift * fit.outliers.residual_scale) > MAX_SHIFT_SIGMA
            if (is_large | (defects.is_dead != previous.is_dead)).any():
                return None
            shifts.append(replace(defects.drop_affine_correction(), bias=shift))
        lines = shifts[0], shifts[1]
        repaired = destripe_rows(self._engine, self.rows, fit.repaired, lines, is_in_place=True)
        if repaired is fit.repaired:
            return fit
        assert self._last_repair
        self._last_repair.set_lines(fit.lines)
        return replace(fit, repaired=repaired, sums=None)

    def _estimate_lines(self, fit: RepairFit) -> RepairFit:
        """Estimate the offsets of both axes anew, and add the lines that are mostly outliers."""
        mask = self._section.valid_pixel_mask.astype("f4")
        repaired = fit.repaired
        band_count = self.values.shape[1]
        poolings = [
            build_segment_pooling(mask.shape[axis], mask.shape[1 - axis], band_count)
            for axis in (0, 1)
        ]
        all_sums = sum_samples(self._engine, repaired.filled, self._section.shape, poolings)
        lines = []
        all_stripes = []
        weight_sums = None
        if (self._valid_count - repaired.weight_sum).max() > MIN_LINE_LENGTH:
            weight_sums = sum_samples(
                self._engine, repaired.weight, self._section.shape
            ).get_lines()
        is_complete = (self._valid_count >= mask.sum()) & ~self.stuck.radius.any(axis=0)
        for axis, (defects, sums) in enumerate(zip(fit.lines, all_sums.get_lines(), strict=True)):
            sizes = poolings[axis] @ mask.swapaxes(0, axis)
            removed = defects.offset
            is_dead = defects.is_dead
            if weight_sums:
                weights, counts = weight_sums[axis][:, 0].T, sizes.sum(axis=0)
                is_dead = is_dead | (find_dead_lines(weights, counts) & is_complete)
                removed = removed * weights / counts[:, None].clip(1)  # predictions have no offset
            stripes = estimate_band_stripes(sums, sizes, removed.T, self.normalization)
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
                    variance=stripes.variance.T,
                )
            )
            all_stripes.append(stripes)
        return replace(fit, lines=(lines[0], lines[1]), stripes=tuple(all_stripes), sums=all_sums)

    def _gather_sample(self, fit: RepairFit, previous_lines: Lines) -> OutlierSample:
        """Return the sample as if the last E-step had used the offsets of `fit`."""
        index, spectra = self._section.sample_index, self._spectra
        rows, columns = np.divmod(index, self.values.shape[2])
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
        inlier_fraction = compute_inlier_fraction(fit.repaired, self._section.pixel_count)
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
