"""Tells noise from scene by its spatial statistics, in the finest detail and in quiet blocks.

Images are (bands, rows, columns) windows of a section, and `mask` is True at their valid pixels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.statistics import compute_median, compute_noise_edge, compute_robust_sigma
from fidnet_runtime.core.thresholds import MIN_WHITE_FRACTION, PIXEL_THRESHOLD_SIGMA
from fidnet_runtime.estimation.factors import MIN_VARIANCE, FactorModel
from fidnet_runtime.estimation.images import apply_spectral_matrix, blur_images

Lags = tuple[int, int]  # rows and columns
ADJACENT = (1, 1)

BLOCK_SIDE = 8
MAX_INDEPENDENT_CORRELATION = 0.15
MAX_NOISE_CORRELATION = 0.05  # a residual that correlates more, in every direction, holds scene
MAX_LAG_PIXELS = 8  # resampling spreads noise over at most five or six
SHORT_SILL_LAG_PIXELS = 4  # a low-pass filter spreads it over fewer
SAMPLED_BAND_COUNT = 24
SCENE_SAMPLE_COUNT = 16  # independent areas of a smooth scene, so unrelated ones correlate
FAINT_FLOOR_FRACTIONS = (0.15, 0.3)  # of a residual's variance
NO_FLOOR_CHI_SQUARED = PIXEL_THRESHOLD_SIGMA**2
SAMPLING_TOLERANCE_FRACTION = 0.45  # leaves three sigmas: one false alarm in 700 bands
MODEL_ERROR_PIXEL_COUNT = 96 * 96  # from this area on, the whole tolerance applies
MAX_QUIET_RATIO = 1e3  # of the noise's mean variance over that in quiet blocks, which may be dark
MIN_REDUNDANT_BAND_COUNT = 8  # beyond the rank; with fewer, a band must show its noise by itself
# Third differences keep all the energy of second ones in white noise, and little in smooth noise.
WHITE_DETAIL_RATIO, SMOOTH_DETAIL_RATIO = 0.93, 0.55
MIN_STATIONARY_RATIO = 0.86  # of resampled noise's variance in quiet blocks, without aliasing
MOSAIC_ALIASING_FRACTION = 0.8  # of a mosaic camera's unshared variance


def compute_fine_detail(images: Array, lags: Lags, order: int) -> Array:
    """Return second or third differences on both axes, scaled to keep white noise's variance."""
    down, across = lags
    for _ in range(order):
        images = images[..., down:, :] - images[..., :-down, :]
        images = images[..., across:] - images[..., :-across]
    return images / {2: 6, 3: 20}[order]


def compute_detail_mask(mask: Array, lags: Lags, order: int) -> Array:
    """Return where only valid pixels contribute to `compute_fine_detail`."""
    return np.asarray(np.isfinite(compute_fine_detail(np.where(mask, 0, np.nan), lags, order)))


def compute_mean_square(images: Array, mask: Array) -> Array:
    sums = (images * images).reshape(len(images), -1) @ mask.ravel().astype("f4")
    return np.asarray(sums / mask.sum() + MIN_VARIANCE)


def _average_blocks(images: Array, grid: tuple[int, ...]) -> Array:
    """Return the means of a centered grid of blocks, along one last axis."""
    stack_shape, (height, width) = images.shape[:-2], np.multiply(grid, BLOCK_SIDE)
    top, left = (images.shape[-2] - height) // 2, (images.shape[-1] - width) // 2
    blocks = images[..., top : top + height, left : left + width]
    strips = blocks.reshape(*stack_shape, grid[0], BLOCK_SIDE, -1).sum(axis=-2)
    return np.asarray(strips.reshape(*stack_shape, -1, BLOCK_SIDE).sum(axis=-1) / BLOCK_SIDE**2)


def find_valid_blocks(mask: Array, lags: Lags) -> Array:
    """Return the mask of blocks whose third differences involve only valid pixels."""
    detail_mask = compute_detail_mask(mask, lags, 3)
    grid = tuple(size // BLOCK_SIDE for size in detail_mask.shape)
    return (_average_blocks(detail_mask, grid) == 1).reshape(grid) if all(grid) else detail_mask[:0]


@dataclass(frozen=True)
class QuietBlocks:
    """`indices` are (images, brightnesses, count) blocks of a `grid`. One image may serve all."""

    grid: tuple[int, ...]
    indices: Array

    @classmethod
    def select(cls, images: Array, mask: Array, lags: Lags) -> "QuietBlocks":
        """Select the quarter with least coarse detail, which is independent of the finest noise.

        That is done among the dark, middle and bright blocks, since noise grows with the light.
        """
        is_valid, smooth = find_valid_blocks(mask, lags), blur_images(images, max(lags))
        slopes = (smooth[:, 2:, 1:-1] - smooth[:, :-2, 1:-1]) ** 2
        slopes += (smooth[:, 1:-1, 2:] - smooth[:, 1:-1, :-2]) ** 2
        blocks = np.flatnonzero(is_valid)
        brightness, activity = (
            _average_blocks(array, is_valid.shape)[:, blocks] for array in (smooth, slopes)
        )
        group_count = min(3, len(blocks))
        order = np.argsort(brightness, axis=1)[:, : len(blocks) // group_count * group_count]
        activity = np.take_along_axis(activity, order, 1).reshape(len(images), group_count, -1)
        quietest = np.argsort(activity, axis=2)[..., : activity.shape[2] // 4 + 1]
        return cls(
            is_valid.shape, blocks[np.take_along_axis(order.reshape(activity.shape), quietest, 2)]
        )

    def compute_group_medians(self, images: Array) -> Array:
        """Return the (images, brightnesses) typical mean squares in these blocks."""
        energy = _average_blocks(images * images, self.grid)
        starts = energy.shape[1] * np.arange(len(images))[:, None, None]
        return np.asarray(compute_median(energy.take(self.indices + starts))[..., 0] + MIN_VARIANCE)

    def compute_mean_square(self, images: Array) -> Array:
        return compute_median(self.compute_group_medians(images))[:, 0]


def compute_autocorrelation(images: Array, shifts: tuple[Lags, ...]) -> Array:
    """Return (shifts, images): each image's correlation with itself, moved down and across."""
    pixels, size = images.reshape(len(images), 1, -1), images[0].size
    lags = [0, *(down * images.shape[2] + across for down, across in shifts)]
    products = np.stack(
        [pixels[..., lag:] @ pixels[..., : size - lag].swapaxes(-1, -2) for lag in lags]
    )[..., 0, 0]
    return np.asarray(products[1:] / (products[0] + 1e-30))


def sample_bands(images: Array) -> Array:
    return images[:: max(1, len(images) // SAMPLED_BAND_COUNT)]


def estimate_correlation_length(
    window: Array, residual: Array, mask: Array, model: FactorModel
) -> Lags:
    """Return how many rows and columns apart the noise is independent, after any resampling.

    Where the scene is quiet, the variogram of resampled noise climbs to a sill within a few pixels.
    That of a scene which the bands do not share goes on climbing, or has white noise beneath it.
    """
    band_count, residual, margin = len(window), sample_bands(residual), (3, 3)
    correlation = np.median(compute_autocorrelation(residual, ((1, 0), (0, 1))), axis=1).max()
    has_residual_bands = band_count > 2 * np.count_nonzero(model.variances > 2 + band_count / 4) + 2
    if (
        correlation < MAX_INDEPENDENT_CORRELATION
        or not has_residual_bands
        or not find_valid_blocks(mask, margin).any()
    ):
        return ADJACENT
    measure = QuietBlocks.select(sample_bands(window), mask, margin).compute_mean_square
    second, third = (measure(compute_fine_detail(residual, ADJACENT, order)) for order in (2, 3))
    if (detail_ratio := np.median(third / second)) > WHITE_DETAIL_RATIO:
        return ADJACENT
    lags = range(1, MAX_LAG_PIXELS + 1)
    variograms = np.array(
        [
            [measure(residual[:, lag:] - residual[:, :-lag]) for lag in lags],
            [measure(residual[..., lag:] - residual[..., :-lag]) for lag in lags],
        ]
    )
    variograms = np.median(variograms / variograms[:, -1:], axis=2)
    has_sill = variograms > 1 - MAX_INDEPENDENT_CORRELATION
    has_sill[:, : SHORT_SILL_LAG_PIXELS - 1] |= _find_short_sills(residual, measure)
    down, across = (1 + has_sill.argmax(axis=1)).tolist()
    third_moments = (residual * residual * residual).sum(axis=(1, 2)) / mask.sum()
    skewness = np.median(abs(third_moments) / compute_mean_square(residual, mask) ** 1.5)
    is_smooth = detail_ratio < SMOOTH_DETAIL_RATIO
    is_noise = max(down, across) <= 5 + is_smooth and skewness < 1  # bright spots are more skewed
    # With some white noise, it could be a smooth scene in each band, unless the bands share one.
    has_scene = model.variances[0] > 2 * compute_noise_edge(band_count, SCENE_SAMPLE_COUNT)
    # Pixels that were repeated give a variogram that rises evenly, with nothing white under it.
    is_repeated = variograms[:, 1].sum() > 1.85 * variograms[:, 0].sum() and skewness < 0.1
    return (down, across) if is_noise and (is_smooth or has_scene or is_repeated) else ADJACENT


def _find_short_sills(residual: Array, measure: Callable[[Array], Array]) -> Array:
    """Return the (axes, lags) at which the variogram of second differences has stopped climbing.

    Those do not see a smooth scene of each band's own, which hides the sill of first differences.
    """
    lags, variograms = np.arange(1, SHORT_SILL_LAG_PIXELS + 1), []
    for axis in (1, 2):
        images = residual.swapaxes(1, axis)
        steps = [
            images[:, 2 * lag :] - 2 * images[:, lag:-lag] + images[:, : -2 * lag] for lag in lags
        ]
        variograms.append([measure(step.swapaxes(1, axis)) for step in steps])
    ratios = np.median(np.divide(variograms, np.array(variograms)[:, -1:]), axis=2)
    # Any scene's variogram rises at least in proportion to the lag.
    return np.asarray(ratios > (lags / lags[-1]) ** 0.25)[:, :-1]


def estimate_white_fraction(
    window: Array, residual: Array, mask: Array, model: FactorModel
) -> Array:
    """Return the fraction of each band's unshared variance that is white noise, and not scene.

    Such scene makes the residual correlate in every direction, which stripes and noise do not.
    Little of it is left in the finest detail, and least in the quiet blocks.
    """
    correlations = compute_autocorrelation(residual, ((1, 0), (0, 1), (1, 1), (1, -1)))
    is_textured = abs(correlations * [[1], [1], [2], [2]]).min(axis=0) > MAX_NOISE_CORRELATION
    is_textured &= correlations.max(axis=0) > MAX_NOISE_CORRELATION  # not sharpened noise
    fraction, residual_band_count = np.ones(len(window)), len(window) - len(model.variances)
    if is_textured.any():
        window, residual = window[is_textured], residual[is_textured]
        total = compute_mean_square(residual, mask)
        detail = compute_fine_detail(residual, ADJACENT, 3)
        fine = compute_mean_square(detail, compute_detail_mask(mask, ADJACENT, 3)) / total
        # The median of a few blocks runs a tenth low. At most a third of a scene is that fine.
        blocks = QuietBlocks.select(window, mask, ADJACENT)
        quiet = 1.1 * blocks.compute_mean_square(detail) / total
        noise = np.minimum(np.maximum(quiet, fine - (1 - fine) / 2), fine)
        # A faint floor may be an error of the model, so it needs more evidence.
        zero_tolerance = np.interp(noise, FAINT_FLOOR_FRACTIONS, (NO_FLOOR_CHI_SQUARED, 2))
        noise = np.minimum(
            noise, 1.5 * bound_white_variance(residual, mask, zero_tolerance) / total
        )
        # Where many small regions use up the bands, most adjacent pixels differ by noise alone.
        steps = np.diff(residual)[:, mask[:, 1:] & mask[:, :-1]]
        margin = max(1, residual_band_count / len(model.variances)) ** 2
        noise = np.minimum(noise, margin * compute_robust_sigma(steps)[:, 0] ** 2 / 2 / total)
        fraction[is_textured] = noise / model.noise_fraction[is_textured]
        # The more of a band is scene, the less its noise may exceed its detail in quiet blocks.
        bound = 1.5 * blocks.compute_group_medians(compute_fine_detail(window, ADJACENT, 3)).min(1)
        bound *= MAX_QUIET_RATIO ** fraction[is_textured].clip(0, 1)
        if residual_band_count < MIN_REDUNDANT_BAND_COUNT:
            bound = np.minimum(
                bound,
                (1 + fraction[is_textured].clip(0, 1))
                * bound_white_variance(
                    window, mask, NO_FLOOR_CHI_SQUARED / max(1, residual_band_count - 1)
                ),
            )
        fraction[is_textured] = np.minimum(
            fraction[is_textured], bound / model.sigma[is_textured] ** 2
        )
    return fraction.clip(MIN_WHITE_FRACTION, 1)


@lru_cache(4)
def _build_rings(shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """Return the matrix that averages a half spectrum in rings, their sizes, and scene spectra."""
    frequency = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1])).ravel()
    rings = (frequency // 0.06 == np.arange(2, 11)[:, None]).astype("f4")
    rings = rings[rings.any(axis=1)]
    counts = rings.sum(axis=1)
    rings /= counts[:, None]
    power_laws = frequency.clip(0.1) ** -np.linspace(1.5, 6, 10)[:, None]
    blurs = np.exp(-np.square(2 * np.pi * frequency * np.linspace(0.6, 1.4, 5)[:, None]))
    return rings, counts, np.vstack([power_laws, blurs]) @ rings.T


def bound_white_variance(images: Array, mask: Array, zero_tolerance: Array | float) -> Array:
    """Return a lower confidence bound on each image's white noise variance.

    The model of its power spectrum is a white floor, plus a power law or the Gaussian of blurred
    spots, fitted in rings. The bound is the lowest floor whose chi-squared is within 2 of the best.
    The model is never quite right, so the bound is 0 if that is within `zero_tolerance`.
    """
    taper = np.outer(*(np.hanning(size + 2)[1:-1] for size in mask.shape)).astype("f4")
    taper *= blur_images(mask.astype("f4"), 2.0).clip(0.5, 1) * 2 - 1
    power = abs(np.fft.rfft2(images * taper)).reshape(len(images), -1) ** 2 / np.square(taper).sum()
    rings, counts, decays = _build_rings(mask.shape)
    floors = np.r_[np.linspace(0, 0.975, 40), 1 - np.geomspace(0.015, 1e-9, 28), 1][:, None, None]
    models = np.log(floors + (1 - floors) * decays / decays[:, -1:]).reshape(-1, len(rings))
    weights = counts / 3.8 * mask.mean()  # the taper correlates adjacent frequencies
    observed = np.log(power @ rings.T + 1e-30)
    levels = (observed @ weights - (models @ weights)[:, None]) / weights.sum()
    chi_squared = (
        (models**2 @ weights)[:, None]
        - 2 * (models * weights) @ observed.T
        - weights.sum() * levels**2
    )
    # Part of the tolerance is for the model's own error, whose chi-squared grows with the area.
    scale = np.interp(mask.sum(), (0, MODEL_ERROR_PIXEL_COUNT), (SAMPLING_TOLERANCE_FRACTION, 1))
    zero_tolerance = np.maximum(2, scale * zero_tolerance)
    tolerances = np.where(floors[:, 0] > 0, 2, zero_tolerance).repeat(len(decays), axis=0)
    is_plausible = chi_squared <= chi_squared.min(axis=0) + tolerances
    bound = np.where(
        is_plausible, np.exp(levels) * floors.ravel().repeat(len(decays))[:, None], np.inf
    ).min(axis=0)
    # The taper favours the center, so scale the bound to the fine detail of the whole image.
    detail = compute_fine_detail(images, ADJACENT, 2)
    detail_mask = compute_detail_mask(mask, ADJACENT, 2)
    tapered = compute_mean_square(detail, detail_mask * taper[1:-1, 1:-1] ** 2 + 1e-20)
    return np.asarray(bound * compute_mean_square(detail, detail_mask) / tapered)


def estimate_resampled_fraction(
    window: Array, residual: Array, mask: Array, model: FactorModel, lags: Lags
) -> Array:
    """Return the fraction of each resampled band's unshared variance that is noise.

    Differences of pixels that lie beyond `lags` apart keep all the noise, but no smooth scene and
    no lines. The rest of the scene is aliasing, which grows with the scene's activity, so that
    quiet blocks hold less. It is worst in a mosaic camera, each of whose bands has one pixel of the
    area that its noise is spread over.
    """
    distances = lags[0] + (lags[0] > 1), lags[1] + (lags[1] > 1)
    detail = compute_fine_detail(residual, distances, 2)
    energy = compute_mean_square(detail, compute_detail_mask(mask, distances, 2) + 1e-20)
    total = compute_mean_square(residual, mask)
    fine_fraction = energy / total / (1 - MAX_INDEPENDENT_CORRELATION)
    quiet = QuietBlocks.select(apply_spectral_matrix(1 / model.sigma[None], window), mask, lags)
    # A smooth scene makes the residual vary between blocks, and chance makes its detail do so.
    ratio = max(
        np.median(quiet.compute_mean_square(sample_bands(images)) / sample_bands(mean_square))
        for images, mean_square in ((detail, energy), (residual, total))
    )
    mosaic_weight = min(1.0, lags[0] * lags[1] / len(window)) ** 4
    unaliased = min(1.0, ratio / MIN_STATIONARY_RATIO) ** 4 * (
        1 - MOSAIC_ALIASING_FRACTION * mosaic_weight
    )
    return np.asarray(fine_fraction.clip(MIN_WHITE_FRACTION, 1) * unaliased)
