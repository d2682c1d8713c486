"""Column errors whose spectrum is like the scene's, so that only adjacent columns reveal them.

Those are gain and offset errors that all bands share, and the part of each band's own stripes that
lies along the components. Detectors differ at random from one column to the next, equally in all
rows. A road or a field's edge is an isolated step, and rows of crops have a period.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.statistics import (
    MEDIAN_SQUARE,
    compute_covariance,
    compute_median,
    compute_robust_sigma,
    decompose_symmetric,
)
from fidnet_runtime.core.thresholds import MEMBER_THRESHOLD_SIGMA, PIXEL_THRESHOLD_SIGMA
from fidnet_runtime.estimation.band_stripes import MAX_GAIN_ERROR
from fidnet_runtime.estimation.images import (
    WINDOW_SIDE,
    apply_spectral_matrix,
    blur_images,
    compute_box_sum,
    sample_evenly,
)

MIN_IMAGE_SIDE, RUN_ROW_COUNT, MIN_RUN_COUNT = 24, 8, 12
MIN_VARIANCE_RATIO = (
    2.5  # the same at any width, since adjacent or repeated rows are not independent
)
GAIN_COMPONENT_COUNT, OFFSET_COMPONENT_COUNT = 12, 32  # the strongest, which are examined
MIN_DETECTION_STATISTIC = (
    24.0  # over the root of the column count: the errors' variance over their estimates'
)
MIN_ERROR_VARIANCE = 0.05  # of the noise's in one component; less is not worth correcting
# Of the steps in other components: in their estimates' variances, and of the explained energy.
MAX_UNEXPLAINED_ENERGY, MAX_UNEXPLAINED_FRACTION = 10.0, 0.05
MAX_STRIPE_PERIOD_PIXELS = 16  # in longer periods, steps cannot tell stripes from scene


@dataclass(frozen=True)
class SharedStripes:
    """Each column adds `gains` times the light, and (components, columns) `offsets`.

    `affects_all_bands` says that all bands have the same error. `error_ratio` is the variance that
    the correction leaves, over its own.
    """

    gains: Array
    offsets: Array
    affects_all_bands: bool
    error_ratio: float


def is_above_noise(prior_power: Array, component_count: int) -> bool:
    """Return whether stripes with this power spectrum in each component matter beside the noise."""
    variance = prior_power.mean() * min(component_count, OFFSET_COMPONENT_COUNT)
    return bool(variance > MIN_ERROR_VARIANCE)


def estimate_shared_stripes(
    images: Array, valid_pixel_mask: Array, light: Array, uniform: Array, prior_power: Array
) -> SharedStripes | None:
    """Estimate the errors of component `images` from the steps between columns in smooth areas.

    Args:
        light, uniform: the components of the mean spectrum, and of an offset equal in all bands.
        prior_power: the power spectrum of the stripes that are known to remain in each component.
    """
    row_count, column_count = valid_pixel_mask.shape
    if min(row_count, column_count) < MIN_IMAGE_SIDE:
        return None
    offsets = np.zeros((len(images), column_count))
    # Runs of eight rows, so that steps down the columns stay steps between neighbours.
    run_count = max(MIN_RUN_COUNT, WINDOW_SIDE**2 // (RUN_ROW_COUNT * column_count))
    runs = np.arange(row_count) // RUN_ROW_COUNT
    rows = np.flatnonzero(np.isin(runs, sample_evenly(runs[-1] + 1, run_count)))
    has_prior = is_above_noise(prior_power, len(images))
    images = images[: OFFSET_COMPONENT_COUNT if has_prior else GAIN_COMPONENT_COUNT].take(rows, 1)
    is_pair = (valid_pixel_mask[:, 1:] & valid_pixel_mask[:, :-1])[rows]
    if has_prior:
        weights = is_pair / _estimate_step_variance(images)
        weighted = weights * (steps := np.diff(images))
        steps, errors = _estimate_steps([weighted, weights, weighted * steps], 1)
        # A step far beyond the stripes and the estimates' errors is the edge of a field or a lane.
        variance = 2 * prior_power.mean() + compute_robust_sigma(errors) ** 2
        steps *= np.square(steps) < MEMBER_THRESHOLD_SIGMA**2 * variance
        taper = np.linspace(0, MAX_STRIPE_PERIOD_PIXELS / 2, len(prior_power)).clip(0, 1) ** 2
        offsets[: len(images)] = _integrate_steps(steps, errors, prior_power * taper)
    strongest = np.s_[:GAIN_COMPONENT_COUNT]
    images = images[strongest] - offsets[strongest][:, None].astype("f4")
    gains, uniform_offsets = _estimate_gains_or_offsets(
        images, is_pair, light[strongest], uniform[strongest]
    )
    offsets[strongest] += uniform_offsets
    affects_all_bands = bool(gains.any() or uniform_offsets.any())
    return (
        SharedStripes(gains, offsets, affects_all_bands, 0.15)
        if affects_all_bands or has_prior
        else None
    )


def _estimate_gains_or_offsets(
    images: Array, is_pair: Array, light: Array, uniform: Array
) -> tuple[Array, Array]:
    """Return gains and (components, columns) offsets. Whichever explain less are 0."""
    # Along these axes the scene's steps are uncorrelated, so that each can be weighed alone.
    steps_down = (images[:, 1::4] - images[:, :-1:4]).reshape(len(images), -1)
    rotation = decompose_symmetric(compute_covariance(steps_down))[1].T
    images = apply_spectral_matrix(rotation, images)
    uniform = uniform * np.linalg.norm(light) / (np.linalg.norm(uniform) + 1e-300)
    steps, weights = np.diff(images), is_pair / _estimate_step_variance(images)
    gain_shape, offset_shape = (
        (rotation @ vector).astype("f4")[:, None, None] for vector in (light, uniform)
    )
    gains, gain_fit = _estimate_white_errors(
        steps, images[..., :-1] + steps / 2 + gain_shape, weights
    )
    offsets, offset_fit = _estimate_white_errors(steps, offset_shape, weights)
    return gains * (gain_fit >= offset_fit), np.outer(uniform, offsets * (offset_fit > gain_fit))


def _estimate_step_variance(images: Array) -> Array:
    """Return the variance of each step across, from the steps down, which have no column errors."""
    down = np.square(images[:, 1:] - images[:, :-1])
    down = down[..., 1:] + down[..., :-1]
    padded = np.concatenate([down[:, :1], down, down[:, -1:]], axis=1)
    return np.asarray(compute_box_sum(padded[:, 1:] + padded[:, :-1], (1,)) / 12 + 1)


def _estimate_steps(terms: Sequence[Array], component_count: int) -> tuple[Array, Array]:
    """Return how much of a spectrum each step between columns holds, and a sample of that error.

    Edges in the scene are weighed down.

    Args:
        terms: (estimates, rows, steps) weighted sums over `component_count` components, of the step
            times the spectrum, of the spectrum's square, and of the step's square.
    """
    half = terms[0].shape[1] // 2
    # The upper and the lower half are weighed apart, or they would agree by construction.
    kept = np.empty((2, len(terms[0]), 2 * half, terms[0].shape[2]), "f4")
    for index, side in np.ndindex(len(terms[0]), 2):
        extent = np.s_[-half:] if side else np.s_[:half]
        numerator, weight_sum, energy = (term[index, extent] for term in terms)
        weighted = numerator, weight_sum
        for _ in range(2):
            step = weighted[0].sum(axis=0) / (weighted[1].sum(axis=0) + 1e-20)
            misfit = abs(energy - (2 * numerator - step * weight_sum) * step)
            divisor = np.square(1 + compute_box_sum(misfit, (0,)) / (3 * component_count))
            weighted = numerator / divisor, weight_sum / divisor
        kept[:, index, side * half : (side + 1) * half] = weighted
    # Rows that repeat can make two halves agree, so alternate runs of rows are compared too.
    rows, errors = np.arange(2 * half), []
    for is_first in (rows < half, rows // RUN_ROW_COUNT % 2 == 0):
        split = np.stack([is_first, ~is_first]).astype("f4")
        (first, second), (first_weight, second_weight) = (
            (split @ term).astype(float).swapaxes(0, 1) for term in kept
        )
        total_weight = first_weight + second_weight + 1e-30
        # The difference of the two estimates, scaled to the error of the whole's.
        difference = first * second_weight - second * first_weight
        errors.append(difference / np.sqrt(first_weight * second_weight + 1e-60) / total_weight)
    return (first + second) / total_weight, max(
        errors, key=lambda error: float(np.median(abs(error)))
    )


def _estimate_white_errors(steps: Array, shape: Array, weights: Array) -> tuple[Array, float]:
    """Return errors of `shape` that are independent between columns, and what they explain."""
    pixel_steps, weighted = steps, weights * shape
    pairs = (
        (weighted, steps),
        (weighted, np.broadcast_to(shape, steps.shape)),
        (weights * steps, steps),
    )
    terms = [np.einsum("krc,krc->rc", *pair)[None] for pair in pairs]
    steps, errors = _estimate_steps(terms, len(steps))
    column_count = steps.shape[1] + 1
    # Medians over the columns ignore roads, and medians over the frequencies ignore crops.
    total, null = (
        compute_robust_sigma(np.diff(array)).item() ** 2 / 6 for array in (steps, errors)
    )
    high = np.s_[column_count // 3 :]
    power = abs(_transform_steps(steps)[0, high] / _compute_step_response(column_count)[high]) ** 2
    variance = min(total, compute_median(power).item() / MEDIAN_SQUARE) - null
    is_significant = (
        variance > max(MIN_VARIANCE_RATIO, MIN_DETECTION_STATISTIC / math.sqrt(column_count)) * null
    )
    is_plausible = total < min(MAX_GAIN_ERROR**2, 3 * (variance + null))  # small, and not periodic
    is_relevant = variance * float((shape * shape).sum(axis=0).mean()) > MIN_ERROR_VARIANCE
    if not (is_significant and is_plausible and is_relevant):
        return np.zeros(column_count), 0.0
    # A scene that is the same in every row has steps in its other components too.
    explained, weight_sums = steps.astype("f4") * shape, weights.sum(axis=1) + 1e-20
    inside, outside = (
        np.median((np.square((weights * part).sum(axis=1)) / weight_sums).sum(axis=0))
        for part in (explained, pixel_steps - explained)
    )
    if outside > MAX_UNEXPLAINED_ENERGY * len(weights) + MAX_UNEXPLAINED_FRACTION * inside:
        return np.zeros(column_count), 0.0
    steps = steps * (abs(steps) < PIXEL_THRESHOLD_SIGMA * compute_robust_sigma(steps))
    fit = variance * float((weights * shape * shape).sum(axis=0).mean())
    return _integrate_steps(steps, errors, np.full(column_count + 1, variance))[0], fit


def estimate_typical_power(profiles: Array) -> Array:
    """Return the power spectrum that most of the mirrored (bands, columns) `profiles` have.

    White noise has its variance everywhere. Stripes in a minority of bands give 0: the other bands
    then constrain the scene.
    """
    power = abs(np.fft.rfft(np.hstack([profiles, profiles[:, ::-1]]), norm="ortho")) ** 2
    return np.asarray(np.median(power, axis=0) / MEDIAN_SQUARE)


def _transform_steps(steps: Array) -> Array:
    """Return the Fourier transform of the steps of a mirrored profile."""
    ends = np.zeros((len(steps), 1))
    return np.fft.rfft(np.hstack([steps, ends, -steps[:, ::-1], ends]), norm="ortho")


def _compute_step_response(column_count: int) -> Array:
    """Return what differencing does to each frequency of a mirrored profile."""
    return np.asarray(np.exp(1j * np.pi * np.arange(column_count + 1) / column_count) - 1)


def _integrate_steps(steps: Array, errors: Array, prior_power: Array) -> Array:
    """Return Wiener's estimate of a profile from its steps. Power far above the prior is scene."""
    column_count = steps.shape[1] + 1
    spectrum, response = _transform_steps(steps), _compute_step_response(column_count)
    powers = abs(np.stack([_transform_steps(errors), spectrum])[:, :, None]) ** 2
    noise, total = blur_images(powers, column_count / 24)[:, :, 0]
    total = np.maximum(total / 1.5, prior_power * abs(response) ** 2 + noise) + 1e-30
    mirrored = np.fft.irfft(spectrum * response.conj() * prior_power / total, norm="ortho")
    return mirrored[:, :column_count]
