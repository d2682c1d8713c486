"""Kinds of noise, faults and scenes that real cubes have, on synthetic scenes.

Each takes a clean (rows, columns, bands) cube and a generator, and gives the cube as measured and
the truth.
"""

import numpy as np
from scipy import ndimage

SIGMA = 0.02


def add_white_noise(clean, rng):
    return rng.normal(clean, SIGMA), clean


def select_three_bands(clean, rng):
    return add_white_noise(clean[..., :: clean.shape[2] // 3][..., :3], rng)


def simulate_sparse_counts(clean, rng):
    return rng.poisson(clean / 3) * 3.0, clean


def simulate_fading_counts(clean, rng):
    gains = np.geomspace(400, 0.5, clean.shape[2])
    return rng.poisson(clean * gains) / gains, clean


def add_speckle(clean, rng):
    return clean * rng.gamma(5, 0.2, clean.shape), clean


def add_heavy_tailed_noise(clean, rng):
    return clean + SIGMA / 2 * rng.standard_t(1.5, clean.shape), clean


def _select_bands(clean, rng):
    return rng.permutation(clean.shape[2]) < clean.shape[2] // 4


def add_calibrated_impulses(clean, rng):
    is_hit = (rng.random(clean.shape) < 0.3) & _select_bands(clean, rng)
    stuck = np.where(is_hit, rng.integers(0, 2, clean.shape), add_white_noise(clean, rng)[0])
    return stuck + rng.normal(0, 1e-4, clean.shape), clean


def add_dead_detector_pixels(clean, rng):
    is_dead = rng.random(clean.shape[1:]) < 0.005
    return np.where(is_dead, rng.normal(0, 30, clean.shape), add_white_noise(clean, rng)[0]), clean


def add_stripes(clean, rng):
    offsets = rng.normal(0, 0.05, clean.shape[1:]) * _select_bands(clean, rng)
    return add_white_noise(clean, rng)[0] + offsets - offsets.mean(axis=0), clean


def add_partial_stripes(clean, rng):
    noisy, (rows, columns, bands) = add_white_noise(clean, rng)[0], clean.shape
    for column, band in zip(*rng.integers(0, (columns, bands), (60, 2)).T, strict=True):
        noisy[rng.integers(rows // 2) :][: rows // 2, column, band] += rng.choice([-0.15, 0.15])
    return noisy, clean


def add_shared_gains(clean, rng):
    gains = rng.normal(1, 0.03, (clean.shape[1], 1))
    return add_white_noise(clean * gains / gains.mean(), rng)[0], clean


def add_interference(clean, rng):
    row, column, _ = np.indices(clean.shape, sparse=True)
    wave = np.sin(0.9 * row + 0.5 * column + rng.uniform(0, 7, clean.shape[2]))
    return add_white_noise(clean, rng)[0] + 0.03 * wave, clean


def enlarge_noisy_cube(clean, rng):
    small = clean[: len(clean) // 2, : clean.shape[1] // 2]
    return tuple(ndimage.zoom(cube, (2.2, 2.2, 1), order=1) for cube in add_white_noise(small, rng))


def smooth_along_bands(clean, rng):
    noise = ndimage.gaussian_filter1d(rng.normal(size=clean.shape), 1.2, mode="wrap")
    return clean + SIGMA * noise / noise.std(), clean


def generate_many_materials(clean, rng):
    spectra = ndimage.gaussian_filter1d(rng.normal(0.5, 0.3, (16, 16, clean.shape[2])), 1.5)
    return add_white_noise(
        ndimage.zoom(spectra, np.divide(clean.shape, spectra.shape), order=0), rng
    )


def add_crop_rows(clean, rng):
    shade = 0.85 + 0.15 * np.cos(2 * np.pi * np.arange(clean.shape[1]) / 2.7)
    return add_white_noise(clean * shade[:, None], rng)


def add_nodata_and_saturation(clean, rng):
    noisy = add_white_noise(clean, rng)[0].clip(None, np.quantile(clean, 0.995))
    noisy[5:15, 20:33] = noisy[30, :, 3] = np.nan
    noisy[..., 7] = noisy[..., 6]
    return noisy, np.dstack([clean[..., :7], clean[..., 6], clean[..., 8:]])


# With the dB by which the error must fall.
DEGRADATIONS = {
    add_white_noise: 11,
    select_three_bands: 4,
    simulate_sparse_counts: 20,
    simulate_fading_counts: 18,
    add_speckle: 16,
    add_heavy_tailed_noise: 26,
    add_calibrated_impulses: 25,
    add_dead_detector_pixels: 45,
    add_stripes: 14,
    add_partial_stripes: 13,
    add_shared_gains: 6.5,
    add_interference: 13,
    enlarge_noisy_cube: 8,
    smooth_along_bands: 7,
    generate_many_materials: 3.5,
    add_crop_rows: 8.5,
    add_nodata_and_saturation: 8,
}


def compute_gain_db(noisy, result, truth):
    before, after = (np.nanmean((cube - truth) ** 2) for cube in (noisy, result))
    return 10 * np.log10(before / after)
