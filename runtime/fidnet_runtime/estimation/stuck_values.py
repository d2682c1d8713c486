"""Samples that do not follow the scene at all: peaks in a band's histogram, and dead lines."""

import math
from functools import cache

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.statistics import compute_median
from fidnet_runtime.core.thresholds import CONFIRMED_THRESHOLD_SIGMA
from fidnet_runtime.estimation.images import compute_box_sum
from fidnet_runtime.inference.parameters import StuckValues

PEAK_COUNT = 2
MIN_PEAK_FRACTION = 0.01
PEAK_RADII_SIGMA = (1e-4, 0.01, 0.03, 0.1, 0.3)  # in the noise between adjacent pixels
MIN_PEAK_CONTRAST = 2.5  # the favoured codes of an uneven converter stay below it
MIN_NOISE_STEPS = 4  # with coarser steps, every frequent value is a peak
MIN_COMB_RATIO = 0.25  # of a third peak's samples to the second's, if all are a converter's codes
MIN_LINE_LENGTH = 8
MIN_FLICKER_RATIO = 20.0  # photon noise would need a line 400 times as bright as its neighbours


def find_stuck_values(
    spectra: Array, pixel_noise_sigma: Array, is_searched: Array | bool = True
) -> StuckValues:
    """Find up to two values in each band of (bands, pixels) that far more samples take than nearby.

    Clipped noise and saturation form a histogram peak too, and are left out, since they follow the
    adjacent bands. So are the codes of a coarse converter, which give more than two peaks.

    Args:
        is_searched: False for the bands that are known to have none.
    """
    center, radius = np.zeros((2, PEAK_COUNT, len(spectra)))
    ordered, get_brightness = np.sort(spectra, axis=1), cache(lambda: _compute_brightness(spectra))
    for band in np.flatnonzero(_screen_bands(ordered, pixel_noise_sigma) & is_searched):
        noise = float(pixel_noise_sigma[band])
        peaks, others = _split_peaks(ordered[band], noise)
        for slot, members in enumerate(peaks):
            mean = members.mean(dtype=float)
            if not _follows_scene(members, others, spectra[band], get_brightness()[band]):
                distances = [abs(peak.mean() - mean) / 2 for peak in peaks if peak is not members]
                center[slot, band] = mean
                radius[slot, band] = min([_measure_peak_radius(members, others, noise), *distances])
    return StuckValues(center, radius)


def _measure_peak_radius(members: Array, others: Array, noise: float) -> float:
    """Return the distance from a peak beyond which its tail is less dense than other samples.

    The tail is exponential, since a flat field multiplies a stuck value by each column's gain.
    """
    scale, distances = max(members.std() / math.sqrt(2), 1e-4 * noise), abs(others - members.mean())
    density = (np.count_nonzero(distances < noise / 2) + 1) / noise
    return float(scale * math.log(1 + len(members) / (2 * scale * density)))


def _split_peaks(ordered: Array, noise: float) -> tuple[list[Array], Array]:
    """Return the samples of each peak of a sorted band, and the finite samples outside them."""
    others, peaks = ordered[np.isfinite(ordered)], list[Array]()
    gaps = np.diff(others)
    step = float(compute_median(gaps[gaps > 0])[0]) if gaps.any() else np.inf
    while noise >= MIN_NOISE_STEPS * step:
        if (is_member := _find_peak(others.astype(float), noise, step, len(ordered))) is None:
            break
        if len(peaks) == PEAK_COUNT:
            is_comb = is_member.sum() > MIN_COMB_RATIO * min(map(len, peaks))
            # Under dense impulses the inliers form a third peak, but a wider one.
            is_comb &= others[is_member].std() <= 3 * max(peak.std() for peak in peaks) + step
            return [] if is_comb else peaks, others
        peaks.append(others[is_member])
        others = others[~is_member]
    return peaks, others


def _screen_bands(ordered: Array, pixel_noise_sigma: Array) -> Array:
    """Return the bands in which a few percent of the samples lie far closer than the next ones."""
    is_candidate = np.zeros(len(ordered), bool)
    for fraction in (0.7 * MIN_PEAK_FRACTION, 3 * MIN_PEAK_FRACTION):
        widths = np.diff(ordered[:, :: max(8, int(fraction * ordered.shape[1]))], axis=1)
        # Noise alone spreads this fraction over at least 2.5 times as many sigmas.
        is_candidate |= (widths < 0.6 * fraction * pixel_noise_sigma[:, None]).any(axis=1)
    widths = np.diff(ordered[:, :: max(8, ordered.shape[1] // 64)], axis=1)
    if not widths.size:
        return is_candidate
    return is_candidate | (widths < 0.3 * compute_median(np.nan_to_num(widths))).any(axis=1)


def _find_peak(values: Array, noise: float, step: float, pixel_count: int) -> Array | None:
    """Return the mask of the most significant peak among sorted `values`, if there is one."""
    if len(values) < MIN_LINE_LENGTH:
        return None
    probes = values[:: max(1, len(values) // 128), None]
    radii = np.maximum(noise * np.array(PEAK_RADII_SIGMA), 0.51 * step * (step > 1e-2 * noise))
    flanks = np.maximum(radii, 0.15 * noise)
    bounds = np.array([-radii - 2 * flanks, -radii, radii, radii + 2 * flanks])
    # The search is fastest if its keys ascend.
    edges = np.searchsorted(values, probes.T + bounds[..., None]).swapaxes(1, 2)
    below, inside, above = np.diff(edges, axis=0)
    background = (np.maximum(below, above) + 1) * radii / flanks
    excess = inside - MIN_PEAK_CONTRAST * background - CONFIRMED_THRESHOLD_SIGMA * np.sqrt(inside)
    # Under dense impulses the inliers form a wide peak too, so narrow ones are preferred.
    scores = excess * (inside > MIN_PEAK_FRACTION * pixel_count) * (1 - 1.5 * radii / noise)
    probe, radius = np.unravel_index(scores.argmax(), scores.shape)
    return abs(values - probes[probe]) <= 1.3 * radii[radius] if scores.max() > 0 else None


def _follows_scene(members: Array, others: Array, samples: Array, brightness: Array) -> bool:
    """Return whether a peak is clipping or saturation. `members` and `others` are sorted."""
    is_member = (members[0] <= samples) & (samples <= members[-1])
    if min(len(members), len(samples) - len(members), len(others)) < MIN_LINE_LENGTH:
        return True
    # A peak that holds most pixels has nearly the mean of all, but the rest then differ from it.
    bias = max(abs(brightness[mask].mean()) for mask in (is_member, ~is_member))
    bias -= 3 / math.sqrt(min(len(members), len(samples) - len(members)))
    is_extreme = members[0] < others[0] or members[-1] > others[-1]
    adjacent_count = np.count_nonzero(abs(others - members.mean()) < others.std() / 2)
    if not is_extreme or adjacent_count < 0.15 * min(len(members), len(others)):
        return bool(bias > 0.5)
    # The peak is shaped like clipping. In a band that follows the others, that shows as a bias.
    is_other = np.isin(samples, others)
    first, second = samples[is_other].clip(-1, 1), brightness[is_other]
    covariance = np.mean((first - first.mean()) * second)
    return bool(bias > 0.1 or covariance <= 0.6 * first.std() * second.std())


def _compute_brightness(spectra: Array) -> Array:
    """Return the standardized mean of the six bands around each one."""
    clipped = np.nan_to_num(spectra).clip(-1, 1)
    padded = np.pad(clipped, [(3, 3), (0, 0)])
    sums = sum(padded[shift : shift + len(spectra)] for shift in range(7)) - clipped
    sums -= sums.mean(axis=1, keepdims=True)
    return np.asarray(sums / (sums.std(axis=1, keepdims=True) + 1e-20))


def find_flat_lines(samples: Array, pixel_noise_sigma: Array) -> Array:
    """Return the (lines, bands) mask of dead lines, from (samples, lines, bands) along them.

    A dead line has no noise, where the lines six pixels to either side have. Flatness that is
    common in its band is sparse counts, and flatness in a third of the bands is saturation or fill.
    """
    spans = np.fmax.reduce(samples) - np.fmin.reduce(samples)
    if not (is_flat := spans < pixel_noise_sigma / 2).any():
        return np.asarray(is_flat)
    is_flat &= np.isfinite(samples).sum(axis=0) >= MIN_LINE_LENGTH
    is_flat &= is_flat.mean(axis=1, keepdims=True) < 1 / 3
    is_flat &= spans < 0.1 * np.fmin(np.roll(spans, 6, axis=0), np.roll(spans, -6, axis=0))
    # In a shadow, all bands of a line vary little.
    relative_spans = np.nan_to_num(spans / (pixel_noise_sigma + 1e-44))
    is_flat &= relative_spans < 0.1 * compute_median(relative_spans, 1)
    # Adjacent bands that are flat at their maximum are saturated.
    is_clipped = is_flat & (np.fmin.reduce(samples) >= np.fmax.reduce(samples, axis=(0, 1)))
    is_flat &= ~(is_clipped & (compute_box_sum(1 * is_clipped, (1,)) > 1))
    lines, bands = np.nonzero(is_flat)
    step = max(1, samples.shape[1] // 32)
    others = samples[:, ::step][..., bands]
    has_same_value = others == np.fmin.reduce(samples[:, lines, bands])
    is_flat[lines, bands] = has_same_value.mean(axis=(0, 1)) < 0.25
    return np.asarray(is_flat)


def find_noisy_lines(samples: Array, pixel_noise_sigma: Array) -> Array:
    """Return the (lines, bands) mask of flickering lines, from (samples, lines, bands) along them.

    In each third of such a line, the steps far exceed those along both adjacent lines. A thin
    feature of the scene would show in an adjacent band too.
    """
    sample_count, line_count, band_count = samples.shape
    if sample_count < MIN_LINE_LENGTH or min(line_count, band_count) < 3:
        return np.zeros(samples.shape[1:], bool)
    thirds = np.array(
        [abs(np.diff(run, axis=0)).mean(axis=0) for run in np.array_split(samples, 3)]
    )
    padded = np.pad(thirds.mean(axis=0), [(1, 1), (0, 0)], "reflect")
    expected = np.fmax(np.fmax(padded[2:], padded[:-2]), pixel_noise_sigma) + 1e-44
    ratios = np.nan_to_num(thirds.min(axis=0) / expected)
    padded = np.pad(ratios, [(0, 0), (1, 1)], "reflect")
    adjacent = np.maximum(padded[:, 2:], padded[:, :-2])
    return np.asarray(ratios > MIN_FLICKER_RATIO * adjacent.clip(1))
