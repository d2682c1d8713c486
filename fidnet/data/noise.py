"""The paper's five noise cases and some realistic ones, for training and evaluation alike.

All of it runs on the cube's device without waiting for it. Nothing is clipped.
"""

import math

import torch
from torch import Tensor

from fidnet.data.cases import (
    GAUSSIAN_LEVELS,
    IMPULSE_FRACTIONS,
    LINE_FRACTIONS,
    STRIPE_OFFSET,
    NoiseCase,
)
from fidnet.seeding import RandomSource

_GAUSSIAN_SIGMAS = tuple(level / 255 for level in GAUSSIAN_LEVELS)

_SENSOR_SIGMAS = (0.25 / 255, 40 / 255)  # at mid-grey
_SENSOR_BAND_SPREAD = 2.0
_SENSOR_GAIN_ERRORS = (0.001, 0.03)
_SENSOR_HOT_FRACTIONS = (1e-5, 2e-3)
_MEAN_COUNTS = (0.05, 100.0)
_FADINGS = (0.01, 1.0)  # of the last band's counts, against the first's
_LOOKS = (2, 11)
_TAIL_FREEDOMS, _TAIL_SCALES = (1, 4), (0.003, 0.05)
_PATCHY_OFFSETS = (0.02, 0.3)


def add_noise(clean: Tensor, case: NoiseCase, generator: torch.Generator) -> Tensor:
    """Return a noisy copy of a (bands, rows, columns) cube in 0 to 1.

    `generator` must be on its device.
    """
    rng = _NoiseGenerator(generator)
    if case in _REALISTIC:
        return _REALISTIC[case](clean, rng)
    bands = len(clean)
    noisy = clean + rng.normal(*clean.shape) * rng.choose_per_band(_GAUSSIAN_SIGMAS, bands)
    defects = [defect for name, defect in _DEFECTS.items() if case in (name, "mixture")]
    thirds = rng.uniform(bands).argsort()[: bands // 3 * 3].reshape(3, bands // 3)
    for defect, band_indices in zip(defects, thirds, strict=False):
        noisy[band_indices] = defect(noisy[band_indices], rng)
    return noisy


class _NoiseGenerator(RandomSource):
    def choose_per_band(self, choices: tuple[float, ...], bands: int) -> Tensor:
        table = torch.tensor(choices).to(self._device, non_blocking=True)
        return table[self.integers(0, len(choices), bands, 1, 1)]

    def poisson(self, means: Tensor) -> Tensor:
        return torch.poisson(means, self._generator)

    def choose_columns(self, cube: Tensor, min_count: int, stop: int) -> Tensor:
        """Return a mask of distinct columns, drawn afresh for each band."""
        bands, _, columns = cube.shape
        counts = self.integers(min_count, max(stop, min_count + 1), bands, 1, 1)
        return self.uniform(bands, 1, columns).argsort() < counts


def _add_stripes(cube: Tensor, rng: _NoiseGenerator) -> Tensor:
    is_affected = rng.choose_columns(
        cube, *(math.floor(fraction * cube.shape[2]) for fraction in LINE_FRACTIONS)
    )
    return cube + is_affected * (2 * rng.uniform(*is_affected.shape) - 1) * STRIPE_OFFSET


def _add_dead_lines(cube: Tensor, rng: _NoiseGenerator) -> Tensor:
    is_affected = rng.choose_columns(
        cube, *(math.ceil(fraction * cube.shape[2]) for fraction in LINE_FRACTIONS)
    )
    return cube.masked_fill(is_affected, 0)


def _add_impulses(cube: Tensor, rng: _NoiseGenerator) -> Tensor:
    fraction, uniform = rng.choose_per_band(IMPULSE_FRACTIONS, len(cube)), rng.uniform(*cube.shape)
    return torch.where(uniform < fraction, (uniform < fraction / 2).to(cube.dtype), cube)


_DEFECTS = {"stripes": _add_stripes, "deadlines": _add_dead_lines, "impulse": _add_impulses}


def _add_sensor_noise(clean: Tensor, rng: _NoiseGenerator) -> Tensor:
    bands, _, columns = clean.shape
    gains = 1 + rng.log_uniform(*_SENSOR_GAIN_ERRORS) * rng.normal(bands, 1, columns)
    spread = rng.log_uniform(1 / _SENSOR_BAND_SPREAD, _SENSOR_BAND_SPREAD, bands, 1, 1)
    sigma = rng.log_uniform(*_SENSOR_SIGMAS) * spread
    # Shot noise's variance grows with the light. It is taken as Gaussian, as at high counts.
    read_fraction = rng.uniform()
    variance_ratio = read_fraction + (1 - read_fraction) * 2 * clean.clamp_min(0)
    noisy = clean * gains + rng.normal(*clean.shape) * sigma * variance_ratio.sqrt()
    is_hot = rng.uniform(*clean.shape) < rng.log_uniform(*_SENSOR_HOT_FRACTIONS)
    return noisy + is_hot * rng.uniform(*clean.shape)


def _add_photon_noise(clean: Tensor, rng: _NoiseGenerator) -> Tensor:
    """Add Poisson noise, at mean counts down to far below 1."""
    band_position = torch.linspace(0, 1, len(clean), device=clean.device)[:, None, None]
    gain = rng.log_uniform(*_MEAN_COUNTS) * rng.log_uniform(*_FADINGS) ** (band_position - 0.5)
    gain = gain / clean.mean().clamp_min(1e-3)
    return rng.poisson(clean.clamp_min(0) * gain) / gain


def _average_first(draws: Tensor, count: Tensor) -> Tensor:
    """Return the mean of the first `count` along the first axis."""
    weights = (torch.arange(len(draws), device=draws.device) < count) / count
    return (weights[:, None, None, None] * draws).sum(dim=0)


def _add_speckle(clean: Tensor, rng: _NoiseGenerator) -> Tensor:
    """Average a few looks, each with an exponentially distributed brightness."""
    looks = -torch.log1p(-rng.uniform(_LOOKS[1] - 1, *clean.shape))
    return clean * _average_first(looks, rng.integers(*_LOOKS))


def _add_heavy_tails(clean: Tensor, rng: _NoiseGenerator) -> Tensor:
    """Add noise with Student's t distribution."""
    squares = rng.normal(_TAIL_FREEDOMS[1] - 1, *clean.shape) ** 2
    spread = _average_first(squares, rng.integers(*_TAIL_FREEDOMS)).clamp_min(1e-9).rsqrt()
    return clean + rng.log_uniform(*_TAIL_SCALES) * rng.normal(*clean.shape) * spread


def _add_patchy_stripes(clean: Tensor, rng: _NoiseGenerator) -> Tensor:
    """Add a sensor's noise, and in some bands stripes that begin and end anywhere."""
    bands, rows, columns = clean.shape
    ends = rng.integers(0, rows + 1, 2, bands, 1, columns)
    is_past_end = torch.arange(rows, device=clean.device)[:, None] >= ends
    is_affected = (rng.uniform(bands, 1, 1) < 1 / 3) & (
        rng.uniform(bands, 1, columns) < LINE_FRACTIONS[1]
    )
    offsets = rng.log_uniform(*_PATCHY_OFFSETS) * (2 * rng.uniform(bands, 1, columns) - 1)
    return _add_sensor_noise(clean, rng) + (is_past_end[0] ^ is_past_end[1]) * is_affected * offsets


_REALISTIC = {
    "sensor": _add_sensor_noise,
    "counts": _add_photon_noise,
    "speckle": _add_speckle,
    "heavy_tails": _add_heavy_tails,
    "patchy_stripes": _add_patchy_stripes,
}
