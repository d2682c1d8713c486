"""Regression of each band on the others."""

import numpy as np

from fidnet_runtime.core.arrays import Array

MIN_SIGMA = 1e-6  # of a band's own spread: float32 resolves no less
_RIDGE = 1e-13


def invert_covariance(covariance: Array) -> Array:
    """Return the inverse, also of a covariance with flat or dependent bands."""
    spread = np.maximum(np.sqrt(np.abs(np.diag(covariance))), MIN_SIGMA)
    scales = np.outer(spread, spread)
    return np.asarray(np.linalg.inv(covariance / scales + _RIDGE * np.eye(len(spread))) / scales)


def compute_residual_variance(products: Array, counts: Array, max_band_count: int) -> Array:
    """Return each band's variance given its group of at most `max_band_count` neighbours.

    `products` are sums over `counts` independent pixels of each band.
    """
    variance = np.zeros(len(counts))
    varying = np.flatnonzero(np.diag(products))
    for group in np.array_split(varying, max(1, -(-len(varying) // max_band_count))):
        unexplained = 1 / np.abs(np.diag(invert_covariance(products[np.ix_(group, group)])))
        variance[group] = unexplained / np.maximum(counts[group] - len(group), 1)
    return variance
