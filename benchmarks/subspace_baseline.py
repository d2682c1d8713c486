"""A short classical denoiser after FastHyDe: whiten, project, and filter each component.

It has no model of stripes or outliers.
"""

import numpy as np
from scipy.fft import dctn, idctn

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.regression import invert_covariance
from fidnet_runtime.core.statistics import compute_noise_edge

BLOCK_SIDE, THRESHOLD_SIGMA = 8, 2.7


def threshold_dct_blocks(images: Array) -> Array:
    """Hard-threshold shifted DCT blocks of (rows, columns, components) images with unit noise."""
    side, (row_count, column_count, count) = BLOCK_SIDE, images.shape
    padded = np.pad(images, ((side, 2 * side), (side, 2 * side), (0, 0)), "reflect")
    total, weight_sum = np.zeros_like(padded), np.zeros_like(padded)
    for top in range(0, side, 2):
        for left in range(top // 2 % 2, side, 2):
            height, width = ((np.array(padded.shape[:2]) - (top, left)) // side * side).tolist()
            extent = np.s_[top : top + height, left : left + width]
            blocks = padded[extent].reshape(height // side, side, -1, side, count)
            coefficients = dctn(blocks, axes=(1, 3), norm="ortho")
            is_kept = abs(coefficients) > THRESHOLD_SIGMA
            is_kept[:, 0, :, 0] = True
            weight = np.broadcast_to(1 / is_kept.sum((1, 3), "f4", keepdims=True), blocks.shape)
            filtered = weight * idctn(coefficients * is_kept, axes=(1, 3), norm="ortho")
            total[extent] += filtered.reshape(height, width, count)
            weight_sum[extent] += weight.reshape(height, width, count)
    extent = np.s_[side : side + row_count, side : side + column_count]
    return np.asarray(total[extent] / weight_sum[extent])


def denoise_subspace(cube: Array) -> Array:
    """Denoise (rows, columns, bands). NaN counts as its band's mean, and comes back as NaN."""
    spectra = cube.reshape(-1, cube.shape[2]).astype(float)
    if has_nodata := np.isnan(mean := spectra.mean(axis=0)).any():
        mean = np.nansum(spectra, axis=0) / np.isfinite(spectra).sum(axis=0).clip(1)
        spectra = np.where(np.isnan(spectra), mean, spectra)
    spectra -= mean
    covariance = spectra.T @ spectra / len(spectra)
    sigma = abs(invert_covariance(covariance).diagonal()) ** -0.5
    variances, basis = np.linalg.eigh(covariance / np.outer(sigma, sigma))
    basis = basis[:, variances >= min(compute_noise_edge(*spectra.shape[::-1]), variances[-1])]
    images = (spectra @ (basis / sigma[:, None])).reshape(*cube.shape[:2], -1).astype("f4")
    denoised = threshold_dct_blocks(images) @ (basis.T * sigma).astype("f4") + mean.astype("f4")
    return np.asarray(np.where(np.isnan(cube), np.nan, denoised) if has_nodata else denoised)
