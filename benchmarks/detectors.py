"""The detectors that scientists run on (rows, columns, bands) cubes, and how they are scored."""

import numpy as np
from scipy.stats import rankdata

from fidnet_runtime.core.arrays import Array


def compute_auc(scores: Array, truth: Array) -> float:
    ranks, is_target = rankdata(scores.ravel()), np.ravel(truth) > 0
    hits = is_target.sum()
    return float(
        (ranks[is_target].sum() - hits * (hits + 1) / 2) / (hits * (is_target.size - hits))
    )


def compute_detection_rate(scores: Array, truth: Array, false_alarm_rate: float) -> float:
    is_target = truth > 0
    return float(np.mean(scores[is_target] > np.quantile(scores[~is_target], 1 - false_alarm_rate)))


def center_spectra(cube: Array) -> Array:
    spectra = cube.reshape(-1, cube.shape[2]).astype(np.float64)
    return np.asarray(spectra - spectra.mean(axis=0))


def compute_precision(cube: Array, loading: float = 0.0) -> Array:
    """`loading` is the fraction of the mean variance that is added to the diagonal."""
    covariance = np.cov(center_spectra(cube).T)
    ridge = max(loading, 1e-14) * np.trace(covariance) / len(covariance)
    return np.linalg.inv(covariance + ridge * np.eye(len(covariance)))
