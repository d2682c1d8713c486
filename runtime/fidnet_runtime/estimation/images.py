"""Operations on small (images, rows, columns) samples. Importing SciPy's would delay start-up."""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fidnet_runtime.core.arrays import Array, index_along_axis
from fidnet_runtime.core.statistics import compute_median
from fidnet_runtime.inference.tile_layout import build_blur_matrix

WINDOW_SIDE = 128  # enough pixels to measure a correlation to 0.01


def apply_spectral_matrix(matrix: Array, images: Array) -> Array:
    """Multiply every spectrum of (bands, ...) `images` by `matrix`, in their precision."""
    mixed = matrix.astype(np.result_type(images.dtype, "f4")) @ images.reshape(len(images), -1)
    return np.asarray(mixed.reshape(len(matrix), *images.shape[1:]))


def blur_images(images: Array, sigma: float) -> Array:
    """Return a Gaussian blur of the last two axes."""
    down, across = (build_blur_matrix(size, sigma) for size in images.shape[-2:])
    blurred_columns = down @ images
    return np.asarray(
        (blurred_columns.reshape(-1, blurred_columns.shape[-1]) @ across.T).reshape(images.shape)
    )


def compute_box_sum(values: Array, axes: tuple[int, ...] = (-2, -1)) -> Array:
    """Sum over three positions along each of `axes`. A boolean mask grows by one."""
    for axis in np.mod(axes, values.ndim).tolist():
        sums = values.copy()
        head = index_along_axis(axis, slice(-1))
        tail = index_along_axis(axis, slice(1, None))
        sums[head] += values[tail]
        sums[tail] += values[head]
        values = sums
    return values


def find_most_valid_window(valid_pixel_mask: Array) -> tuple[slice, slice]:
    """Return the window of about `WINDOW_SIDE` squared pixels that has most valid ones."""
    shape = valid_pixel_mask.shape
    sides = [min(size, WINDOW_SIDE**2 // min(WINDOW_SIDE, *shape)) for size in shape]
    extents = [
        [slice(start, start + side) for start in np.linspace(0, size - side, 5, dtype=int)[::-1]]
        for size, side in zip(shape, sides, strict=True)
    ]
    windows = itertools.product(*extents)
    rows, columns = max(windows, key=lambda window: np.count_nonzero(valid_pixel_mask[window]))
    return rows, columns


def sample_pixels(valid_pixel_mask: Array, count: int) -> Array:
    """Return the flat indices of up to `count` valid pixels: one from each equal run of them."""
    candidates = np.flatnonzero(valid_pixel_mask)
    if len(candidates) <= count:
        return candidates
    positions = np.arange(count) + np.random.RandomState(0).random_sample(count)
    return np.asarray(candidates[(positions * len(candidates) / count).astype(int)])


def sample_evenly(size: int, count: int) -> Array:
    """Return up to `count` evenly spaced indices below `size`, with the first and the last."""
    return np.linspace(0, size - 1, min(size, count)).round().astype(int)


def filter_median(profiles: Array, width: int) -> Array:
    """Return the running median of (profiles, n), which keeps steps and drops narrow peaks."""
    padded = np.pad(profiles, [(0, 0), (width // 2, width // 2)], "edge")
    return compute_median(sliding_window_view(padded, profiles.shape[1], axis=1), 1)[:, 0]
