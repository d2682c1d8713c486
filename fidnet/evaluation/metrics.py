"""Quality of a (bands, rows, columns) cube against the clean one, whose range is 0 to 1."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from fidnet_runtime.training_api import Array, count_cpu_cores

SSIM_WINDOW = 11
_C1, _C2 = 0.01**2, 0.03**2


def compute_psnr(cube: Array, clean: Array) -> float:
    """Return the mean over bands, in dB, with a peak of 1 and nothing clipped."""
    errors = np.mean(np.square(cube - clean), axis=(1, 2), dtype=np.float64)
    with np.errstate(divide="ignore"):
        return float(np.mean(-10 * np.log10(errors)))


def compute_sam(cube: Array, clean: Array) -> float:
    """Return the mean angle between spectra, in radians.

    Like the papers, it counts dark pixels too.
    """

    def sum_band_products(first: Array, second: Array) -> Array:
        products: Array = np.einsum("bij,bij->ij", first, second, dtype=np.float64)
        return products

    epsilon = 1e-8
    lengths = (np.sqrt(sum_band_products(cube, cube)) + epsilon) * (
        np.sqrt(sum_band_products(clean, clean)) + epsilon
    )
    return float(
        np.mean(np.arccos(np.clip((sum_band_products(cube, clean) + epsilon) / lengths, -1, 1)))
    )


def compute_ssim(cube: Array, clean: Array) -> float:
    """Return the standard SSIM of Wang and others: a Gaussian window of sigma 1.5."""
    from skimage.metrics import structural_similarity

    compute_band_ssim = partial(
        structural_similarity, data_range=1, gaussian_weights=True, use_sample_covariance=False
    )
    with ThreadPoolExecutor(count_cpu_cores()) as pool:
        return float(np.mean(list(pool.map(compute_band_ssim, cube, clean))))


def compute_whole_band_ssim(cube: Array, clean: Array) -> float:
    """Return the papers' SSIM: one mean, variance and covariance for each band, no window."""
    scores = []
    for band, reference in zip(cube, clean, strict=True):
        mean, clean_mean = band.mean(dtype=np.float64), reference.mean(dtype=np.float64)
        spread = np.cov(band.ravel(), reference.ravel(), bias=True)
        brightness = (2 * mean * clean_mean + _C1) / (mean**2 + clean_mean**2 + _C1)
        scores.append(brightness * (2 * spread[0, 1] + _C2) / (np.trace(spread) + _C2))
    return float(np.mean(scores))


METRICS: dict[str, Callable[[Array, Array], float]] = {
    "psnr": compute_psnr,
    "ssim": compute_ssim,
    "whole_band_ssim": compute_whole_band_ssim,
    "sam": compute_sam,
}
