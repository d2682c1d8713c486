"""Stripes at any angle that many bands share, and interference waves.

The factor model takes them for scene. Among the components, they show as a mix that is constant
along parallel lines, with a spectrum that light does not have.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.statistics import compute_covariance, decompose_symmetric
from fidnet_runtime.estimation.factors import (
    MIN_SCENE_COHERENCE,
    compute_coherence,
    compute_ridge_residual,
)
from fidnet_runtime.estimation.images import (
    apply_spectral_matrix,
    blur_images,
    compute_box_sum,
    find_most_valid_window,
)
from fidnet_runtime.estimation.noise import DETAIL_CORRELATION_AREA
from fidnet_runtime.estimation.parallel_lines import (
    MAX_AXIAL_DRIFT_PIXELS,
    ParallelLines,
    rank_angles,
    refine_angle,
)
from fidnet_runtime.estimation.shared_stripes import MIN_IMAGE_SIDE, OFFSET_COMPONENT_COUNT

DETAIL_SIGMA_PIXELS = 3.0  # most of a scene's energy is broader, and fills broader lines by chance
MIN_COMPONENT_VARIANCE = 1e-3  # the noise's is 1
MIN_STRIPE_FRACTION = 0.5  # of a mix's detail that its lines must hold; half of it is examined
# Of their energy. A sensor's stripes vary less along their length; the faint ones that remain after
# a first pass are mixed with more of the scene.
MAX_MODULATION, MAX_REMAINDER_MODULATION = 0.04, 0.1
# Fractions of the lines' energy that two roads could hold. Above the first they are roads. Above
# the second they are too, unless they show in fewer bands than any material would.
STRONG_ROAD_FRACTION, WEAK_ROAD_FRACTION = 0.9, 0.4
ROAD_WIDTH_PIXELS = 6
# Squared steps between lines. Their mean over the variance is 2 for independent lines, 1 for lanes
# of three, and 0.25 for a wave of 12. Their lower half's mean over the whole's is 0.14 if Gaussian.
MAX_LANE_STEP_ENERGY, MAX_SMOOTH_STEP_ENERGY, MAX_LANE_FLAT_ENERGY = 1.3, 0.25, 0.05
MAX_LANE_SLANT_RADIANS = 0.1
MIN_UNAFFECTED_BAND_COUNT = 4
MAX_STRIPE_SIGMA_PIXELS = 24.0  # what is broader may be a gradient in the scene
MAX_GAP_FRACTION = 0.05  # of the bands
MIN_OFFSET_RATIO = 3.0  # of a mix's variance between lines, over what the scene would give it


@dataclass(frozen=True)
class ObliqueStripes:
    """The stripes are `spectra @ images` in the whitened cube.

    `angle` is in degrees from the rows, clockwise on screen, and `bands` is where they show.
    """

    angle: float
    spectra: Array
    images: Array
    bands: Array


def find_oblique_stripes(
    images: Array, valid_pixel_mask: Array, basis: Array, unit: Array, light: Array
) -> list[ObliqueStripes]:
    """Find up to three families of the sensor's stripes in component `images`, clearest first.

    Args:
        basis: (bands, components).
        unit: the size of each whitened band's unit, in that of the cube.
        light: the whitened mean spectrum.
    """
    patterns: list[ObliqueStripes] = []
    if min(valid_pixel_mask.shape) < MIN_IMAGE_SIDE or len(basis) <= MIN_UNAFFECTED_BAND_COUNT:
        return patterns
    for _ in range(3):
        whitened = None
        for angle in _find_angles(images, valid_pixel_mask):
            whitened = whitened or _whiten_detail(images, valid_pixel_mask)
            lines = ParallelLines.create(angle, valid_pixel_mask)
            if pattern := _fit_pattern(
                lines, images, whitened, valid_pixel_mask, basis, unit, light
            ):
                break
        else:
            break
        patterns.append(pattern)
        images = images - apply_spectral_matrix(basis.T @ pattern.spectra, pattern.images)
        if remainder := _fit_remainder(pattern, lines, images, valid_pixel_mask, basis):
            patterns.append(remainder)
            images -= apply_spectral_matrix(basis.T @ remainder.spectra, remainder.images)
        if offsets := _fit_line_offsets(pattern, lines, images, valid_pixel_mask, basis):
            patterns.append(offsets)
            images -= apply_spectral_matrix(basis.T @ offsets.spectra, offsets.images)
    return patterns


def _fit_remainder(
    pattern: ObliqueStripes, lines: ParallelLines, images: Array, mask: Array, basis: Array
) -> ObliqueStripes | None:
    """Return fainter stripes on the lines and in the bands of `pattern`, which need no proof."""
    detail, whitening = _whiten_detail(images, mask)
    mixes = _find_steady_mixes(detail, whitening, lines, MAX_REMAINDER_MODULATION)
    if not len(mixes) or not len(filters := _design_filters(images, mixes, whitening, lines)):
        return None
    stripes, _, spectra = _extract_stripes(filters, lines, images, mask, basis)
    spectra *= np.isin(np.arange(len(spectra)), pattern.bands)[:, None]
    return replace(pattern, spectra=spectra, images=stripes)


def _fit_line_offsets(
    pattern: ObliqueStripes, lines: ParallelLines, images: Array, mask: Array, basis: Array
) -> ObliqueStripes | None:
    """Return the offsets of the lines of `pattern` that its unaffected bands do not predict."""
    # Bright bands hide the stripes, so a short gap between affected bands is affected too.
    distances = np.arange(len(basis))[:, None] - pattern.bands
    below, above = (np.where(side >= 0, side, np.inf).min(1) for side in (distances, -distances))
    is_affected = below + above <= max(1, MAX_GAP_FRACTION * len(basis))
    if np.count_nonzero(~is_affected) < MIN_UNAFFECTED_BAND_COUNT:
        return None
    scene = images - lines.expand_profiles(lines.compute_profiles(images))
    covariance = compute_covariance(scene.reshape(len(images), -1) * lines.weights)
    information = basis[~is_affected].T @ basis[~is_affected]
    unpredicted = np.linalg.inv(covariance @ information + np.eye(len(images)))
    residual = apply_spectral_matrix(unpredicted, images)
    profiles = lines.compute_profiles(residual)
    harmonics = lines.estimate_modulation(residual - lines.expand_profiles(profiles), 2)
    profiles -= lines.smooth_profiles(profiles, MAX_STRIPE_SIGMA_PIXELS)
    # What varies along the lines shows how much scene a line's mean has by chance.
    null = np.mean([lines.compute_products(harmonic) for harmonic in harmonics], axis=0)
    values, vectors = decompose_symmetric(null)
    whitening = (vectors / np.sqrt(values.clip(MIN_COMPONENT_VARIANCE))).T
    ratios, mixes = decompose_symmetric(lines.compute_products(whitening @ profiles))
    if not (is_significant := ratios > MIN_OFFSET_RATIO).any():
        return None
    mixes, gains = mixes[:, is_significant], 1 - MIN_OFFSET_RATIO / ratios[is_significant]
    spectra = basis @ np.linalg.solve(whitening, mixes * gains) * is_affected[:, None]
    offsets = lines.expand_profiles(mixes.T @ whitening @ profiles) * mask
    return ObliqueStripes(pattern.angle, spectra, offsets, np.flatnonzero(is_affected))


def _fit_pattern(
    lines: ParallelLines,
    images: Array,
    whitened: tuple[Array, Array],
    mask: Array,
    basis: Array,
    unit: Array,
    light: Array,
) -> ObliqueStripes | None:
    detail, whitening = whitened
    mixes = _find_steady_mixes(detail, whitening, lines, MAX_MODULATION)
    contrast = np.linalg.norm(basis @ np.linalg.inv(whitening), axis=1) + 1e-30
    # The scene can have lines at the same angle, and then only the purest mix is the sensor's.
    for selected in (mixes, mixes[:1])[: len(mixes)]:
        if not len(filters := _design_filters(images, selected, whitening, lines)):
            continue
        stripes, observed, spectra = _extract_stripes(filters, lines, images, mask, basis)
        profiles = lines.compute_profiles(stripes)
        # A scene hardly matches a pure wave by chance, so crops that show faintly are not absent.
        tested_spectra = observed if _is_single_wave(profiles) else spectra
        covariance = compute_covariance(stripes.reshape(len(stripes), -1))
        strengths = (
            np.sqrt(np.sum(tested_spectra @ covariance * tested_spectra, axis=1).clip(0)) / contrast
        )
        is_affected, energy = strengths > 0.05 * strengths.max(), np.square(observed).sum()
        is_significant = np.square(spectra).sum() > 0.15 * energy
        is_shadow = np.square(light @ observed).sum() > 0.9 * (light @ light) * energy
        road_fraction = _compute_road_fraction(selected @ lines.compute_profiles(detail), lines)
        is_road = road_fraction > WEAK_ROAD_FRACTION and is_affected.mean() > 1 / 3
        is_unlike_light = _is_unlike_light(spectra * unit[:, None], is_affected)
        is_scene = is_shadow or is_road or _are_lanes(profiles, lines)
        if is_significant and is_unlike_light and not is_scene:
            angle = (math.degrees(lines.angle) + 89) % 180 - 89
            return ObliqueStripes(angle, spectra, stripes, np.flatnonzero(is_affected))
    return None


def _is_single_wave(profiles: Array) -> bool:
    power = np.square(abs(np.fft.rfft(profiles))).sum(axis=0)
    return bool(compute_box_sum(power, (0,)).max() > MIN_STRIPE_FRACTION * power.sum())


def _are_lanes(profiles: Array, lines: ParallelLines) -> bool:
    """Return whether the lines are strips of a material: flat with few edges, or along an axis.

    Along an axis, only lines that are independent of one another are certain to be the sensor's.
    """
    is_long = lines.counts > np.median(lines.counts) / 2
    profiles, lag = profiles[:, is_long], lines.lines_per_pixel
    steps = np.sort(np.square(profiles[:, lag:] - profiles[:, :-lag]).sum(axis=0))
    step_energy = steps.mean() / profiles.var(axis=1).sum()
    if lines.drift <= MAX_AXIAL_DRIFT_PIXELS:
        return bool(step_energy < MAX_LANE_STEP_ENERGY or _is_single_wave(profiles))
    if steps[: len(steps) // 2].mean() < MAX_LANE_FLAT_ENERGY * steps.mean():
        return bool(step_energy < MAX_LANE_STEP_ENERGY)
    is_near_axis = abs(math.sin(2 * lines.angle)) < 2 * MAX_LANE_SLANT_RADIANS
    return bool(is_near_axis and step_energy < MAX_SMOOTH_STEP_ENERGY)


def _extract_detail(images: Array, mask: Array) -> Array:
    return np.asarray((images - blur_images(images, DETAIL_SIGMA_PIXELS)) * mask)


def _whiten_detail(images: Array, mask: Array) -> tuple[Array, Array]:
    """Return the detail as uncorrelated images of unit variance, and the matrix that mixes them."""
    pixels = _extract_detail(images, mask).reshape(len(images), -1)
    values, vectors = decompose_symmetric(pixels @ pixels.T / (mask.sum() + 1e-6))
    whitening = (vectors / np.sqrt(values.clip(max(MIN_COMPONENT_VARIANCE, 1e-6 * values[0])))).T
    return apply_spectral_matrix(whitening, pixels).reshape(images.shape), whitening


def _find_angles(images: Array, mask: Array) -> Iterator[float]:
    """Yield up to two angles, found roughly in one window and then exactly in the whole section."""
    (rows, columns), strongest = find_most_valid_window(mask), images[:OFFSET_COMPONENT_COUNT]
    detail, whitening = _whiten_detail(strongest[:, rows, columns], mask[rows, columns])
    for fraction, angle, mix in itertools.islice(rank_angles(detail), 2):
        if fraction > MIN_STRIPE_FRACTION / 2:
            image = _extract_detail(apply_spectral_matrix(mix[None] @ whitening, strongest), mask)
            yield refine_angle(image, mask, angle, 2 / min(detail.shape[1:]))


def _find_steady_mixes(
    detail: Array, whitening: Array, lines: ParallelLines, max_modulation: float
) -> Array:
    """Return the mixes of the detail that are many stripes, each constant along its length."""
    null_fraction = min(0.9, np.count_nonzero(lines.counts) / lines.counts.sum())
    # The largest fraction that a mix of so many images has by chance (Wachter, 1980).
    image_fraction = min(1, DETAIL_CORRELATION_AREA * len(detail) / lines.counts.sum())
    root_sum = math.asin(null_fraction**0.5) + math.asin(image_fraction**0.5)
    null_edge = math.sin(min(root_sum, math.pi / 2)) ** 2
    fractions, vectors = decompose_symmetric(lines.compute_products(lines.compute_profiles(detail)))
    mixes = vectors.T[fractions - null_edge > MIN_STRIPE_FRACTION * (1 - null_edge)]
    if not len(mixes):
        return mixes
    stripes = apply_spectral_matrix(mixes, detail)
    profiles = lines.compute_profiles(stripes)
    harmonics = lines.estimate_modulation(stripes - lines.expand_profiles(profiles), 2)
    modulation = lines.compute_mean(np.mean(np.square(harmonics), axis=0))
    modulation -= null_fraction * np.square(mixes @ whitening).sum(axis=1, keepdims=True)
    is_steady = (modulation < max_modulation * lines.compute_mean(profiles**2))[:, 0]
    if lines.drift < 4:  # each thin line is then a few short runs, so test the energy instead
        harmonics = lines.estimate_modulation(stripes * stripes, 2)
        is_steady &= (
            np.sum([lines.compute_mean(profile) ** 2 for profile in harmonics], axis=0)[:, 0] < 0.05
        )
    are_many = _compute_road_fraction(profiles[is_steady], lines) < STRONG_ROAD_FRACTION
    return np.asarray(mixes[is_steady & is_steady[0] & are_many])


def _compute_road_fraction(profiles: Array, lines: ParallelLines) -> float:
    """Return the largest fraction of the profiles' energy that two roads could hold."""
    energy = np.square(profiles).sum(axis=0) * lines.counts
    remaining, width = energy.copy(), ROAD_WIDTH_PIXELS * lines.lines_per_pixel
    for _ in range(2):
        last = np.convolve(remaining, np.ones(width)).argmax()
        remaining[max(0, last - width + 1) : last + 1] = 0
    return float(1 - remaining.sum() / (energy.sum() + 1e-30))


def _design_filters(images: Array, mixes: Array, whitening: Array, lines: ParallelLines) -> Array:
    """Return mixes of the components that pass these stripes, and the least of the scene."""
    profiles = lines.compute_profiles(images)
    stripes = mixes @ whitening @ profiles
    fine = stripes - lines.smooth_profiles(stripes, DETAIL_SIGMA_PIXELS)
    values, vectors = decompose_symmetric(lines.compute_products(fine))
    loadings = np.linalg.solve(whitening, mixes.T) @ (vectors * np.sqrt(values.clip(1e-9)))
    scene = (images - lines.expand_profiles(profiles)).reshape(len(images), -1) * lines.weights
    covariance = compute_covariance(scene) + MIN_COMPONENT_VARIANCE * np.eye(len(scene))
    filters = np.linalg.solve(covariance, loadings).T
    contrasts, rotation = decompose_symmetric(filters @ loadings)
    is_significant = contrasts > MIN_STRIPE_FRACTION  # fainter stripes would take scene with them
    return np.asarray(rotation.T[is_significant] @ filters / contrasts[is_significant, None])


def _extract_stripes(
    filters: Array, lines: ParallelLines, images: Array, mask: Array, basis: Array
) -> tuple[Array, Array, Array]:
    """Return the images of the stripes that `filters` pass, and both of `_estimate_spectra`."""
    filtered, variance = apply_spectral_matrix(filters, images), np.square(filters).sum(axis=1)
    straight, displaced = _separate_stripes(filtered, lines, variance)
    stripes = (straight + displaced) * mask
    detail = _extract_detail(_extract_detail(straight, mask), mask)
    return stripes, *_estimate_spectra(images, stripes, detail, basis)


def _separate_stripes(images: Array, lines: ParallelLines, variance: Array) -> tuple[Array, Array]:
    """Return the straight stripes in images with noise of `variance`, and what resampling moved."""
    mean, smooth = lines.compute_mean, lines.smooth_profiles
    profiles = lines.compute_profiles(images)
    residual = images - lines.expand_profiles(profiles)
    # Resampling moves a scan line by about 0.6 pixels, which leaves a residual where it is steep.
    steepness = (smooth(profiles**2, 0.6) - smooth(profiles, 0.6) ** 2).clip(0)
    energy, centered = lines.compute_profiles(residual * residual), steepness - mean(steepness)
    slope = mean(centered * energy) / (mean(centered**2) + 1e-30)
    displaced = slope.clip(0, 1.5) * steepness
    background = np.maximum(mean(energy - displaced), variance[:, None])
    # A scene is as broad along the lines as across them, and broader than any stripes are.
    sigma = 1.3 * DETAIL_SIGMA_PIXELS
    broad = smooth(profiles, sigma)
    middle_energy = mean((smooth(profiles, sigma / 2) - broad) ** 2)
    broad -= mean(broad)
    harmonics = lines.estimate_modulation(residual, 1)
    null_energy = mean(np.mean([smooth(profile, sigma) ** 2 for profile in harmonics], axis=0))
    broad_energy = mean(broad**2) + 1e-30
    stripe_fraction = np.minimum(1 - null_energy / broad_energy, 8 * middle_energy / broad_energy)
    profiles -= broad * (1 - stripe_fraction.clip(0, 1))
    profiles -= np.median(profiles[:, lines.counts > 0], axis=1, keepdims=True)
    fraction = lines.expand_profiles(displaced / (displaced + background))
    return lines.expand_profiles(profiles), residual * fraction


def _estimate_spectra(
    images: Array, stripes: Array, detail: Array, basis: Array
) -> tuple[Array, Array]:
    """Return the stripes' whitened spectra: as observed, and less any spurious scene."""

    def compute_products(first: Array, second: Array) -> Array:
        return np.asarray(first.reshape(len(first), -1) @ second.reshape(len(second), -1).T, float)

    gram_matrix = compute_products(stripes, detail)
    loadings = compute_products(images, detail) @ np.linalg.pinv(gram_matrix)
    # Surrogates at the adjacent spatial frequencies match the scene just as well, and are absent.
    down, across = (2 * math.pi * np.arange(size, dtype="f4") / size for size in detail.shape[1:])
    shifts = [shift for shift in itertools.product(range(3), range(-2, 3)) if shift > (0, 0)]
    phases = np.stack([rows * down[:, None] + columns * across for rows, columns in shifts])
    surrogates = detail[0] * np.concatenate([np.cos(phases), np.sin(phases)])
    null = compute_products(images, surrogates) - loadings @ compute_products(stripes, surrogates)
    # A scene's spatial spectrum is uneven, so the surrogates underestimate it by up to half.
    null = 2 * basis @ null / math.sqrt(len(shifts)) / gram_matrix[0, 0]
    spectra = observed = basis @ loadings
    for _ in range(6):  # each band's prior follows the estimates around it, so clean ones end at 0
        prior = compute_box_sum(np.square(spectra).mean(axis=1, keepdims=True), (0, 0)) / 9
        spectra = compute_ridge_residual(observed, null, prior + 1e-12)
    return observed, spectra


def _is_unlike_light(spectra: Array, is_affected: Array) -> bool:
    """Return whether stripes are absent from many bands, or differ from each band to the next."""
    weights, band_count = np.square(spectra).sum(axis=0) + 1e-300, len(is_affected)
    roughness = 1 - np.average(compute_coherence(spectra), weights=weights)
    is_absent = np.count_nonzero(~is_affected) >= max(MIN_UNAFFECTED_BAND_COUNT, band_count / 3)
    min_roughness = max(1 - MIN_SCENE_COHERENCE, MIN_UNAFFECTED_BAND_COUNT / band_count)
    return bool(is_absent or roughness > min_roughness)
