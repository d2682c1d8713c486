"""Scenes from instruments other than imaging spectrometers. See `harm_scenes` for the form."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.spatial import KDTree

from fidnet_runtime.core.arrays import Array
from harm_scenes import (
    SIZE,
    Pair,
    add_noise,
    add_shot_noise,
    generate_field,
    generate_grid,
    generate_peak,
    generate_scene,
    generate_spectra,
)


def generate_grains(rng: Generator, grain_count: int, size: int = SIZE) -> Array:
    """Return the index of the nearest of `grain_count` random centers at each pixel."""
    centers = KDTree(rng.uniform(0, size, (grain_count, 2)))
    return np.asarray(centers.query(np.stack(generate_grid(size, size), -1))[1])


def generate_line_spectra(rng: Generator, count: int, band_count: int, width: float) -> Array:
    """Return (count, band_count) spectra of four emission lines each."""
    centers = rng.uniform(0, band_count, (count, 4, 1))
    return np.asarray(
        (rng.uniform(0.2, 1, centers.shape) * generate_peak(band_count, centers, width)).sum(1)
    )


def generate_amounts(rng: Generator, count: int, size: int = SIZE) -> Array:
    return np.stack([np.exp(0.7 * generate_field(rng, size, size)) for _ in range(count)], -1)


def make_xray_fluorescence(rng: Generator) -> Pair:
    """Five phases, and 12 inclusions of one pixel that share the lines of a trace element."""
    spectra = generate_line_spectra(rng, 6, 200, 1.5)
    truth = 0.3 + 60 * spectra[generate_grains(rng, 40, 64) % 5]
    truth[tuple(rng.integers(0, 64, (2, 12)))] += 400 * spectra[5]
    return add_shot_noise(rng, truth)


def make_electron_energy_loss(rng: Generator) -> Pair:
    """A power law over four decades, and an ionization edge on a lattice of atomic columns."""
    row, column = generate_grid(64, 64)
    energy, atoms = np.linspace(1, 20, 150), (np.cos(0.9 * row) * np.cos(0.9 * column)).clip(0)
    thickness = np.exp(0.2 * generate_field(rng, 64, 64, 2))[..., None]
    return add_shot_noise(
        rng, 1e5 * thickness * energy**-3 * (1 + atoms[..., None] * (energy > 8)), 2
    )


def make_mass_spectrometry(rng: Generator) -> Pair:
    """80 ion images of eight distributions, over three decades, with a gain for each pixel."""
    weights = rng.dirichlet(np.full(8, 0.2), 80).T * 10 ** rng.uniform(0, 3, 80)
    return add_shot_noise(
        rng, generate_amounts(rng, 8, 64) @ weights * rng.lognormal(0, 0.3, (64, 64, 1))
    )


def make_laser_breakdown(rng: Generator) -> Pair:
    """Lines one band wide in 30 minerals, and an energy that varies from shot to shot."""
    truth = generate_line_spectra(rng, 30, 180, 0.45)[generate_grains(rng, 90, 64) % 30]
    return add_shot_noise(rng, (20 + 3000 * truth) * rng.lognormal(0, 0.2, (64, 64, 1)), 5)


def make_fluorescence_lifetime(rng: Generator) -> Pair:
    lifetime = 10 * np.exp(0.3 * generate_field(rng, SIZE, SIZE))[..., None]
    cells = 1 / (1 + np.exp(-4 * generate_field(rng, SIZE, SIZE, 2)))[..., None]
    return add_shot_noise(rng, 0.1 + 80 * cells * np.exp(-np.arange(64) / lifetime))


def make_coherence_tomography(rng: Generator) -> Pair:
    """Three thin reflecting layers, whose depth along the band axis varies."""
    depth = 4 * generate_field(rng, SIZE, SIZE, 2.5)[..., None]
    return add_noise(
        rng, sum(generate_peak(80, depth + offset, 1.2) for offset in (20, 35, 60)) + 0 * depth
    )


def make_terahertz_pulse(rng: Generator) -> Pair:
    """A bipolar pulse whose delay steps at the edges of 12 parts."""
    delay = rng.uniform(20, 45, 12)[generate_grains(rng, 12)] + 0.5 * generate_field(
        rng, SIZE, SIZE, 2
    )
    time = np.arange(70) - delay[..., None]
    return add_noise(rng, time / 2 * np.exp(-(time**2) / 8), 0.01)


def make_white_light_interferometry(rng: Generator) -> Pair:
    row, column = generate_grid(SIZE, SIZE)
    height = (
        0.11 * row
        + 0.07 * column
        + 6 * (abs(column - 48) < 15)
        + generate_field(rng, SIZE, SIZE, 2)
    )
    offset = np.arange(64) - 20 - height[..., None]
    return add_noise(rng, 0.5 + 0.4 * np.cos(1.5 * offset) * np.exp(-(offset**2) / 60), 0.01)


def make_diffusion_imaging(rng: Generator) -> Pair:
    """Fibers of varying direction in 40 gradient directions, and an empty background."""
    angle = generate_field(rng, SIZE, SIZE, 2)[..., None] - rng.uniform(0, np.pi, 40)
    row, column = generate_grid(SIZE, SIZE)
    head = (np.hypot(row - 48, column - 48) < 40)[..., None]
    return add_noise(rng, head * np.exp(-0.3 - 1.5 * np.cos(angle) ** 2))


def make_calcium_imaging(rng: Generator) -> Pair:
    """100 frames of 25 cells, which fire at their own times."""
    footprints = np.zeros((64, 64, 25))
    footprints[(*rng.integers(3, 61, (2, 25)), np.arange(25))] = 25
    spikes = (rng.random((25, 100)) < 0.03) * 300.0
    decay = np.triu(0.7 ** abs(np.arange(100) - np.arange(100)[:, None]))
    return add_shot_noise(rng, 40 + ndimage.gaussian_filter(footprints, (2, 2, 0)) @ spikes @ decay)


def make_moving_particles(rng: Generator) -> Pair:
    """40 frames of 15 spots that never return."""
    spots = np.zeros((SIZE, SIZE, 40))
    paths = (rng.uniform(0, SIZE, (2, 15, 1)) + rng.normal(0, 2, (2, 15, 1)) * np.arange(40)) % SIZE
    spots[(*paths.astype(int), np.arange(40))] = 3000
    return add_shot_noise(rng, 50 + ndimage.gaussian_filter(spots, (1.1, 1.1, 0)), 2)


def make_cloudy_time_series(rng: Generator) -> Pair:
    """24 dates of 60 fields, of which five dates have clouds."""
    truth = generate_spectra(rng, 8, 24)[generate_grains(rng, 60) % 8]
    for date in rng.permutation(24)[:5]:
        cover = (2 * generate_field(rng, SIZE, SIZE) - 2).clip(0, 1)
        truth[..., date] += cover * (1.2 - truth[..., date])
    return add_noise(rng, truth, 0.01)


def make_polarimetry(rng: Generator) -> Pair:
    """Intensity, and three signed Stokes parameters that are a hundred times weaker."""
    stokes = [0.01 * generate_field(rng, SIZE, SIZE, 1.2) for _ in range(3)]
    return add_noise(rng, np.dstack([generate_scene(rng, band_count=1), *stokes]), 0.002)


def make_diffraction_map(rng: Generator) -> Pair:
    """Each of 150 grains has four Bragg peaks of its own."""
    truth = generate_line_spectra(rng, 150, 120, 0.8)[generate_grains(rng, 150, 64)]
    return add_shot_noise(rng, 15 + 800 * truth)


def make_quantum_dots(rng: Generator) -> Pair:
    """40 emitters of diffraction-limited size, each with one narrow line."""
    truth = np.zeros((64, 64, 100))
    truth[tuple(rng.integers(2, 62, (2, 40)))] = 4000 * generate_peak(
        100, rng.uniform(5, 95, (40, 1)), 0.7
    )
    return add_shot_noise(rng, 5 + ndimage.gaussian_filter(truth, (0.8, 0.8, 0)), 3)


def make_solar_spectroheliogram(rng: Generator) -> Pair:
    """A deep absorption line whose Doppler shift varies, under a granulated continuum."""
    shift = 1.5 * generate_field(rng, SIZE, SIZE, 1.2)[..., None]
    continuum = 5000 * (1 + 0.08 * generate_field(rng, SIZE, SIZE, 1))[..., None]
    return add_shot_noise(rng, continuum * (1 - 0.8 * generate_peak(50, 25 + shift, 2.5)))


def make_mass_cytometry(rng: Generator) -> Pair:
    """30 markers in 400 small cells of 12 types, at a few counts."""
    levels = (rng.random((12, 30)) < 0.25) * rng.lognormal(2, 1, (12, 30))
    cells = levels[rng.integers(0, 12, 400)] * rng.lognormal(0, 0.5, (400, 30))
    return add_shot_noise(rng, 0.05 + cells[generate_grains(rng, 400)])


def make_display_panel(rng: Generator) -> Pair:
    """Columns of red, green and blue subpixels, of which eight are dark."""
    primaries = generate_peak(40, np.array([[30], [19], [7]]), 3)
    drive = np.ones((SIZE, SIZE)) + 0.03 * generate_field(rng, SIZE, SIZE)
    drive[tuple(rng.integers(0, SIZE, (2, 8)))] = 0
    return add_shot_noise(rng, 10 + 2000 * drive[..., None] * primaries[np.arange(SIZE) % 3], 3)


def make_lidar_waveform(rng: Generator) -> Pair:
    """Returns from smooth ground, and from a canopy whose height jumps between pixels."""
    ground = 45 + 3 * generate_field(rng, 64, 64, 2.5)[..., None]
    canopy = ground - rng.uniform(5, 35, ground.shape)
    cover = rng.uniform(0.2, 1, ground.shape) * (generate_field(rng, 64, 64)[..., None] > 0)
    return add_noise(
        rng, cover * generate_peak(60, canopy, 1) + (1 - cover) * generate_peak(60, ground, 1)
    )


def make_ground_radar(rng: Generator) -> Pair:
    """Dipping layers, and the hyperbola of a pipe that runs along the columns."""
    row, column = generate_grid(64, 64)
    arrivals = [
        12 + 0.1 * row,
        50 - 0.15 * column + generate_field(rng, 64, 64, 2),
        np.hypot(25, column - 30),
    ]
    times = np.arange(72) - np.array(arrivals)[..., None]
    return add_noise(rng, ((1 - times**2 / 3) * np.exp(-(times**2) / 6)).sum(0), 0.05)


SCENES = {name[5:]: value for name, value in list(globals().items()) if name.startswith("make_")}
