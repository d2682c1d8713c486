"""The last check: tests input minus output for scene, whichever step has removed it."""

from dataclasses import dataclass

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.thresholds import PIXEL_THRESHOLD_SIGMA

MAX_SCENE_FRACTION = 0.5  # of the removed energy; with more, the band is better left as it is
MAX_CLUSTERED_FRACTION = 0.25  # of the outliers, beyond those that have a neighbour at random
MAX_OUTLIER_FRACTION = 0.85  # the other samples are then no evidence of what the band measures
MAX_COUNTED_SIGMA = 3.0  # so that a few bright pixels do not decide for a band
MIN_STRIPE_FRACTION = 0.2  # of the removed energy; the eye sees about this much
MIN_CLUSTERED_COUNT = 8  # pairs of adjacent outliers


@dataclass(frozen=True)
class RemovedRows:
    """(rows, bands, columns) samples of a section.

    Attributes:
        removed: input minus output, less the declared stripes, in sigmas of the noise.
        output: in any unit.
        is_inlier, is_outlier: what each sample was declared. No-data samples and dead lines are
            neither.
    """

    removed: Array
    output: Array
    is_inlier: Array
    is_outlier: Array


@dataclass(frozen=True)
class RemovedCheck:
    """The fraction of each band's removed energy that looks like scene, and its verdict.

    `is_striped` marks the bands in which much of it is constant along the columns.
    """

    structure: Array
    has_failed: Array
    is_striped: Array


def check_removed(
    upper: RemovedRows, lower: RemovedRows, column_lag: int, clustering: Array
) -> RemovedCheck:
    """Test whether noise and isolated outliers are all that was removed.

    A band fails if the removed part resembles the output, if it resembles its own diagonal
    neighbours, or if outliers form areas or are nearly all there is. Stripes show in none of these.

    Args:
        lower: the rows below `upper`, as far from them as the noise is independent.
        column_lag: the same distance along the rows.
        clustering: of each band's outliers, from `measure_clustering`.
    """
    first, second = (
        np.where(rows.is_inlier, rows.removed.clip(-MAX_COUNTED_SIGMA, MAX_COUNTED_SIGMA), 0)
        for rows in (upper, lower)
    )
    # The output of the same row would hold some of the same noise.
    output = _subtract_mean(lower.output, lower.is_inlier)
    energy = _sum_products(first, first)
    norm = np.sqrt(energy * _sum_products(second, second)) + 1e-30
    structure = _sum_diagonal_products(first, second, column_lag) / norm
    output_correlation = _sum_products(first, output) / (
        np.sqrt(energy * _sum_products(output, output)) + 1e-30
    )
    inlier_counts, outlier_counts = (
        mask.sum(axis=(0, 2)) for mask in (upper.is_inlier, upper.is_outlier)
    )
    margin = PIXEL_THRESHOLD_SIGMA / np.sqrt(inlier_counts.clip(1))
    scene_fraction = np.where(
        output_correlation**2 > abs(structure), output_correlation**2, structure
    )
    has_failed = scene_fraction > np.maximum(MAX_SCENE_FRACTION, margin)
    has_failed |= outlier_counts > MAX_OUTLIER_FRACTION * (inlier_counts + outlier_counts)
    has_failed |= clustering > MAX_CLUSTERED_FRACTION
    clustered_fraction = clustering * (MAX_SCENE_FRACTION / MAX_CLUSTERED_FRACTION)
    is_striped = _sum_products(first, second) / norm - structure > np.maximum(
        MIN_STRIPE_FRACTION, 1.5 * margin
    )
    return RemovedCheck(np.maximum(scene_fraction, clustered_fraction), has_failed, is_striped)


def measure_clustering(upper: Array, lower: Array, column_lag: int) -> Array:
    """Return the fraction of each band's outliers that have a diagonal neighbour beyond chance.

    The arguments are (rows, bands, columns) masks. The fraction is 0 unless it is significant.
    """
    is_line = upper.mean(axis=0) > MAX_OUTLIER_FRACTION
    first, second = ((mask & ~is_line).astype("f4") for mask in (upper, lower))
    counts, rate = first.sum(axis=(0, 2)), second.mean(axis=(0, 2))
    excess = _sum_diagonal_products(first, second, column_lag) - counts * rate
    margin = PIXEL_THRESHOLD_SIGMA * np.sqrt(counts * rate) + MIN_CLUSTERED_COUNT
    return np.asarray(excess * (excess > margin) / (counts * (1 - rate)).clip(1))


def _subtract_mean(values: Array, mask: Array) -> Array:
    values = np.where(mask, values, 0)
    counts = mask.sum(axis=(0, 2), keepdims=True, dtype="f4").clip(1)
    return np.asarray((values - values.sum(axis=(0, 2), keepdims=True) / counts) * mask)


def _sum_products(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("rbc,rbc->b", first, second), float)


def _sum_diagonal_products(upper: Array, lower: Array, lag: int) -> Array:
    """Return the mean of the sums along both diagonals."""
    left, right = np.s_[..., :-lag], np.s_[..., lag:]
    total = _sum_products(upper[left], lower[right]) + _sum_products(upper[right], lower[left])
    return np.asarray(total / 2)
