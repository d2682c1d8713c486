"""Estimates each band's noise variance from the cube alone.

Cubes here are (bands, rows, columns), scaled to about 0 to 1, with NaN for no-data samples.
"""

import numpy as np

from fidnet_runtime.core.arrays import Array, Float32Array, split_into_blocks
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.core.regression import compute_residual_variance
from fidnet_runtime.core.statistics import compute_robust_sigma, count_by_band

HEAVY_NOISE = 0.05  # the sigma above which stripes, dead lines and impulses are likely

_PIXELS_PER_REGRESSOR = 4
_NEAR_BANDS = 4
_MIN_REGRESSION_BAND_COUNT = 3


def estimate_noise_variance(cube: Float32Array) -> Array:
    """Return each band's variance, or 0 where the cube is too small for an estimate."""
    if len(cube) < _MIN_REGRESSION_BAND_COUNT:
        return np.array([_estimate_from_pixels(band) for band in cube])
    return _estimate_from_bands(cube)


def _estimate_from_bands(cube: Float32Array) -> Array:
    """Estimate the noise as what neither the next pixel nor the other bands predict.

    It includes stripes and impulses.
    """
    products, counts = _sum_difference_products(cube)
    products /= 2  # a difference holds two samples' noise
    # With few pixels, a regression on all bands would fit the noise too.
    regressor_count = max(1, int(counts.max()) // _PIXELS_PER_REGRESSOR)
    wide_variance = compute_residual_variance(products, counts, regressor_count)
    # So it does with faulty lines, which have only one independent value for each column.
    near_variance = compute_residual_variance(products, counts, min(regressor_count, _NEAR_BANDS))
    return np.where(near_variance > HEAVY_NOISE**2, near_variance, wide_variance)


def _sum_difference_products(cube: Float32Array) -> tuple[Array, Array]:
    """Band-by-band sums of products of diagonal differences, and each band's count of them."""
    bands, rows, columns = cube.shape
    down, across = int(rows > 1), int(columns > 1)
    origin, diagonal = cube[:, : rows - down, : columns - across], cube[:, down:, across:]
    products, counts = np.zeros((bands, bands)), np.zeros(bands)
    for block in split_into_blocks(origin.swapaxes(0, 1)):
        differences = (origin[:, block] - diagonal[:, block]).reshape(bands, -1).astype(np.float64)
        nodata_mask = np.isnan(differences)
        np.copyto(differences, 0, where=nodata_mask)
        products += to_host(differences @ differences.T)
        counts += count_by_band(~nodata_mask)
    return products, counts


def _estimate_from_pixels(band: Float32Array) -> float:
    """Estimate the noise from the finest detail's median magnitude, which is robust to edges."""
    detail = band
    for axis in np.flatnonzero(np.array(band.shape) > 2).tolist():
        detail = np.diff(detail, 2, axis=axis) / 6**0.5
    valid = detail[~np.isnan(detail)]
    if detail is band or valid.size == 0:
        return 0.0
    return float(compute_robust_sigma(valid)[0]) ** 2
