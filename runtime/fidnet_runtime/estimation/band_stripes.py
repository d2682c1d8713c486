"""Offsets and gains of whole rows or columns in single bands: stripes and banding.

The segments of a line share its offset. Their differences therefore show what scene and noise
contribute to its mean, and the rest of the mean is error, unless adjacent bands share it. Arrays
here are (bands, lines) or (bands, segments, lines).
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.regression import invert_covariance
from fidnet_runtime.core.statistics import (
    MEDIAN_SQUARE,
    compute_covariance,
    compute_median,
    compute_noise_edge,
    compute_robust_sigma,
    find_principal_axes,
)
from fidnet_runtime.core.thresholds import (
    CONFIRMED_THRESHOLD_SIGMA,
    MEMBER_THRESHOLD_SIGMA,
    PIXEL_THRESHOLD_SIGMA,
    SAMPLE_THRESHOLD_SIGMA,
)
from fidnet_runtime.estimation.factors import (
    MAX_REGRESSOR_COUNT,
    MIN_SCENE_COHERENCE,
    compute_coherence,
    compute_ridge_residual,
    fit_factors,
)
from fidnet_runtime.estimation.images import compute_box_sum, filter_median
from fidnet_runtime.estimation.stuck_values import MIN_LINE_LENGTH
from fidnet_runtime.inference.parameters import NormalizationParameters

MAX_SEGMENT_COUNT = 64
DENSE_VARIANCE_RATIO = 2.0  # over that of noise; a band with more has errors in most lines
SCENE_MARGIN = 3.0  # lines may differ this many times more than the segments of one line do
MIN_RESIDUAL_BAND_COUNT = 3  # beyond the scene's rank; with fewer, a spectrum is unconstrained
# Between adjacent lines. With more, most of a band's residual is a scene of its own, and not noise.
MAX_TEXTURE_CORRELATION = 0.6
MIN_LUMINOUS_RATIO = 1.5  # of the noise's variance in bright lines, over that in the others
MAX_STRIPE_SIGMA = 10.0  # of a pixel's noise; a wide stripe is rarely larger
MAX_NEARBY_ENERGY = 2.5  # around a partial stripe, in noise variances
MIN_PATCH_WIDTH = 5  # lines; what fills most of them is broad
MIN_SCENE_WIDTH, MIN_STEP_FRACTION = 7, 0.3
MAX_GAIN_ERROR = 0.1  # detectors differ by a few percent


@dataclass(frozen=True)
class BandStripes:
    """The errors of the lines along one axis.

    Attributes:
        offsets: what each line adds, on average.
        is_striped: where that is significant.
        is_partial: where only part of a line has an error, which no offset describes.
        gains, means: a line also adds its gain times each sample's difference from its mean.
        variance: of the offsets' errors.
        leakage: the fraction of the offsets' power that may remain along each scene spectrum.
    """

    offsets: Array
    is_striped: Array
    is_partial: Array
    gains: Array
    means: Array
    variance: Array
    leakage: float = 0.0


def build_segment_pooling(length: int, line_count: int, band_count: int) -> Array:
    """Return the (segments, length) matrix that sums the segments of a line."""
    required_count = 4 * min(band_count, 2 * MAX_REGRESSOR_COUNT) // line_count  # for a covariance
    count = min(length, max(MIN_LINE_LENGTH, required_count), MAX_SEGMENT_COUNT)
    return np.asarray(np.arange(length) * count // length == np.arange(count)[:, None], np.float32)


def estimate_band_stripes(
    sums: Array, sizes: Array, removed_offsets: Array, normalization: NormalizationParameters
) -> BandStripes:
    """Estimate the errors of lines from the `sums` of their segments.

    Args:
        sizes: (segments, lines), the valid pixels in each sum.
        removed_offsets: what has been subtracted from the lines already.
    """
    offsets, gains, means, variance = np.zeros((4, *removed_offsets.shape))
    is_striped, is_partial = np.zeros((2, *offsets.shape), bool)
    stripes = BandStripes(offsets, is_striped, is_partial, gains, means, variance)
    if np.count_nonzero(is_long := sizes.sum(axis=0) >= MIN_LINE_LENGTH) < MIN_LINE_LENGTH:
        return stripes
    sums, sizes = sums.compress(is_long, axis=2), sizes[:, is_long]
    lengths, segment_counts = sizes.sum(axis=0), (sizes > 0).sum(axis=0)
    line_means = sums.sum(axis=1) / lengths
    # These are samples of the error that each line's mean has by chance.
    weights = np.sqrt(len(sizes) / (sizes.clip(1) * lengths * (segment_counts - 1).clip(1)))
    deviations = (sums - sizes * line_means[:, None]) * weights.astype("f4")
    line_means = line_means + removed_offsets[:, is_long].astype(float)
    groups = np.array_split(np.arange(len(sums)), math.ceil(len(sums) / MAX_REGRESSOR_COUNT))
    if not any(_screen_lines(line_means[group], deviations[group]) for group in groups):
        return stripes
    fitted = _fit_stripes(line_means, deviations, normalization, lengths.mean())
    offsets[:, is_long], is_striped[:, is_long] = fitted.offsets, fitted.is_striped
    is_partial[:, is_long], variance[:, is_long] = fitted.is_partial, fitted.variance
    gains[:, is_long], means[:, is_long] = fitted.gains, fitted.means
    return replace(stripes, leakage=fitted.leakage)


def _screen_lines(means: Array, deviations: Array) -> bool:
    """Return whether any line stands out in a plain regression, so that most cubes skip the fit."""
    band_count, segment_count, line_count = deviations.shape
    deviations = deviations.reshape(band_count, -1)
    degrees_of_freedom = (segment_count - 1) * line_count
    if degrees_of_freedom < 2 * band_count:
        return True
    precision = invert_covariance(compute_covariance(deviations))
    precision /= np.sqrt(abs(precision.diagonal()))[:, None]
    sampled_precision = precision[:: max(1, band_count // 16)].astype("f4")
    variance = (
        np.square(sampled_precision @ deviations).reshape(-1, line_count).mean(axis=0).clip(1)
    )
    squares = np.square(precision @ (means - means.mean(axis=1, keepdims=True))) / variance
    squares *= (1 - band_count / degrees_of_freedom) ** 2  # a regression overfits its own samples
    dense_limit = 0.65 * DENSE_VARIANCE_RATIO + SAMPLE_THRESHOLD_SIGMA / math.sqrt(line_count)
    return bool(
        squares.max() > SAMPLE_THRESHOLD_SIGMA**2 or squares.mean(axis=1).max() > dense_limit
    )


def _fit_stripes(
    means: Array, deviations: Array, normalization: NormalizationParameters, length: float
) -> BandStripes:
    """Fit the errors of lines. Intermediate values are in sigmas of a line's mean."""
    band_count, segment_count, line_count = deviations.shape
    model = fit_factors(
        compute_covariance(deviations.reshape(band_count, -1)), (segment_count - 1) * line_count
    )
    sigma, rank = model.sigma[:, None], len(model.variances)
    residual = model.compute_residual(deviations) / sigma[..., None].astype("f4")
    light = means + normalization.zero_level[:, None]
    observed = (light - (mean_light := light.mean(axis=1, keepdims=True))) / sigma
    scores = np.square(model.directions.T @ observed)
    # A prediction is less certain for a spectrum far from the segments', above all with few bands.
    residual_band_count = max(1, band_count - rank)
    extrapolation = (
        1 / (segment_count * line_count) + (MIN_RESIDUAL_BAND_COUNT / residual_band_count) ** 3
    )
    variance = np.square(residual).mean(axis=1).clip(1)
    variance *= 1 + extrapolation * (1 / model.variances) @ scores
    # Where the scene takes most directions, more of it lies just below those that were found.
    variance *= 1 + (1.5 * rank / max(residual_band_count, MIN_RESIDUAL_BAND_COUNT**2)) ** 4
    unit = sigma * normalization.relative_scale[:, None]
    scene = SCENE_MARGIN * model.directions * np.sqrt(model.variances + scores.mean(axis=1))
    scene = np.hstack(
        [scene, _find_smooth_spectra(compute_ridge_residual(observed, scene, np.ones(1)), unit)]
    )
    errors, sparse, dense_variance = _separate_errors(observed, scene, variance)
    dense = (errors - sparse) * dense_variance / (variance + dense_variance)
    offsets = sparse * ~_find_absorptions(sparse * unit) + dense - dense.mean(axis=1, keepdims=True)
    offsets -= _find_gradual_offsets(offsets)
    offsets *= ~_find_smooth_profiles(observed, errors)[:, None]
    offsets *= compute_coherence(errors * unit) < MIN_SCENE_COHERENCE
    # Only offsets above half a pixel's noise are worth the risk of moving a band's mean.
    offsets += _estimate_mean_offset(
        mean_light / sigma, offsets, scene, dense_variance > length / 4
    )
    offsets -= _find_broad_absorptions(offsets * unit) / unit
    offsets *= ~_find_absorbing_patches(
        model.compute_residual(means) / sigma / model.inflation[:, None]
    )
    offsets *= ~_find_luminous_bands(errors / math.sqrt(length), residual)[:, None]
    offsets *= ~find_absent_offsets(observed, offsets)[:, None]
    texture = residual - residual.mean(axis=2, keepdims=True)  # less stripes along the other axis
    products = (texture[..., 1:] * texture[..., :-1]).mean(axis=(1, 2))
    offsets *= (products < MAX_TEXTURE_CORRELATION * np.square(texture).mean(axis=(1, 2)))[:, None]
    predicted = deviations / sigma[..., None].astype("f4") - residual
    gains = _estimate_gains(offsets * sigma, light, predicted, residual)
    # The clean bands constrain the scene, as far as they outnumber its spectra.
    leakage = min(1, scene.shape[1] / max(1, np.sum(dense_variance == 0))) ** 2 * np.mean(
        dense_variance > 0
    )
    is_striped = offsets**2 > SAMPLE_THRESHOLD_SIGMA**2 * variance
    is_partial = _find_partial_stripes(residual)
    return BandStripes(
        offsets * sigma,
        is_striped,
        is_partial,
        gains,
        means - offsets * sigma,
        np.minimum(variance, offsets**2) * sigma**2,
        float(leakage),
    )


def _find_partial_stripes(residual: Array) -> Array:
    """Return the lines whose level differs between two runs of three segments.

    The variation must be in one band and one line alone. A small feature fills two at most.
    """
    sigma = compute_robust_sigma(residual[..., ::3].reshape(len(residual), -1)).clip(0.5)
    scores = residual / sigma[..., None]
    # All bands of an unknown material deviate.
    scores /= compute_robust_sigma(scores[:: 1 + len(scores) // 32], 0).clip(1)
    first, second, third = scores[:, 2:], scores[:, 1:-1], scores[:, :-2]
    highest = np.minimum(np.minimum(first, second), third).max(axis=1)
    ranges = highest - np.maximum(np.maximum(first, second), third).min(axis=1)
    is_partial = ranges > np.maximum(SAMPLE_THRESHOLD_SIGMA, ranges.max(axis=0) / 2)
    bands, lines = np.nonzero(is_partial)
    padded, profiles = np.pad(scores, [(2, 2), (0, 0), (1, 1)]), scores[bands, :, lines]
    # A stripe begins at once, which shows in at most two steps between segments.
    is_partial[bands, lines] = abs(np.diff(profiles)).max(axis=1) > 0.4 * np.ptp(profiles, axis=1)
    for band_step, line_step in ((1, 1), (3, 1), (2, 0), (2, 2)):
        shared = (padded[bands + band_step, :, lines + line_step] * profiles).sum(axis=1)
        is_partial[bands, lines] &= shared < 0.4 * np.square(profiles).sum(axis=1)
    # Where the scene is hard to predict, the same segments deviate in nearby bands and lines too.
    weights = profiles**2 / np.square(profiles).sum(axis=1, keepdims=True)
    energies = [
        (padded[bands + band_step, :, lines + line_step] ** 2 * weights).sum(axis=1)
        for band_step, line_step in ((0, 1), (1, 1), (3, 1), (4, 1), (2, 0), (2, 2))
    ]
    is_partial[bands, lines] &= np.median(energies, axis=0) < MAX_NEARBY_ENERGY
    return np.asarray(is_partial)


def _find_smooth_spectra(residual: Array, unit: Array) -> Array:
    """Return scene spectra that whole lines hold and their segments do not, such as a road's."""
    band_count, line_count = residual.shape
    values, vectors = find_principal_axes(residual)
    is_shared = compute_coherence(vectors * unit) > MIN_SCENE_COHERENCE
    is_shared &= values > compute_noise_edge(band_count, line_count)
    phases = np.outer(np.arange(band_count) + 0.5, np.arange(band_count // 8 + 1))
    cosines = np.linalg.qr(np.cos(phases * np.pi / band_count) / unit)[0]
    amplitudes = (cosines.T @ residual).std(axis=1)
    return np.hstack([vectors[:, is_shared] * np.sqrt(values[is_shared]), cosines * amplitudes])


def _separate_errors(observed: Array, scene: Array, variance: Array) -> tuple[Array, Array, Array]:
    """Return what the scene leaves of the means, its sparse part, and each band's dense variance.

    A large error leaks into the other bands' predictions, so the largest are taken first.
    """
    dense_variance, (sparse, errors) = np.zeros((len(observed), 1)), np.zeros((2, *observed.shape))
    for step in range(1, 9):
        previous = errors
        errors = sparse + compute_ridge_residual(observed - sparse, scene, 1 + dense_variance)
        shift = compute_median(errors)
        errors, observed = errors - shift, observed - shift
        squares = errors**2 / variance
        is_dense = compute_median(squares) > DENSE_VARIANCE_RATIO * MEDIAN_SQUARE
        dense_variance = is_dense * (squares.mean(axis=1, keepdims=True) - 1).clip(0)
        squares = errors**2 / (variance + dense_variance)
        limit = (squares.max(axis=0) / 3**step).clip(CONFIRMED_THRESHOLD_SIGMA**2)
        sparse = errors * (squares > limit)
        has_converged = np.ptp(limit) == 0 and np.square(errors - previous).mean() < 0.01
        if has_converged or not (dense_variance.any() or sparse.any()):
            break
    return errors, sparse, dense_variance


def _find_gradual_offsets(offsets: Array) -> Array:
    """Return the broad part of each band's offsets if it has no step, as under spectral smile."""
    broad = filter_median(offsets, MIN_SCENE_WIDTH)
    has_step = abs(np.diff(broad)).max(axis=1) > MIN_STEP_FRACTION * np.ptp(broad, axis=1)
    return np.asarray(broad * ~has_step[:, None])


def _find_smooth_profiles(observed: Array, errors: Array) -> Array:
    """Return the bands whose errors are much of a profile that is smooth, as only a scene is.

    Second differences have twice the energy of first ones at steps, and thrice in white errors.
    """
    first, second = (np.square(np.diff(observed, order)).sum(axis=1) for order in (1, 2))
    return np.asarray(second < np.minimum(first, np.square(np.diff(errors)).sum(axis=1)) * 1.5)


def find_absent_offsets(observed: Array, offsets: Array) -> Array:
    """Return the bands whose own profiles lack their offsets, which have leaked from other bands.

    The profile's steps are regressed on the offsets' steps. True offsets give a slope of 1.
    """
    steps, offset_steps = np.diff(observed), np.diff(offsets)
    energy = np.square(offset_steps).sum(axis=1) + 1e-30
    slope = (steps * offset_steps).sum(axis=1) / energy
    misfit = steps - slope[:, None] * offset_steps
    standard_error = np.sqrt(np.square(misfit * offset_steps).sum(axis=1)) / energy
    return np.asarray(slope < np.minimum(0.5, 1 - CONFIRMED_THRESHOLD_SIGMA * standard_error))


def _find_absorptions(errors: Array) -> Array:
    """Return the mask of errors that three consecutive bands share."""
    are_similar = 4 * errors[1:] * errors[:-1] > errors[1:] ** 2 + errors[:-1] ** 2
    is_center = np.zeros(errors.shape, bool)
    is_center[1:-1] = are_similar[1:] & are_similar[:-1]
    return compute_box_sum(is_center, (0,))


def _find_luminous_bands(offsets: Array, residual: Array) -> Array:
    """Return the bands whose bright lines are noisier than the others. Light adds photon noise.

    Args:
        offsets: in the sigmas of one pixel.
        residual: (bands, segments, lines).
    """
    is_bright = offsets - compute_median(offsets) > CONFIRMED_THRESHOLD_SIGMA
    levels = np.log(compute_median(np.square(residual), 1)[:, 0] + 1e-20)
    counts = is_bright.sum(axis=1)
    excess = ((levels - compute_median(levels)) * is_bright).sum(axis=1) / counts.clip(1)
    standard_error = levels.std(axis=1) / np.sqrt(counts.clip(1))
    margin, min_excess = MEMBER_THRESHOLD_SIGMA * standard_error, math.log(MIN_LUMINOUS_RATIO)
    # Detector errors are small, or narrow, or of both signs. Lines that are none of these count
    # as light unless their noise rules that out.
    resembles_scene = (
        (offsets.max(axis=1) > MAX_STRIPE_SIGMA)
        & (3 * (is_bright[:, 1:] & is_bright[:, :-1]).sum(axis=1) >= counts)
        & (offsets.min(axis=1) > -offsets.max(axis=1) / 4)
    )
    limit = np.where(resembles_scene, min_excess - margin, np.maximum(min_excess, margin))
    return np.asarray(excess > limit)


def _find_broad_absorptions(offsets: Array) -> Array:
    """Return the part of the offsets that spans several lines, and three consecutive bands."""
    broad = filter_median(offsets, MIN_PATCH_WIDTH)
    centered = broad - broad.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(centered, axis=1) + 1e-30
    products = (centered[1:] * centered[:-1]).sum(axis=1)
    is_shared = products > MIN_SCENE_COHERENCE * norms[1:] * norms[:-1]
    is_center = np.r_[is_shared, False] & np.r_[False, is_shared]
    return np.asarray(broad * compute_box_sum(is_center, (0,))[:, None])


def _find_absorbing_patches(scores: Array) -> Array:
    """Return the surroundings of errors that span several lines, and fit three bands best.

    Args:
        scores: each band's residual over its variance, so that their sums are matched filters.
    """
    broad = filter_median(scores - compute_median(scores), MIN_PATCH_WIDTH)
    # One band's error leaks into the others' residuals, but stays the largest.
    single = sliding_window_view(np.pad(abs(broad), [(3, 3), (0, 0)]), 7, axis=0).max(axis=2)
    window = compute_box_sum(broad, (0,))
    is_patch = abs(window) > PIXEL_THRESHOLD_SIGMA * compute_robust_sigma(window)
    return compute_box_sum(is_patch & (abs(window) > 2 * single), (0, 0, 0, 1, 1))


def _estimate_mean_offset(light: Array, offsets: Array, scene: Array, is_large: Array) -> Array:
    """Return each band's mean offset, from the mean spectrum. Wide errors need not average to 0."""
    groups = np.array([group.mean(axis=1) for group in np.array_split(offsets, MIN_LINE_LENGTH, 1)])
    variance, misfit = groups.var(axis=0, ddof=1)[:, None] / len(groups) * is_large, 1.0
    light, is_clean = light - offsets.mean(axis=1, keepdims=True), variance == 0
    if is_clean.all() or not is_clean.any():
        return np.zeros(light.shape)
    for _ in range(4):
        residual = compute_ridge_residual(light, scene, misfit + variance)
        weight = misfit / (misfit + variance)
        misfit = np.square(residual * weight).sum() / max(1, weight.sum() - scene.shape[1]) + 1e-6
    # If the striped bands fit the scene nearly as well as the others, their means are right.
    squares = np.square(compute_ridge_residual(light, scene, np.full(1, misfit)))
    fraction = 1 - DENSE_VARIANCE_RATIO * squares[is_clean].mean() / (
        squares[~is_clean].mean() + 1e-30
    )
    return np.asarray(max(0, fraction) * residual * variance / (variance + misfit))


def _estimate_gains(offsets: Array, light: Array, predicted: Array, residual: Array) -> Array:
    """Return the offsets as gain errors, as far as the segments' errors follow their brightness."""
    gains = offsets * light / (light**2 + (offsets / MAX_GAIN_ERROR) ** 2 + 1e-30)
    expected = gains[:, None].astype("f4") * predicted
    energy = np.vdot(expected, expected) + SAMPLE_THRESHOLD_SIGMA**2
    fraction = min(1.0, np.vdot(expected, residual) / energy)
    return np.asarray(gains * fraction * (fraction > 0.2))
