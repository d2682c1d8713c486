"""The noise of each band, and its correlation between bands and pixels, from the cube alone."""

from dataclasses import dataclass, replace

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.statistics import compute_covariance, decompose_symmetric
from fidnet_runtime.estimation import texture
from fidnet_runtime.estimation.factors import MIN_VARIANCE, FactorModel, fit_factors
from fidnet_runtime.estimation.images import apply_spectral_matrix
from fidnet_runtime.estimation.texture import ADJACENT, Lags, QuietBlocks, compute_fine_detail
from fidnet_runtime.inference.parameters import NoiseParameters, find_measurable_bands

MAX_EFFECTIVE_PIXEL_COUNT = 32_768  # more do not make the model any truer
MIN_FINE_FRACTION = 0.75  # of a component's variance in the finest detail, if it is white in space
# Smoothing over up to ten bands leaves a tenth as many noise directions as there are bands.
MAX_SMOOTHING_BAND_COUNT = 10
DETAIL_CORRELATION_AREA = 3.8  # pixels of second differences for each independent sample
MAX_DETAIL_SKEWNESS = 0.3  # noise is nearly symmetric; narrow lines in scattered pixels reach 0.5
MAX_DISTANT_CORRELATION = 0.15  # smoothing does not tie any band to distant ones more than this


@dataclass(frozen=True)
class SpectralMoments:
    """The mean and covariance of `pixel_count` repaired spectra, and the inlier fractions."""

    mean: Array
    covariance: Array
    pixel_count: int
    inlier_fraction: Array

    def fit_factors(self, pixel_count: float) -> FactorModel:
        return fit_factors(
            self.covariance, min(pixel_count, MAX_EFFECTIVE_PIXEL_COUNT), self.inlier_fraction
        )


@dataclass(frozen=True)
class NoiseEstimate:
    """`independent_fraction` of the pixels count as independent samples of equal noise."""

    parameters: NoiseParameters
    independent_fraction: float

    @property
    def is_white(self) -> bool:
        """Whether the noise is independent between bands and between pixels."""
        return self.parameters.whitening is None and self.parameters.correlation_area == 1


def update_noise(previous: NoiseEstimate, model: FactorModel) -> NoiseEstimate:
    """Return white noise with the sigmas of `model`, and the spatial findings of `previous`."""
    correction = previous.parameters.signal_correction
    sigma = (model.sigma * correction).clip(MIN_VARIANCE**0.5)
    parameters = replace(
        previous.parameters, sigma=sigma, is_measurable=find_measurable_bands(correction)
    )
    return replace(previous, parameters=parameters)


def inherit_measurability(noise: NoiseEstimate, previous: NoiseEstimate) -> NoiseEstimate:
    """Return `noise` with the sigmas of `previous` in the bands on whose noise the two disagree.

    The sensor is the same, so a band should not be denoised in one section and not in the next.
    """
    current, earlier = noise.parameters, previous.parameters
    if not (noise.is_white and previous.is_white):
        return noise
    differs = current.is_measurable != earlier.is_measurable
    sigma = np.where(differs, earlier.sigma, current.sigma)
    correction = current.signal_correction * sigma / current.sigma
    parameters = replace(
        current, sigma=sigma, signal_correction=correction, is_measurable=earlier.is_measurable
    )
    return replace(noise, parameters=parameters)


def estimate_noise(
    moments: SpectralMoments, model: FactorModel, window: Array, mask: Array
) -> NoiseEstimate:
    """Estimate the noise: what the bands do not share, and what looks like noise in space too.

    Args:
        model: the factor model of `moments`.
        window: (bands, rows, columns), centered, and 0 outside the valid pixels of `mask`.
    """

    def create_independent(
        fraction: Array | float, lags: Lags, independent_fraction: float
    ) -> NoiseEstimate:
        sigma = np.sqrt((model.sigma**2 * fraction).clip(MIN_VARIANCE))
        correction = sigma / model.sigma
        parameters = NoiseParameters(sigma, correction, find_measurable_bands(correction), lags)
        return NoiseEstimate(parameters, independent_fraction)

    if not texture.find_valid_blocks(mask, ADJACENT).any():  # only redundant bands show noise
        return create_independent(max(0, 1 - 2 * len(model.variances) / len(window)), ADJACENT, 1)
    residual = model.compute_residual(window)
    even_fraction = 1 / _measure_unevenness(residual, mask)
    window_fraction = int(mask.sum()) / 4 / moments.pixel_count
    if (shared := _estimate_shared_covariance(window, mask, model, ADJACENT, 1.0)) is not None:
        return _create_correlated(shared, model, ADJACENT, min(even_fraction, window_fraction))
    lags = texture.estimate_correlation_length(window, residual, mask, model)
    if lags == ADJACENT:
        fraction = texture.estimate_white_fraction(window, residual, mask, model)
        return create_independent(fraction, lags, even_fraction)
    area = lags[0] * lags[1]
    even_fraction = min(even_fraction, 1 / area)
    model = moments.fit_factors(even_fraction * moments.pixel_count)
    if not texture.find_valid_blocks(mask, lags).any():  # too thin for further tests
        return create_independent(1.0, lags, even_fraction)
    detail_gain = _measure_detail_gain(texture.sample_bands(residual), mask, lags)
    if (shared := _estimate_shared_covariance(window, mask, model, lags, detail_gain)) is not None:
        return _create_correlated(shared, model, lags, min(even_fraction, window_fraction / area))
    fraction = texture.estimate_resampled_fraction(window, residual, mask, model, lags)
    return create_independent(fraction, lags, even_fraction)


def _measure_unevenness(residual: Array, mask: Array) -> float:
    """Return how many times fewer pixels count, if some are much noisier than others."""
    squares = residual[:: max(1, len(residual) // (2 * texture.SAMPLED_BAND_COUNT))] ** 2
    squares /= squares.mean(axis=(1, 2), keepdims=True) + 1e-30
    # Two halves of the bands have independent noise, so only its level ties them together.
    even, odd = (squares[first::2].sum(axis=0)[mask] for first in (0, 1))
    return max(1.0, float((even * odd).mean() / (even.mean() * odd.mean() + 1e-30)))


def _measure_detail_gain(residual: Array, mask: Array, lags: Lags) -> float:
    """Return the noise's fraction in the detail of pixels `lags` apart, which correlate weakly."""
    detail = compute_fine_detail(residual, lags, 2)
    detail_mask = texture.compute_detail_mask(mask, lags, 2)
    fine = texture.compute_mean_square(detail, detail_mask)
    return float(np.median(fine / texture.compute_mean_square(residual, mask)))


def _estimate_shared_covariance(
    window: Array, mask: Array, model: FactorModel, lags: Lags, detail_gain: float
) -> Array | None:
    """Return the noise's covariance in the model's sigmas, if adjacent bands share their noise.

    The factor model takes such noise for scene, but its components are white in space. They must
    be many, and hold about as much variance again as the bands' own noise.
    """
    band_count, (down, across) = len(window), (2 * lag for lag in lags)
    min_count = band_count / MAX_SMOOTHING_BAND_COUNT
    if len(model.variances) < min_count:
        return None
    scores = apply_spectral_matrix(model.analysis, window)
    measure = QuietBlocks.select(scores[:1], mask, lags).compute_mean_square
    levels = np.minimum(
        measure(compute_fine_detail(scores, lags, 2)) / detail_gain, model.variances
    )
    totals = measure(scores[:, down:, across:] - scores[:, :-down, :-across]) / 2
    levels = levels[levels > MIN_FINE_FRACTION * totals]
    if len(levels) < min_count or (levels - 1).clip(0).sum() < 0.9 * band_count:
        return None
    detail = compute_fine_detail(window, lags, 2)[:, texture.compute_detail_mask(mask, lags, 2)]
    covariance = compute_covariance(detail) / np.outer(model.sigma, model.sigma) / detail_gain
    values, vectors = decompose_symmetric(covariance)
    # Detail far beyond the strongest white component is scene.
    shared = vectors * values.clip(1e-10 * values[0], 1.5 * levels.max()) @ vectors.T
    whitening = vectors / np.sqrt(values.clip(1e-10 * values[0])) @ vectors.T / model.sigma
    whitened = apply_spectral_matrix(texture.sample_bands(whitening), detail)
    skewness = (whitened * whitened * whitened).mean(axis=1) / (whitened.std(axis=1) ** 3 + 1e-30)
    if np.median(abs(skewness)) > MAX_DETAIL_SKEWNESS:
        return None
    # A scene without spatial order is white too, but its spectra tie distant bands together.
    correlation = shared / np.sqrt(np.outer(shared.diagonal(), shared.diagonal()))
    distances = abs(np.arange(band_count) - np.arange(band_count)[:, None])
    distances = np.minimum(distances, band_count - distances)  # a Fourier filter wraps around
    is_distant = distances >= min(band_count // 2, max(8, band_count // 4))
    squares = np.square(correlation * is_distant).sum(axis=1) / is_distant.sum(axis=1).clip(1)
    sampling_variance = DETAIL_CORRELATION_AREA * lags[0] * lags[1] / detail.shape[1]
    is_local = squares.max() < MAX_DISTANT_CORRELATION**2 + 2 * sampling_variance
    return np.asarray(shared) if is_local else None


def _create_correlated(
    shared: Array, model: FactorModel, lags: Lags, independent_fraction: float
) -> NoiseEstimate:
    """Symmetric whitening keeps the bands in order, which the decoder's windows rely on."""
    values, vectors = decompose_symmetric(shared)
    whitening = (vectors / np.sqrt(values) @ vectors.T) / model.sigma[:, None]
    coloring = (vectors * np.sqrt(values) @ vectors.T) * model.sigma
    correction = np.sqrt(shared.diagonal())
    parameters = NoiseParameters(
        model.sigma * correction,
        correction,
        find_measurable_bands(correction),
        lags,
        whitening,
        coloring,
    )
    return NoiseEstimate(parameters, independent_fraction)
