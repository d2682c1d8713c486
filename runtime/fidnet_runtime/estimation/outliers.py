"""The M-step of outlier repair: the parameters of the mixture in `inference.outlier_weights`."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.statistics import (
    MEDIAN_SQUARE,
    compute_covariance,
    compute_median,
    compute_robust_sigma,
)
from fidnet_runtime.core.thresholds import SAMPLE_THRESHOLD_SIGMA
from fidnet_runtime.estimation.factors import FactorModel, fit_factors
from fidnet_runtime.estimation.images import apply_spectral_matrix
from fidnet_runtime.estimation.stuck_values import MIN_LINE_LENGTH
from fidnet_runtime.inference.parameters import OutlierParameters

MIN_INLIER_FRACTION = 0.05  # a band with less has its noise scaled up as if it had this much
MIN_PREDICTOR_VARIANCE = 2.0  # a factor with less than the noise's own variance predicts little
MAX_PREDICTOR_RANK = 128  # real scenes show up to about 70 such factors
MAX_INFLATION = 100.0  # beyond it, the rounding of FP32 would count as an outlier
MIN_OUTLIER_RANGE_SIGMA = 20.0
SUPPORT_WEIGHT = 1.2  # an adjacent sample with 5/6 of a deviation fully explains it
MARGINAL_SUPPORT_WEIGHT = 6.0  # the first E-step leaves in what may be a recurring emission line
MAX_PIXEL_LEVERAGE = 0.2  # more means a factor of under five pixels, which may be their outliers
SUPPORTED_OUTLIER_RATES = (0.003, 0.015)  # between these, adjacent outliers become likely by chance
GAUSSIAN_DEPTH_SIGMA = 3.5  # how far below its mean the lowest of a few thousand samples lies
GAUSSIAN_QUANTILE_RATIO = 5.09  # of the 95% and the 30% quantile of its magnitude
BRIGHT_FRACTION = 0.05  # of a band's samples, whose noise is measured apart
MEDIAN_THRESHOLD = 4.7  # over the root of their count: four standard errors of a median magnitude
DEAD_WEIGHT_RATIO = 0.4  # of its band's mean weight; a line with less is dead


@dataclass(frozen=True)
class OutlierSample:
    """(bands, pixels) samples in the normalized unit.

    Attributes:
        observed: less the line offsets, and 0 where `prior` is.
        prior: True at finite samples outside dead lines.
        filled, weight: the outcome of the last E-step.
    """

    observed: Array
    prior: Array
    filled: Array
    weight: Array


def estimate_skewness(spectra: Array, sigma: Array) -> Array:
    """Return the skewness of each band's noise. Low counts are bounded by zero, so have some."""
    depth = (spectra.mean(axis=1) - spectra.min(axis=1)) / sigma
    return np.asarray((1 / depth.clip(1e-3) - 1 / GAUSSIAN_DEPTH_SIGMA).clip(0))


def create_marginal_model(spectra: Array) -> OutlierParameters:
    """Return a first model, which predicts each band by its mean and flags only extreme samples."""
    band_count, is_inlier = len(spectra), np.isfinite(spectra)
    inliers, counts = np.where(is_inlier, spectra, 0).clip(-1, 1), is_inlier.sum(axis=1).clip(1)
    mean = inliers.sum(axis=1) / counts
    sigma = np.sqrt((np.square(inliers).sum(axis=1) / counts - mean**2).clip(0.1**2))
    model = FactorModel(sigma, np.ones(1), np.zeros((band_count, 1)))
    threshold = np.full(band_count, (2 * SAMPLE_THRESHOLD_SIGMA) ** 2)
    zeros = np.zeros(band_count)
    parameters = build_outlier_parameters(model, mean, sigma, threshold, zeros, zeros, zeros + 1)
    return replace(parameters, support=zeros + MARGINAL_SUPPORT_WEIGHT)


def _fit_recurring_factors(spectra: Array, inlier_fraction: Array) -> tuple[FactorModel, Array]:
    """Return the factors and the mean of the (bands, pixels) that no single pixel accounts for."""
    for _ in range(3):
        pixel_count, mean = spectra.shape[1], spectra.mean(axis=1)
        covariance = compute_covariance(spectra)
        model = fit_factors(covariance, pixel_count, inlier_fraction, MAX_PREDICTOR_RANK)
        rank = max(1, int(np.count_nonzero(model.variances > MIN_PREDICTOR_VARIANCE)))
        model = FactorModel(model.sigma, model.variances[:rank], model.directions[:, :rank])
        scores = apply_spectral_matrix(model.analysis, spectra - mean[:, None])
        leverages = (1 / model.variances) @ np.square(scores) / pixel_count
        is_unique = leverages > MAX_PIXEL_LEVERAGE + 3 * rank / pixel_count
        if not is_unique.any():
            break
        spectra = spectra[:, ~is_unique]
    return model, mean


def fit_outlier_model(
    sample: OutlierSample, inlier_fraction: Array
) -> tuple[OutlierParameters, Array]:
    """Fit the factor model and each band's outlier rate.

    The threshold is where a Gaussian inlier is as likely as an outlier that is uniform over the
    outliers' range.

    Returns:
        The parameters, and the sample's leave-one-out predictions.
    """
    filled, weight = sample.filled, sample.weight
    model, mean = _fit_recurring_factors(filled, inlier_fraction)
    predicted = filled - model.compute_residual(filled - mean[:, None])
    residual = sample.observed - predicted
    counts = sample.prior.sum(axis=1)
    magnitudes = np.where(sample.prior, abs(residual), np.inf)
    median = np.nan_to_num(np.sort(magnitudes)[np.arange(len(filled)), counts // 2], posinf=1)
    rms = np.sqrt((weight * residual**2).sum(axis=1) / (weight.sum(axis=1) + 1e-6))
    skewness = estimate_skewness(np.where(weight > 0.5, filled, mean[:, None]), model.sigma)
    # The median starts the iteration under dense outliers, but says nothing of sparse counts.
    sigma = np.where(skewness > 0.25, rms, np.minimum(rms, 2.2 * median)).clip(1e-3 * model.sigma)
    slope, knee = _fit_variance_law(
        predicted, np.where(sample.prior, magnitudes, median[:, None]), median
    )
    slope, intercept = slope / sigma**2, -knee * slope / sigma**2
    outlier_probability = sample.prior * (1 - weight)
    # The first E-step finds only extreme outliers. A pixel counts once, since all bands of a rare
    # material deviate.
    variance = (predicted * slope[:, None] + intercept[:, None]).clip(1) * sigma[:, None] ** 2
    is_extreme = sample.prior & (residual**2 > SAMPLE_THRESHOLD_SIGMA**2 * variance)
    min_rate = np.mean(is_extreme.sum(axis=0) == 1) / len(filled)
    rate = (outlier_probability.sum(axis=1) / (counts + 1)).clip(max(1e-6, min_rate), 0.8)
    outlier_range = np.maximum(5 * filled.std(axis=1) / sigma, MIN_OUTLIER_RANGE_SIGMA)
    threshold = 2 * np.log((1 - rate) / rate * outlier_range / math.sqrt(2 * math.pi))
    threshold = threshold.clip(6, SAMPLE_THRESHOLD_SIGMA**2) + 2
    parameters = build_outlier_parameters(
        model, mean, sigma, threshold, skewness, rate, inlier_fraction
    )
    return replace(parameters, variance_slope=slope, variance_intercept=intercept), predicted


def _fit_variance_law(predicted: Array, magnitudes: Array, median: Array) -> tuple[Array, Array]:
    """Return each band's slope of the residual variance against the prediction, and its knee.

    The line runs from 0 at the median prediction to the robust variance of the brightest samples.
    It is flat unless their `magnitudes` significantly exceed the `median` of all.
    """
    count = max(1, int(BRIGHT_FRACTION * predicted.shape[1]))
    index = np.argpartition(predicted, -count, axis=1)[:, -count:]
    level, magnitude = (
        compute_median(np.take_along_axis(array, index, 1))[:, 0]
        for array in (predicted, magnitudes)
    )
    knee = compute_median(predicted)[:, 0]
    is_significant = magnitude > median * (1 + MEDIAN_THRESHOLD / math.sqrt(count))
    variance = np.where(is_significant & np.isfinite(magnitude), magnitude, 0) ** 2 / MEDIAN_SQUARE
    return variance / (level - knee + 1e-6), knee


def find_contaminated_bands(sample: OutlierSample, predicted: Array, skewness: Array) -> Array:
    """Return the bands whose residuals are a narrow core, with 5% or more far outside it.

    Such dense outliers inflate a band's sigma, and so hide from the E-step.
    """
    step = max(1, predicted.shape[1] // 512)
    residual, is_inlier = (sample.observed - predicted)[:, ::step], sample.weight[:, ::step] > 0.5
    counts, bands = is_inlier.sum(axis=1), np.arange(len(residual))

    def compute_quantile(values: Array, fraction: float) -> Array:
        ordered = np.sort(np.where(is_inlier, values, 1e30), axis=1)
        return np.asarray(
            ordered[bands, (fraction * counts).astype(int).clip(0, ordered.shape[1] - 1), None]
        )

    magnitudes = abs(residual - compute_quantile(residual, 0.5))
    magnitudes /= compute_quantile(magnitudes, 0.5) + 1e-20
    # Bright pixels have more noise in all bands.
    magnitudes /= compute_robust_sigma(magnitudes[:: 1 + len(bands) // 32], 0).clip(1)
    tail, core = (compute_quantile(magnitudes, level)[:, 0] for level in (0.95, 0.3))
    is_contaminated = tail > 2 * GAUSSIAN_QUANTILE_RATIO * (core + 1e-20)
    return np.flatnonzero(is_contaminated & (skewness < 0.25) & (counts > 100))


def fit_contaminated_bands(observed: Array, predicted: Array, prior: Array) -> tuple[Array, Array]:
    """Fit `observed = a + b * predicted + noise`, mixed with uniform outliers, by EM.

    Returns:
        The (bands, pixels) probabilities of being an inlier, and the improved predictions.
    """
    weight, span = prior.astype(float), np.ptp(observed, axis=1, keepdims=True) + 1e-20

    def compute_mean(values: Array) -> Array:
        return np.asarray(
            (weight * values).sum(axis=1, keepdims=True)
            / (weight.sum(axis=1, keepdims=True) + 1e-9)
        )

    inlier_rate: Array | float = 0.5
    for _ in range(16):
        centered = predicted - compute_mean(predicted)
        slope = compute_mean(centered * observed) / (compute_mean(centered**2) + 1e-20)
        fitted = compute_mean(observed) + slope * centered
        variance = compute_mean((observed - fitted) ** 2) + 1e-14
        density = (
            inlier_rate
            * np.exp(-0.5 * (observed - fitted) ** 2 / variance)
            / np.sqrt(2 * np.pi * variance)
        )
        weight = prior * density / (density + (1 - inlier_rate) / span)
        inlier_rate = (weight.sum(axis=1, keepdims=True) / prior.sum(axis=1, keepdims=True)).clip(
            0.1, 0.99
        )
    return weight, fitted


def build_outlier_parameters(
    model: FactorModel,
    mean: Array,
    residual_sigma: Array,
    threshold: Array,
    skewness: Array,
    outlier_rate: Array,
    inlier_fraction: Array,
) -> OutlierParameters:
    """Return the graph's inputs for a factor model and inlier residuals of `residual_sigma`."""
    # Student's t with the other bands' degrees of freedom has the same tail probability here.
    degrees_of_freedom = max(1, len(mean) - 1)
    studentized_threshold = np.expm1((threshold / degrees_of_freedom).clip(0, 30)) / threshold
    return OutlierParameters(
        analysis=model.analysis,
        synthesis=model.synthesis,
        bias=mean - model.synthesis @ (model.analysis @ mean),
        inflation=model.inflation.clip(1, MAX_INFLATION),
        residual_scale=1 / residual_sigma,
        threshold=threshold,
        studentized_threshold=studentized_threshold,
        support=SUPPORT_WEIGHT * np.interp(outlier_rate, SUPPORTED_OUTLIER_RATES, (1, 0)),
        skewness=skewness,
        inlier_fraction=inlier_fraction,
        row_support=np.zeros(len(mean)),
        partner_index=np.arange(len(mean)),
        partner_minimum=np.full(len(mean), np.inf),
        max_run_count=np.array([np.inf]),
        variance_slope=np.zeros(len(mean)),
        variance_intercept=np.zeros(len(mean)),
    )


def estimate_missing_products(outliers: OutlierParameters, products: Array, sums: Array) -> Array:
    """Return what sums of products with the filled spectra lack, since not all were measured.

    Predicted samples have no residual, so they shrink a regression towards the outlier model.

    Args:
        products: (n, bands), the sums of n images times the spectra.
        sums: (n,), those of the images.
    """
    misfit = (
        products
        - products @ outliers.analysis.T @ outliers.synthesis.T
        - np.outer(sums, outliers.bias)
    )
    return np.asarray(misfit * outliers.inflation * (1 / outliers.inlier_fraction.clip(0.25) - 1))


def compute_misfit(outliers: OutlierParameters, spectra: Array) -> Array:
    """Return (bands, pixels) `spectra` less their fit by the factor model."""
    fit = apply_spectral_matrix(
        outliers.synthesis, apply_spectral_matrix(outliers.analysis, spectra)
    )
    return np.asarray(spectra - fit - outliers.bias[:, None].astype(spectra.dtype))


def measure_noise_ratio(outliers: OutlierParameters, spectra: Array, is_inlier: Array) -> Array:
    """Return each band's robust residual sigma in (bands, pixels) over that of the model."""
    magnitudes = np.sort(np.where(is_inlier, abs(compute_misfit(outliers, spectra)), np.inf))
    median = magnitudes[np.arange(len(spectra)), is_inlier.sum(axis=1) // 2].clip(0, 1e30)
    sigma = median / math.sqrt(MEDIAN_SQUARE)
    return np.asarray(sigma * outliers.inflation * outliers.residual_scale)


def find_dead_lines(weight_sums: Array, pixel_counts: Array) -> Array:
    """Return the mask of lines that are mostly outliers, from (lines, bands) weight sums."""
    expected = pixel_counts[:, None] * weight_sums.sum(axis=0) / max(1, pixel_counts.sum())
    return np.asarray((weight_sums < DEAD_WEIGHT_RATIO * expected) & (expected >= MIN_LINE_LENGTH))
