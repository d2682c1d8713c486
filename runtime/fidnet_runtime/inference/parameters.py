"""The immutable parameters that the graphs take.

Most fields are graph inputs of the same name. Unless stated otherwise, a vector has a value for
each active band, in the normalized unit `(value - center) / scale`.
"""

from dataclasses import dataclass, replace

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.thresholds import MIN_WHITE_FRACTION


@dataclass(frozen=True)
class NormalizationParameters:
    """The unit and the range of every band of the cube, active or not, in the cube's unit.

    Attributes:
        active: the indices of the bands that are denoised.
        dependent: the indices of the bands that are linear combinations of those. All others pass
            through.
        dependent_weights: (dependent, active), those combinations in the normalized unit.
        minimum: 0 for a band without negative values, else -inf.
        ceiling: the saturation level, or inf.
    """

    center: Array
    scale: Array
    active: Array
    dependent: Array
    dependent_weights: Array
    minimum: Array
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
        minimum, ceiling = (
            (limit - self.center) / self.scale for limit in (self.minimum, self.ceiling)
        )
        ones = np.ones_like(self.scale)
        return replace(self, center=0 * ones, scale=ones, minimum=minimum, ceiling=ceiling)


@dataclass(frozen=True)
class LineDefects:
    """The defects of the columns or of the rows, as (lines, bands).

    Attributes:
        offset: subtracted before outliers are weighed.
        is_dead: the line is predicted from the other bands.
        is_partial: that is for an error along part of its length. Otherwise it measures nothing.
        is_striped: its error is significant, and is reported.
        gain, bias: applied after outliers are repaired, as `gain * sample + bias`.
    """

    offset: Array
    is_dead: Array
    is_partial: Array
    is_striped: Array
    gain: Array
    bias: Array

    @classmethod
    def create_empty(cls, line_count: int, band_count: int) -> "LineDefects":
        zeros = np.zeros((line_count, band_count), np.float32)
        return cls(zeros, zeros > 0, zeros > 0, zeros > 0, zeros + 1, zeros)

    @property
    def has_affine_correction(self) -> bool:
        return bool(self.bias.any() or (self.gain != 1).any())

    @property
    def has_correction(self) -> bool:
        return bool(self.has_affine_correction or self.offset.any() or self.is_dead.any())


@dataclass(frozen=True)
class StripePattern:
    """Oblique or periodic stripes: (rows, columns, patterns) `images` times (patterns, bands)."""

    images: Array
    spectra: Array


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
    """The mixture model of `fidnet.pipeline.repair`.

    Attributes:
        analysis, synthesis, bias: a spectrum's fit is `synthesis @ analysis @ spectrum + bias`.
        inflation: turns a band's misfit into its leave-one-out residual: 1 / (1 - leverage).
        residual_scale: 1 / the sigma of that residual, for inliers.
        threshold: the squared residual at which a sample is as likely an outlier as an inlier.
        studentized_threshold: how much the energy of a pixel's other bands multiplies that.
        support: the weight of a residual that adjacent columns or bands share.
        skewness: the increase of the variance with a positive residual.
        inlier_fraction: the expected mean weight.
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
    """

    sigma: Array
    signal_correction: Array
    is_measurable: Array
    correlation_length: tuple[int, int]
    whitening: Array | None = None
    coloring: Array | None = None

    @property
    def is_undecidable(self) -> Array:
        """The bands that come back as they are, although they may be nothing but noise."""
        return ~self.is_measurable & find_measurable_bands(self.signal_correction)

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
    """

    mean: Array
    basis: Array
    variances: Array
    sigma: Array
    tails: Array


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


@dataclass(frozen=True)
class PipelineParameters:
    """All that applies to further rows of the same columns. Defects of rows do not.

    `is_rejected` marks those of all the bands that failed the last check, and pass through.
    """

    normalization: NormalizationParameters
    columns: LineDefects
    stuck: StuckValues
    outliers: OutlierParameters
    noise: NoiseParameters
    subspace: SubspaceParameters
    decoder: DecoderParameters
    is_rejected: Array
