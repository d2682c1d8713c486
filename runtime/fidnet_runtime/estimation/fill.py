"""Pixels that hold an undeclared fill value, such as the zeros around a mosaic."""

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.estimation.images import compute_box_sum, sample_pixels

FILL_FALSE_ALARM_RATE = 1e-4
MIN_TIE_RATE = 1 / 16  # of adjacent bands; a coarse converter can give this many
MAX_EROSION_PIXELS = 6  # an area of 15 x 15 pixels with one spectrum is fill in any cube


def may_have_fill(images: Array) -> bool:
    """Screen three bands: `find_fill` finds nothing in a cube where this is False."""
    is_uniform = (images == images[0]).all(axis=0)
    return bool((len(images) > 2 and is_uniform.any()) or _find_area_centers(images).any())


def find_fill(images: Array) -> Array:
    """Return the mask of pixels with one value in all (bands, rows, columns), or in a uniform area.

    Sparse counts and enlarged images have such pixels by nature. The other pixels show how often
    values tie by chance, and only what chance cannot explain is fill.
    """
    band_count, centers = len(images), _find_area_centers(images)
    wide_areas = _find_areas(centers, MAX_EROSION_PIXELS)
    others = sample_pixels(~wide_areas & np.isfinite(images[band_count // 2]), 1024)
    if not len(others):
        return wide_areas
    spectra, adjacent = (images.reshape(band_count, -1)[:, others - shift] for shift in (0, 1))
    pair_count, tie_counts = max(band_count - 1, 1), (spectra[1:] == spectra[:-1]).sum(axis=0)
    is_varying = tie_counts < pair_count
    tie_rate = max(float(np.quantile(tie_counts * is_varying, 0.99)) / pair_count, MIN_TIE_RATE)
    is_uniform = (images == images[0]).all(axis=0)
    is_uniform &= tie_rate ** (band_count - 1) < FILL_FALSE_ALARM_RATE
    repeat_rate = float(((spectra == adjacent) & is_varying).mean())
    run_length = 1 / max(1 - repeat_rate, 1 / MAX_EROSION_PIXELS)
    erosion = min(round(2 * run_length - 2), MAX_EROSION_PIXELS)
    return np.asarray(is_uniform | _find_areas(centers, erosion))


def _find_area_centers(images: Array) -> Array:
    """Return the mask of pixels that have the same spectrum as all eight neighbours."""
    centers = np.zeros(images.shape[1:], bool)
    across = (images[..., 1:] == images[..., :-1]).all(axis=0)
    across = across[:, 1:] & across[:, :-1]
    down = (images[:, 1:, 1:-1] == images[:, :-1, 1:-1]).all(axis=0)
    centers[1:-1, 1:-1] = across[:-2] & across[1:-1] & across[2:] & down[1:] & down[:-1]
    return centers


def _find_areas(centers: Array, erosion: int) -> Array:
    """Return the uniform areas that hold a square of 3 + 2 * `erosion` pixels a side."""
    for _ in range(erosion):
        centers = ~compute_box_sum(~centers)
    for _ in range(erosion + 1):
        centers = compute_box_sum(centers)
    return centers
