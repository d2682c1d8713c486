"""Parallel lines at any angle through an image, and the search for the clearest such angle."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.statistics import decompose_symmetric

MIN_PIXELS_PER_LINE = 12  # lines are as thin as this allows
MAX_AXIAL_DRIFT_PIXELS = 2  # lines that leave an axis by no more count as along it
MIN_ANGLE_SEPARATION_RADIANS = 0.1  # a ray's energy leaks into those that are nearer


@dataclass(frozen=True)
class ParallelLines:
    """An image's valid pixels, grouped by the thin line on which they lie.

    Attributes:
        index, weights: for each pixel, its line, and 1 if it is valid.
        position: (rows, columns), each pixel's position along the lines, over a range of 1.
        counts: the valid pixels of each line.
        lines_per_pixel: the lines in one pixel's width.
        drift: the pixels by which a line leaves the nearest axis, from end to end.
    """

    angle: float
    index: Array
    weights: Array
    position: Array
    counts: Array
    lines_per_pixel: int
    drift: float

    @classmethod
    def create(cls, angle: float, valid_pixel_mask: Array) -> "ParallelLines":
        """`angle` is in radians from the rows, clockwise on screen."""
        (height, width), cos, sin = valid_pixel_mask.shape, math.cos(angle), math.sin(angle)
        rows, columns = np.arange(height, dtype="f4")[:, None], np.arange(width, dtype="f4")
        across, along = rows * cos - columns * sin, rows * sin + columns * cos
        breadth, length = height * abs(cos) + width * abs(sin), height * abs(sin) + width * abs(cos)
        drift = min(abs(cos), abs(sin)) * max(height, width)
        density = max(1, round(valid_pixel_mask.size / breadth / MIN_PIXELS_PER_LINE))
        if drift <= MAX_AXIAL_DRIFT_PIXELS:  # a thin line would be one short run of the scene
            density = 1
        index = ((across - across.min()) * density + 0.5).astype(int).ravel()
        weights = valid_pixel_mask.ravel().astype("f4")
        return cls(
            angle, index, weights, along / length, np.bincount(index, weights), density, drift
        )

    def compute_profiles(self, images: Array) -> Array:
        """Return the (images, lines) means."""
        sums = [np.bincount(self.index, image.ravel() * self.weights) for image in images]
        return np.asarray(np.stack(sums) / self.counts.clip(1))

    def expand_profiles(self, profiles: Array) -> Array:
        """Return the images that are constant along the lines."""
        return profiles.astype("f4").take(self.index, axis=1).reshape(-1, *self.position.shape)

    def compute_mean(self, profiles: Array) -> Array:
        """Return the mean over the valid pixels, keeping the axis."""
        return np.asarray(profiles @ self.counts / self.counts.sum())[:, None]

    def compute_products(self, profiles: Array) -> Array:
        return np.asarray(profiles * self.counts @ profiles.T / self.counts.sum())

    def estimate_modulation(self, images: Array, period_count: int) -> list[Array]:
        """Return the profiles of the harmonics of up to `period_count` periods along the lines."""
        phases = [2 * math.pi * count * self.position for count in range(1, period_count + 1)]
        waves = [math.sqrt(2) * wave(phase) for phase in phases for wave in (np.cos, np.sin)]
        return [self.compute_profiles(images * wave) for wave in waves]

    def smooth_profiles(self, profiles: Array, sigma_pixels: float) -> Array:
        sigma = sigma_pixels * self.lines_per_pixel
        radius = min(math.ceil(3 * sigma), (len(self.counts) - 1) // 2)
        kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
        sums = [np.convolve(profile * self.counts, kernel, "same") for profile in profiles]
        return np.asarray(np.array(sums) / np.convolve(self.counts, kernel, "same").clip(1e-9))


@lru_cache(4)
def _build_rays(row_count: int, column_count: int) -> tuple[Array, Array, Array]:
    """Return the indices, weights and angles of rays to each frequency at a real FFT's rim."""
    height, width = (row_count - 1) // 2, column_count // 2
    side = [(down, width) for down in range(-height, height + 1)]
    ends = np.array(
        side + [(down, across) for down in (-height, height) for across in range(width)]
    )
    steps = np.arange(1, max(height, width) + 1) / max(height, width)
    down, across = np.rint(ends.T[..., None] * steps).astype(int)
    weights = abs(ends).max(axis=1) / len(steps)  # a short ray meets its frequencies repeatedly
    angles = np.arctan2(-ends[:, 1] / column_count, ends[:, 0] / row_count)
    return down % row_count * (width + 1) + across, weights, angles


def rank_angles(images: Array) -> Iterator[tuple[float, float, Array]]:
    """Yield the fraction of a mix's energy in parallel lines, their angle and that mix; best first.

    The images are uncorrelated, with unit variance. By the Fourier slice theorem, parallel lines
    have their energy on one ray of frequencies.
    """
    indices, weights, angles = _build_rays(*images.shape[1:])
    spectrum = np.fft.rfft2(images).reshape(len(images), -1).T
    parts = np.stack([spectrum.real, spectrum.imag], axis=1).astype("f4") / images[0].size
    rays = parts.take(indices, axis=0).reshape(len(angles), -1, len(images))
    fractions = rays.swapaxes(1, 2) @ rays * (2 * weights).astype("f4")[:, None, None]
    scores = ((fractions @ fractions) ** 2).sum(axis=(1, 2))  # follow the largest eigenvalues
    while scores.any():
        values, vectors = decompose_symmetric(fractions[best := int(scores.argmax())])
        yield float(values[0]), float(angles[best]), vectors[:, 0]
        scores[abs(np.sin(angles - angles[best])) < MIN_ANGLE_SEPARATION_RADIANS] = 0


def refine_angle(image: Array, valid_pixel_mask: Array, angle: float, tolerance: float) -> float:
    """Return the angle within `tolerance` of `angle` whose lines hold most of an image's energy."""

    @cache
    def measure_energy(candidate: float) -> float:
        lines = ParallelLines.create(candidate, valid_pixel_mask)
        return float(lines.compute_products(lines.compute_profiles(image)).item())

    while tolerance * max(valid_pixel_mask.shape) > 0.05:  # pixels, at the ends of a line
        nearby = angle + tolerance * np.array([0, -1, 1, -2, 2, -3, 3, -4, 4]) / 4
        angle, tolerance = max(nearby.tolist(), key=measure_energy), tolerance / 4
    return angle
