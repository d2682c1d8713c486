"""Ordinary scenes that a denoiser can damage.

Each `make_*` function returns the noisy cube and the truth, as (rows, columns, bands).
"""

import numpy as np
from numpy.random import Generator
from scipy import interpolate, ndimage

from fidnet_runtime.core.arrays import Array

Pair = tuple[Array, Array]

SIZE, BAND_COUNT = 96, 60


def generate_spectra(rng: Generator, spectrum_count: int, band_count: int) -> Array:
    """Return (spectrum_count, band_count) smooth spectra in the range 0.1 to 0.9."""
    values = ndimage.gaussian_filter1d(
        rng.normal(size=(spectrum_count, band_count + 40)), max(band_count / 15, 0.5), axis=1
    )[:, 20:-20]
    if band_count < 5:
        return rng.uniform(0.1, 0.9, (spectrum_count, band_count))
    values -= values.min(axis=1, keepdims=True)
    return np.asarray(0.1 + 0.8 * values / values.max(axis=1, keepdims=True))


def generate_field(rng: Generator, rows: int, columns: int, exponent: float = 1.5) -> Array:
    """Return a unit-variance random field whose amplitude spectrum is frequency ** -exponent."""
    height, width = max(rows, 32), max(columns, 32)
    frequency = np.hypot(*np.meshgrid(np.fft.fftfreq(height), np.fft.fftfreq(width), indexing="ij"))
    frequency[0, 0] = np.inf
    field = np.fft.ifft2(np.fft.fft2(rng.normal(size=(height, width))) / frequency**exponent).real
    return (field / field.std())[:rows, :columns]


def generate_scene(
    rng: Generator,
    rows: int = SIZE,
    columns: int = SIZE,
    band_count: int = BAND_COUNT,
    material_count: int = 6,
) -> Array:
    """Return a noise-free linear mixture of material_count spectra with shading."""
    logits = np.stack([generate_field(rng, rows, columns) for _ in range(material_count)], -1)
    abundances = np.exp(2 * logits)
    abundances /= abundances.sum(-1, keepdims=True)
    shading = 1 + 0.08 * generate_field(rng, rows, columns, 1.0)[..., None]
    return np.asarray(shading * abundances @ generate_spectra(rng, material_count, band_count))


def generate_peak(band_count: int, center: float | Array, width: float | Array) -> Array:
    return np.asarray(np.exp(-0.5 * ((np.arange(band_count) - center) / width) ** 2))


def add_noise(rng: Generator, truth: Array, sigma: float | Array = 0.02) -> Pair:
    return truth + sigma * rng.normal(size=truth.shape), truth


def add_shot_noise(rng: Generator, truth: Array, read_sigma: float = 0.0) -> Pair:
    return rng.poisson(truth) + read_sigma * rng.normal(size=truth.shape), truth


def generate_grid(rows: int, columns: int) -> tuple[Array, ...]:
    return np.meshgrid(np.arange(rows), np.arange(columns), indexing="ij")


def append_band(noisy: Array, truth: Array, band: Array) -> Pair:
    return np.dstack([noisy, band]), np.dstack([truth, band])


def make_baseline(rng: Generator) -> Pair:
    return add_noise(rng, generate_scene(rng))


# Noise-free input.
def make_noise_free_mixture(rng: Generator) -> Pair:
    return add_noise(rng, generate_scene(rng), 0)


def make_noise_free_piecewise_constant(rng: Generator) -> Pair:
    labels = np.kron(rng.integers(0, 12, (12, 12)), np.ones((8, 8), int))
    return add_noise(rng, generate_spectra(rng, 12, BAND_COUNT)[labels], 0)


def make_noise_free_three_bands(rng: Generator) -> Pair:
    return add_noise(rng, generate_scene(rng, band_count=3), 0)


def make_noise_free_single_band(rng: Generator) -> Pair:
    return add_noise(rng, generate_scene(rng, band_count=1), 0)


def make_quantized_only(rng: Generator) -> Pair:
    truth = 40 * generate_scene(rng)
    return truth.round(), truth


# Small and thin input.
def make_tiny_4x4(rng: Generator) -> Pair:
    return add_noise(rng, generate_scene(rng)[::24, ::24])


def make_tiny_8x8_200_bands(rng: Generator) -> Pair:
    return add_noise(rng, generate_scene(rng, band_count=200)[::12, ::12], 0.003)


def make_single_row(rng: Generator) -> Pair:
    return add_noise(rng, generate_scene(rng, 1, 400))


def make_single_column(rng: Generator) -> Pair:
    return add_noise(rng, generate_scene(rng, 400, 1))


def make_three_rows(rng: Generator) -> Pair:
    return add_noise(rng, generate_scene(rng, 3, 300), 0.005)


def make_unordered_spectra(rng: Generator) -> Pair:
    truth = rng.permutation(generate_scene(rng, 40, 40).reshape(-1, BAND_COUNT))
    return add_noise(rng, truth.reshape(40, 40, BAND_COUNT), 0.005)


def make_one_band(rng: Generator) -> Pair:
    return add_noise(rng, generate_scene(rng, band_count=1), 0.005)


def make_three_bands(rng: Generator) -> Pair:
    return add_noise(rng, generate_scene(rng, band_count=3), 0.005)


def make_four_bands(rng: Generator) -> Pair:
    return add_noise(rng, generate_scene(rng, band_count=4), 0.005)


# High dynamic range.
def make_sun_glint(rng: Generator) -> Pair:
    truth = 500 * generate_scene(rng)
    glint = (rng.random((SIZE, SIZE)) < 0.01) * rng.lognormal(8, 1.5, (SIZE, SIZE))
    return add_shot_noise(rng, truth + glint[..., None] * np.linspace(1, 0.6, BAND_COUNT), 3)


def make_fire(rng: Generator) -> Pair:
    truth = 2000 * generate_scene(rng)
    wavelength = np.linspace(0.4, 2.5, BAND_COUNT)
    for row, column in rng.integers(5, SIZE - 5, (12, 2)):
        radiance = wavelength**-5 / np.expm1(14388 / wavelength / rng.uniform(600, 1200))
        truth[row, column] += rng.uniform(3e3, 3e4) * radiance / radiance.max()
    return add_shot_noise(rng, truth, 5)


def make_fire_multispectral(rng: Generator) -> Pair:
    """Seven bands; 2 x 2 pixel fires raise the last band and, by 15% as much, the one before."""
    truth = generate_scene(rng, band_count=7)
    for row, column in rng.integers(5, SIZE - 5, (8, 2)):
        truth[row : row + 2, column : column + 2, -2:] += rng.uniform(0.5, 3) * np.array([0.15, 1])
    return add_noise(rng, truth, 0.005)


def make_star_field(rng: Generator) -> Pair:
    truth = np.zeros((SIZE, SIZE, BAND_COUNT))
    for (row, column), spectrum in zip(
        rng.integers(3, SIZE - 3, (40, 2)), generate_spectra(rng, 40, BAND_COUNT), strict=False
    ):
        truth[row, column] += rng.lognormal(8, 2) * spectrum
    return add_shot_noise(rng, 50 + ndimage.gaussian_filter(truth, (1, 1, 0)), 3)


def make_emission_line_sources(rng: Generator) -> Pair:
    """Ten sources with a PSF sigma of 1.2 pixels, each in its own single band, at 30 sigma."""
    truth = np.zeros((SIZE, SIZE, BAND_COUNT))
    for row, column in rng.integers(6, SIZE - 6, (10, 2)):
        truth[row, column, rng.integers(BAND_COUNT)] = 1
    truth = ndimage.gaussian_filter(truth, (1.2, 1.2, 0))
    return add_noise(rng, generate_scene(rng) + 0.6 * truth / truth.max())


def make_night_lights(rng: Generator) -> Pair:
    """Single-pixel lamps that share one emission line with a sigma of 0.6 bands."""
    truth = 20 * generate_scene(rng)
    lamps = (rng.random((SIZE, SIZE)) < 0.01) * rng.uniform(200, 3000, (SIZE, SIZE))
    return add_shot_noise(rng, truth + lamps[..., None] * generate_peak(BAND_COUNT, 22, 0.6), 3)


# Patterns aligned with the axes.
def make_text(rng: Generator) -> Pair:
    glyphs = rng.random((SIZE, SIZE)) < 0.4
    row, column = generate_grid(SIZE, SIZE)
    ink = (glyphs & (row % 10 < 7) & (column % 6 < 5))[..., None]
    spectra = generate_spectra(rng, 2, BAND_COUNT)
    return add_noise(rng, np.where(ink, 0.3 * spectra[0], 0.5 + 0.4 * spectra[1]))


def make_full_height_barcode(rng: Generator) -> Pair:
    bars = np.broadcast_to(rng.random(SIZE) < 0.5, (SIZE, SIZE))[..., None]
    return add_noise(rng, generate_scene(rng) * np.where(bars, 0.3, 1))


def make_gray_roads(rng: Generator) -> Pair:
    """Full-length lines of width 1 that are 25% darker in all bands."""
    truth = generate_scene(rng)
    truth[:, [20, 47, 71]] *= 0.75
    truth[[33, 80]] *= 0.75
    return add_noise(rng, truth)


def make_wafer(rng: Generator) -> Pair:
    """Dies on a pitch of 12 pixels, with scribe lines of width 1 and 8% less reflectance."""
    row, column = generate_grid(SIZE, SIZE)
    thickness = 3 + 0.1 * generate_field(rng, SIZE, SIZE, 2.5)
    truth = 0.5 + 0.2 * np.cos(thickness[..., None] * np.linspace(2, 5, BAND_COUNT))
    truth[(row % 12 == 0) | (column % 12 == 0)] *= 0.92
    return add_noise(rng, truth, 0.005)


def make_web_scratch(rng: Generator) -> Pair:
    """A uniform web with a machine-direction scratch of width 1 that is 10% darker."""
    truth = (
        generate_spectra(rng, 1, BAND_COUNT)
        * (1 + 0.02 * generate_field(rng, SIZE, SIZE, 1))[..., None]
    )
    truth[:, 40] *= 0.9
    return add_noise(rng, truth, 0.005)


def make_extruded_profile(rng: Generator) -> Pair:
    """Every row is the same cross-section, as for an extrusion or a stationary belt."""
    return add_noise(rng, np.repeat(generate_scene(rng, 1, SIZE), SIZE, axis=0), 0.005)


def make_microplate(rng: Generator) -> Pair:
    row, column = generate_grid(SIZE, SIZE)
    wells = np.hypot(row % 12 - 5.5, column % 8 - 3.5) < 3
    concentration = 2.0 ** -(column // 8) * (1 + row // 12) / 8
    truth = 0.05 + (wells * concentration)[..., None] * generate_peak(BAND_COUNT, 25, 5)
    return add_noise(rng, truth, 0.005)


def make_weave(rng: Generator) -> Pair:
    row, column = generate_grid(SIZE, SIZE)
    weave = 1 + 0.05 * np.sin(2.1 * row + 0.7 * column)
    return add_noise(rng, generate_scene(rng) * weave[..., None])


def make_single_channel_tracks(rng: Generator) -> Pair:
    """Six fluorescence channels; channel 2 has full-height microfluidic tracks of width 3."""
    truth = 200 * generate_scene(rng, band_count=6, material_count=3)
    truth[:, np.arange(SIZE) % 16 < 3, 2] += 300
    return add_shot_noise(rng, truth, 2)


def make_subpixel_targets(rng: Generator) -> Pair:
    truth = generate_scene(rng)
    target = generate_spectra(rng, 1, BAND_COUNT)[0]
    for row, column in rng.integers(0, SIZE, (15, 2)):
        truth[row, column] = 0.8 * truth[row, column] + 0.2 * target
    return add_noise(rng, truth)


# Non-spectral bands.
def make_sparse_mask_band(rng: Generator) -> Pair:
    noisy, truth = make_baseline(rng)
    return append_band(noisy, truth, rng.random((SIZE, SIZE)) < 0.02)


def make_cloud_mask_band(rng: Generator) -> Pair:
    noisy, truth = make_baseline(rng)
    return append_band(noisy, truth, generate_field(rng, SIZE, SIZE) > 1.2)


def make_elevation_band(rng: Generator) -> Pair:
    noisy, truth = make_baseline(rng)
    return append_band(noisy, truth, 300 + 40 * generate_field(rng, SIZE, SIZE))


# Mosaics, no-data and clipping.
def make_color_chart(rng: Generator) -> Pair:
    labels = np.kron(np.arange(36).reshape(6, 6), np.ones((16, 16), int))
    return add_noise(rng, generate_spectra(rng, 36, BAND_COUNT)[labels])


def make_mosaic_with_different_noise(rng: Generator) -> Pair:
    sigma = np.kron([[0.001, 0.05], [0.01, 0.002]], np.ones((48, 48)))[..., None]
    return add_noise(rng, generate_scene(rng, material_count=15), sigma)


def make_mostly_nodata(rng: Generator) -> Pair:
    noisy, truth = make_baseline(rng)
    row, column = generate_grid(SIZE, SIZE)
    noisy[abs(row - column) > 2] = np.nan
    return noisy, truth


def make_zero_border_three_bands(rng: Generator) -> Pair:
    noisy, truth = add_noise(rng, generate_scene(rng, band_count=3))
    row, column = generate_grid(SIZE, SIZE)
    noisy[abs(row - column) > 30] = truth[abs(row - column) > 30] = 0
    return noisy, truth


def make_masked_thin_gap(rng: Generator) -> Pair:
    """Two mosaic tiles with a zero-filled gap of two columns."""
    noisy, truth = make_baseline(rng)
    noisy[:, 47:49] = truth[:, 47:49] = 0
    return noisy, truth


# Other instruments.
def make_raman_cosmic_rays(rng: Generator) -> Pair:
    band_count = 300
    spectra = np.stack(
        [
            sum(
                rng.uniform(0.2, 1) * generate_peak(band_count, rng.uniform(0, 300), 1.5)
                for _ in range(6)
            )
            for _ in range(4)
        ]
    )
    abundances = np.stack([np.exp(generate_field(rng, 48, 48)) for _ in range(4)], -1)
    noisy, truth = add_shot_noise(rng, 100 + 100 * abundances @ spectra, 5)
    for row, column, band in rng.integers(0, (48, 48, 296), (60, 3)):
        noisy[row, column, band : band + rng.integers(1, 5)] += rng.uniform(500, 20000)
    return noisy, truth


def make_ftir_absorbance(rng: Generator) -> Pair:
    absorbance = 2.5 * generate_scene(rng, 64, 64, 150) ** 2
    noise = ndimage.gaussian_filter1d(rng.normal(size=absorbance.shape), 1, axis=2)
    return -np.log10(np.maximum(10**-absorbance + 0.004 * noise, 1e-4)), absorbance


def generate_puncta(rng: Generator, band_count: int, spot_count: int, psf_sigma: float) -> Array:
    spots = np.zeros((SIZE, SIZE, band_count))
    for band in range(band_count):
        row, column = rng.integers(2, SIZE - 2, (2, spot_count))
        spots[row, column, band] = rng.uniform(0.5, 1, spot_count)
    return np.asarray(
        ndimage.gaussian_filter(spots, (psf_sigma, psf_sigma, 0)) * 2 * np.pi * psf_sigma**2
    )


def make_fluorescence_puncta(rng: Generator) -> Pair:
    """Eight channels with shared autofluorescence and 30 diffraction-limited spots each."""
    background = (
        100 * np.exp(0.3 * generate_field(rng, SIZE, SIZE))[..., None] * np.linspace(1, 0.5, 8)
    )
    return add_shot_noise(rng, background + 1000 * generate_puncta(rng, 8, 30, 1.0), 2)


def make_thermal(rng: Generator) -> Pair:
    wavelength = np.linspace(8, 12, 32)
    temperature = 295 + 4 * generate_field(rng, SIZE, SIZE)
    temperature[tuple(rng.integers(0, SIZE, (2, 10)))] = 450
    radiance = 1.19e8 * wavelength**-5 / np.expm1(14388 / wavelength / temperature[..., None])
    return add_noise(rng, radiance * (0.9 + 0.1 * generate_scene(rng, band_count=32)), 0.02)


def make_velocity_field(rng: Generator) -> Pair:
    """A rotating disk whose emission line, of sigma 0.8 bands, shifts across 40 bands."""
    row, column = generate_grid(SIZE, SIZE)
    radius = np.hypot(row - 48, column - 48) + 1e-6
    center = 30 + 20 * np.tanh(radius / 10) * (column - 48) / radius
    line = np.exp(-0.5 * ((np.arange(BAND_COUNT) - center[..., None]) / 0.8) ** 2)
    return add_noise(rng, np.exp(-radius / 20)[..., None] * line, 0.005)


# Preprocessed input.
def resample_bands(cube: Array, factor: float, order: int) -> Array:
    bands = np.arange(cube.shape[2])
    grid = np.linspace(0, bands[-1], int(factor * len(bands)))
    return np.asarray(
        interpolate.make_interp_spline(bands, cube, k=order, axis=2)(grid).astype(np.float32)
    )


def generate_airborne_cube(rng: Generator) -> Pair:
    """Return (noisy, truth) with 200 bands whose radiance and noise vary over a wide range."""
    radiance = 6000 * np.exp(-np.arange(200) / 70) * generate_spectra(rng, 1, 200)
    truth = 1000 + radiance * generate_scene(rng, band_count=200, material_count=10)
    noisy, _ = add_noise(rng, truth, 5 * rng.lognormal(0, 1, 200))
    is_impulse = (rng.random(truth.shape) < 0.05) & (rng.random(200) < 0.1)
    return noisy + 512 * is_impulse, truth


def make_bands_resampled_linear(rng: Generator) -> Pair:
    """200 bands interpolated linearly to 340."""
    noisy, truth = generate_airborne_cube(rng)
    return resample_bands(noisy, 1.7, 1), resample_bands(truth, 1.7, 1)


def make_pca_reconstructed(rng: Generator) -> Pair:
    """A noisy cube of 30 materials, reconstructed from its 20 principal components."""
    noisy, truth = add_noise(rng, generate_scene(rng, band_count=100, material_count=30), 0.002)
    pixels = noisy.reshape(-1, 100) - noisy.mean((0, 1))
    basis = np.linalg.eigh(pixels.T @ pixels)[1][:, -20:]
    return (pixels @ basis @ basis.T).reshape(noisy.shape) + noisy.mean((0, 1)), truth


def make_bright_roofs(rng: Generator) -> Pair:
    """Six 2 x 2 objects of distinct spectra, 5 to 15 times as bright as a 200-band scene."""
    truth = 2000 * generate_scene(rng, band_count=200)
    for (row, column), spectrum in zip(
        rng.integers(2, SIZE - 4, (6, 2)), generate_spectra(rng, 6, 200), strict=False
    ):
        truth[row : row + 2, column : column + 2] = 2000 * rng.uniform(5, 15) * spectrum
    return add_shot_noise(rng, truth, 2)


def make_partly_saturated(rng: Generator) -> Pair:
    """A patch is 4 times as bright; its samples above a per-band ceiling are NaN in both arrays."""
    truth = generate_scene(rng)
    truth[40:60, 30:50] *= 4
    ceiling = 1.5 / (0.1 + generate_peak(BAND_COUNT, 30, 16))
    truth[truth > ceiling] = np.nan
    return add_noise(rng, truth, 0.02 * np.sqrt(np.nan_to_num(truth)))


SCENES = {name[5:]: value for name, value in list(globals().items()) if name.startswith("make_")}
