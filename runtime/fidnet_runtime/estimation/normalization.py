"""Each band's unit and range, and which bands are denoised."""

from dataclasses import replace

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.regression import invert_covariance
from fidnet_runtime.core.statistics import compute_covariance, decompose_symmetric
from fidnet_runtime.core.thresholds import MAX_NORMALIZED_MAGNITUDE
from fidnet_runtime.estimation.factors import MIN_PIXELS_PER_REGRESSOR, MIN_VARIANCE
from fidnet_runtime.inference.parameters import NormalizationParameters

# A band is dependent if the others predict it ten times better than they predict a typical band,
# or to the rounding of FP32.
DEPENDENT_VARIANCE_RATIO, ROUNDING_VARIANCE_RATIO = 1e-2, 1e-11
# A cube of still lower rank is noise-free, or was rebuilt from components. It passes through.
MAX_UPSAMPLING_FACTOR = 4.5
MIN_LEVEL_COUNT = 8


def fit_normalization(spectra: Array) -> NormalizationParameters:
    """Estimate the normalization from (bands, pixels) samples, which have NaN for nodata.

    A band's center is its median, and its scale the range from 1% to 99%. Constant bands pass
    through. Dependent bands are rebuilt from the active ones, whose noise they would predict.
    """
    ordered, bands = np.sort(spectra, axis=1).astype(float), np.arange(len(spectra))
    last = (np.isfinite(spectra).sum(axis=1) - 1).clip(0)
    lowest, low, center, high, highest = (
        ordered[bands, np.rint(last * fraction).astype(int)] for fraction in (0, 0.01, 0.5, 0.99, 1)
    )
    with np.errstate(over="ignore", invalid="ignore"):
        scale = np.where(high > low, high - low, highest - lowest)
        limits = np.finfo(spectra.dtype)
        is_varying = (scale > limits.tiny) & (scale < 1 / limits.tiny)
        center, scale = np.where(is_varying, center, 0), np.where(is_varying, scale, 1)
        varying = np.flatnonzero(is_varying)
        normalized = (spectra[varying] - center[varying, None]) / scale[varying, None]
    complete = normalized[:, (abs(normalized) < MAX_NORMALIZED_MAGNITUDE).all(axis=0)]
    is_dependent, weights = find_dependent_bands(complete, scale[varying])
    active, dependent = varying[~is_dependent], varying[is_dependent]
    if len(varying) > MAX_UPSAMPLING_FACTOR * len(active):
        active, dependent, weights = varying[:0], varying[:0], weights[:0, :0]
    if len(dependent):
        mean = complete.mean(axis=1)
        center[dependent] += (mean[is_dependent] - weights @ mean[~is_dependent]) * scale[dependent]
    step, ceiling = estimate_quantization(ordered), np.full(len(bands), np.inf)
    return NormalizationParameters(center, scale, active, dependent, weights, step, ceiling)


def estimate_quantization(ordered: Array) -> Array:
    """Return the smallest gap among each band's sorted samples.

    A band of few levels, such as a mask, gets at most the typical band's.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        gaps = np.diff(ordered, axis=1)
    step, level_count = np.where(gaps > 0, gaps, np.inf).min(1, initial=np.inf), (gaps > 0).sum(1)
    typical = np.median(step[step < np.inf]) if (step < np.inf).any() else 0
    return np.asarray(np.where(level_count < MIN_LEVEL_COUNT, step.clip(0, typical), step))


def find_dependent_bands(spectra: Array, scale: Array) -> tuple[Array, Array]:
    """Find the copies and interpolations among normalized (bands, pixels) samples.

    Returns:
        Their mask, and the (dependent, other bands) weights that give them. Pivoted QR of the
        leading eigenvectors selects well-conditioned sources, so the weights stay near 1.
    """
    band_count, pixel_count = spectra.shape
    is_dependent, no_weights = np.zeros(band_count, bool), np.zeros((0, band_count))
    if band_count < 2 or pixel_count < MIN_PIXELS_PER_REGRESSOR * band_count:
        return is_dependent, no_weights
    covariance = compute_covariance(spectra)
    variance = covariance.diagonal().clip(MIN_VARIANCE)
    unexplained = 1 / abs(invert_covariance(covariance).diagonal())
    # Bright bands are well predicted for their contrast, and dark ones in the cube's unit.
    units = (variance, (scale / scale.max()).clip(1e-100) ** -2)
    typical = np.minimum(*(unit * np.median(unexplained / unit) for unit in units))
    limit = np.maximum(DEPENDENT_VARIANCE_RATIO * typical, ROUNDING_VARIANCE_RATIO * variance)
    if not (unexplained < limit).any():
        return is_dependent, no_weights
    from scipy import linalg

    limit = np.maximum(limit, ROUNDING_VARIANCE_RATIO * band_count * variance)
    rank = max(1, int(np.sum(np.linalg.eigvalsh(covariance / np.sqrt(np.outer(limit, limit))) > 1)))
    spread = np.sqrt(variance)
    basis = decompose_symmetric(covariance / np.outer(spread, spread))[1][:, :rank]
    is_dependent[linalg.qr(basis.T, mode="r", pivoting=True)[1][rank:]] = True
    weights = np.linalg.solve(basis[~is_dependent].T, basis[is_dependent].T).T
    return is_dependent, weights * spread[is_dependent, None] / spread[~is_dependent]


def add_saturation_levels(
    normalization: NormalizationParameters, row_maximum: Array, spectra: Array
) -> NormalizationParameters:
    """Return the parameters with a ceiling for each active band whose histogram peaks at the top.

    Args:
        row_maximum: (rows, bands), in the cube's unit, without stuck values.
        spectra: (bands, pixels) samples in that unit.
    """
    top = row_maximum.max(axis=0)
    maxima = np.hstack([row_maximum.T, np.where(spectra <= top[:, None], spectra, -np.inf)])
    is_top = maxima == top[:, None]
    second_highest = np.where(is_top, -np.inf, maxima).max(axis=1)
    top_count, second_count = is_top.sum(axis=1), (maxima == second_highest[:, None]).sum(axis=1)
    # In sparse counts the highest value is frequent too, but it is one of very few values.

    is_resolved = (
        (spectra < second_highest[:, None]) & (spectra > np.fmin.reduce(spectra, axis=1)[:, None])
    ).any(axis=1)
    is_peak = (top_count > 2 * second_count + 1) & is_resolved
    ceiling = np.full(len(normalization.center), np.inf)
    ceiling[normalization.active] = np.where(np.isin(top, top[is_peak]), top, np.inf)
    return replace(normalization, ceiling=ceiling)
