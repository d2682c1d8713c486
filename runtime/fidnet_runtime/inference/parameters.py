"""The immutable parameters that the graphs take.

Most fields are graph inputs of the same name. Unless stated otherwise, a vector has a value for
each active band, in the normalized unit `(value - center) / scale`.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.statistics import compute_median
from fidnet_runtime.core.thresholds import (
    MIN_WHITE_FRACTION,
    SAMPLE_THRESHOLD_SIGMA,
    WINDOW_THRESHOLD_SIGMA,
)
from fidnet_runtime.model.graphs import CELL_SIDE

# Of one line, and of a band's median line. The second is a tenth of the noise's energy.
MAX_UNFLAGGED_CORRECTION_SIGMA, MAX_UNFLAGGED_TYPICAL_SIGMA = 1.0, 0.2


@dataclass(frozen=True)
class NormalizationParameters:
    """The unit and the range of every band of the cube, active or not, in the cube's unit.

    Attributes:
        active: the indices of the bands that are denoised.
        dependent: the indices of the bands that are linear combinations of those. All others pass
            through.
        dependent_weights: (dependent, active), those combinations in the normalized unit.
        step: the quantization step, or 0 if it is unknown.
        ceiling: the saturation level, or inf.
    """

    center: Array
    scale: Array
    active: Array
    dependent: Array
    dependent_weights: Array
    step: Array
    ceiling: Array

    @property
    def zero_level(self) -> Array:
        """What a normalized active band must be increased by to be proportional to the light."""
        return np.asarray((self.center / self.scale)[self.active])

    @property
    def relative_scale(self) -> Array:
        """Each active band's scale over the largest."""
        return np.asarray(self.scale[self.active] / self.scale[self.active].max())

    def build_expansion(self) -> Array:
        """Return the (active, all bands) matrix that rebuilds the dependent bands."""
        expansion = np.zeros((len(self.active), len(self.center)))
        expansion[np.arange(len(self.active)), self.active] = 1
        expansion[:, self.dependent] = self.dependent_weights.T
        return expansion

    def find_main_sources(self) -> Array:
        """Return, for every band, the position among the active bands of its largest source."""
        return np.asarray(abs(self.build_expansion()).argmax(axis=0))

    def to_normalized_unit(self) -> "NormalizationParameters":
        """Return the parameters for values that have been normalized already."""
        ones, ceiling = np.ones_like(self.scale), (self.ceiling - self.center) / self.scale
        return replace(self, center=0 * ones, scale=ones, ceiling=ceiling)


@dataclass(frozen=True)
class LineDefects:
    """The defects of the columns or of the rows, as (lines, bands).

    Attributes:
        offset: subtracted before outliers are weighed.
        is_dead: the line is predicted from the other bands.
        is_partial: that is for an error along part of its length. Otherwise it measures nothing.
        is_striped: its error is significant, and is reported.
        gain, bias: applied after outliers are repaired, as `gain * sample + bias`.
        variance: that of the error which the correction leaves.
    """

    offset: Array
    is_dead: Array
    is_partial: Array
    is_striped: Array
    gain: Array
    bias: Array
    variance: Array

    @classmethod
    def create_empty(cls, line_count: int, band_count: int) -> "LineDefects":
        zeros = np.zeros((line_count, band_count), np.float32)
        return cls(zeros, zeros > 0, zeros > 0, zeros > 0, zeros + 1, zeros, zeros)

    def drop_affine_correction(self) -> "LineDefects":
        return replace(self, gain=np.ones_like(self.gain), bias=np.zeros_like(self.bias))

    def drop_bands(self, is_dropped: Array) -> "LineDefects":
        """Return the defects without any offset or gain in these bands."""
        offset, bias, gain = (
            array * ~is_dropped for array in (self.offset, self.bias, self.gain - 1)
        )
        is_striped = self.is_striped & ~is_dropped
        return replace(self, offset=offset, bias=bias, gain=gain + 1, is_striped=is_striped)

    def find_corrected_lines(self, sigma: Array) -> Array:
        """Return where a correction is significant, or large beside the noise's `sigma`."""
        # Nearly all normalized samples have a magnitude below 1.
        sizes = (abs(self.bias - self.offset) + abs(self.gain - 1)) / sigma
        if not sizes.any():
            return self.is_striped.copy()
        is_dense = compute_median(sizes, 0) > MAX_UNFLAGGED_TYPICAL_SIGMA
        return np.asarray(self.is_striped | is_dense | (sizes > MAX_UNFLAGGED_CORRECTION_SIGMA))

    @property
    def has_affine_correction(self) -> bool:
        return bool(self.bias.any() or (self.gain != 1).any())

    @property
    def has_correction(self) -> bool:
        return bool(self.has_affine_correction or self.offset.any() or self.is_dead.any())


Lines = tuple[LineDefects, LineDefects]  # the columns, and the rows


@dataclass(frozen=True)
class StripePattern:
    """Oblique or periodic stripes: (rows, columns, patterns) `images` times (patterns, bands).

    `angles` are in degrees, for each active band that shows the stripes.
    """

    images: Array
    spectra: Array
    angles: dict[int, float]

    @property
    def variance(self) -> Array:
        """Each band's mean square."""
        pixels = self.images.reshape(-1, len(self.spectra))
        return np.asarray(
            ((pixels.T @ pixels / len(pixels)) @ self.spectra * self.spectra).sum(axis=0)
        )


@dataclass(frozen=True)
class StuckValues:
    """(2, bands) intervals whose samples are treated as nodata. An absent one has a radius of 0."""

    center: Array
    radius: Array

    def find_members(self, spectra: Array) -> Array:
        """Return the mask of the (bands, pixels) samples in these intervals."""
        return np.asarray(
            (abs(spectra - self.center[..., None]) < self.radius[..., None]).any(axis=0)
        )


@dataclass(frozen=True)
class OutlierParameters:
    """The mixture model of `outlier_weights`.

    Attributes:
        analysis, synthesis, bias: a spectrum's fit is `synthesis @ analysis @ spectrum + bias`.
        inflation: turns a band's misfit into its leave-one-out residual: 1 / (1 - leverage).
        residual_scale: 1 / the sigma of that residual, for inliers.
        threshold: the squared residual at which a sample is as likely an outlier as an inlier.
        studentized_threshold: how much the energy of a pixel's other bands multiplies that.
        support: the weight of a residual that adjacent pixels or bands share.
        variance_slope, variance_intercept: that residual's variance is at least this linear
            function of the prediction, as for photon noise.
        skewness: the increase of the variance with a positive residual.
        inlier_fraction: the expected mean weight.
        row_support: 1 if adjacent rows count among those pixels, and else 0.
        partner_index, partner_minimum: a sample above this minimum is scene if the partner band
            deviates in the same pixel.
        max_run_count: (1,); a pixel with more separate runs of outliers is scene.
        iteration_count: the E-steps that rows need under these parameters.
    """

    analysis: Array
    synthesis: Array
    bias: Array
    inflation: Array
    residual_scale: Array
    threshold: Array
    studentized_threshold: Array
    support: Array
    skewness: Array
    inlier_fraction: Array
    row_support: Array
    partner_index: Array
    partner_minimum: Array
    max_run_count: Array
    variance_slope: Array
    variance_intercept: Array
    iteration_count: int = 1


def find_measurable_bands(signal_correction: Array) -> Array:
    return np.asarray(signal_correction**2 > 1.01 * MIN_WHITE_FRACTION)


@dataclass(frozen=True)
class NoiseParameters:
    """The noise of the repaired samples.

    Attributes:
        sigma: each band's standard deviation.
        signal_correction: `sigma` over the factor model's estimate, which may include scene.
        is_measurable: False for the bands that show no noise. They come back as they are.
        correlation_length: how many rows and columns apart the noise is independent.
        whitening: (bands, bands); the matrix that a spectrum is multiplied by to leave independent
            unit noise. None if the bands' noises are independent.
        coloring: its inverse.
        max_level: the most by which the local noise may exceed `sigma`.
    """

    sigma: Array
    signal_correction: Array
    is_measurable: Array
    correlation_length: tuple[int, int]
    whitening: Array | None = None
    coloring: Array | None = None
    max_level: float = 10.0

    @property
    def correlation_area(self) -> int:
        """The number of pixels that share one independent sample of the noise."""
        return self.correlation_length[0] * self.correlation_length[1]

    @property
    def mixed_sigma(self) -> Array:
        """The sigma in the unit that `mix_spectra` returns."""
        return self.sigma if self.whitening is None else np.ones_like(self.sigma)

    def mix_spectra(self, spectra: Array) -> Array:
        """Decorrelate the noise of (..., bands) `spectra`, as the pipeline does to its rows."""
        return spectra if self.whitening is None else spectra @ self.whitening

    def whiten_spectra(self, spectra: Array) -> Array:
        return np.asarray(self.mix_spectra(spectra) / self.mixed_sigma)

    def color_spectra(self, whitened: Array) -> Array:
        return np.asarray(
            whitened * self.sigma if self.coloring is None else whitened @ self.coloring
        )


@dataclass(frozen=True)
class SubspaceParameters:
    """The components of the whitened spectra.

    Attributes:
        mean: the mean spectrum.
        basis: (bands, components), orthonormal. The components with most spatial structure are
            first.
        variances: of each component, noise included.
        sigma: of its noise. That is above 1 if the component was selected for its noise.
        tails: how many times further than a Gaussian its noise reaches.
        has_signal: False for the bands that hold nothing but noise.
        contrast: each band's standard deviation.
    """

    mean: Array
    basis: Array
    variances: Array
    sigma: Array
    tails: Array
    has_signal: Array
    contrast: Array


@dataclass(frozen=True)
class DecoderParameters:
    """The inputs of `fidnet.pipeline.subspace`, in the unit of `NoiseParameters.mix_spectra`.

    Attributes:
        loadings, intercept: (components, bands), the spectrum of each denoised component in sigmas
            of its noise; and the spectrum where they are all 0.
        sample_scale, window_scale, cell_scale: scale the residual of a sample, of three bands and
            of a cell, so that the thresholds for unit Gaussian noise apply.
        energy_weight, energy_threshold: a pixel's weighted squared residual, and its limit.
        floor, cell_floor: the fractions of each sample's and each cell's residual that are kept.
        error_fraction: an estimate of the fraction of the noise's variance that remains.
        cell_energy: the mean square residual of the fitted rows' cells, over that of white noise.
    """

    loadings: Array
    intercept: Array
    sample_scale: Array
    window_scale: Array
    cell_scale: Array
    energy_weight: Array
    energy_threshold: Array
    floor: Array
    cell_floor: Array
    error_fraction: Array
    cell_energy: float

    def stack_loadings(self, channel_count: int) -> Array:
        """Return the loadings of the graphs' components, which are padded and end with a 1."""
        padding = np.zeros((channel_count - 1 - len(self.loadings), len(self.intercept)))
        return np.vstack([self.loadings, padding, self.intercept])

    @property
    def sliding_scale(self) -> Array:
        """Scales a residual so that its sums over small windows have at most a Gaussian's tails."""
        window_scale = self.window_scale * WINDOW_THRESHOLD_SIGMA / SAMPLE_THRESHOLD_SIGMA
        return np.asarray(
            np.minimum(self.cell_scale / CELL_SIDE, self.sample_scale * window_scale * math.sqrt(3))
        )


@dataclass(frozen=True)
class EncoderParameters:
    """All that precedes the network.

    `rows` and `pattern` are defects of the fitted rows themselves. For further rows they are None.
    """

    normalization: NormalizationParameters
    columns: LineDefects
    stuck: StuckValues
    outliers: OutlierParameters
    noise: NoiseParameters
    subspace: SubspaceParameters
    rows: LineDefects | None = None
    pattern: StripePattern | None = None

    def get_lines(self, row_count: int) -> Lines:
        return self.columns, self.rows or LineDefects.create_empty(row_count, len(self.noise.sigma))

    def find_noisy_bands(self) -> Array:
        """Return the mask of those among all the bands that have measurable noise."""
        expansion = self.normalization.build_expansion()
        return np.asarray(expansion[self.noise.is_measurable].any(axis=0))


@dataclass(frozen=True, kw_only=True)
class PipelineParameters(EncoderParameters):
    """All that a fit produces. `is_rejected` marks those of all the bands that failed a check."""

    decoder: DecoderParameters
    is_rejected: Array
