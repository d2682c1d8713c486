"""The noise floor that a matched filter needs to find a material of isolated pixels.

Their spectrum in the result is off by the mean of their noise, and a filter that inverts the
result's covariance weighs that mismatch by the inverse of the floor.
"""

import math

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.inference.parameters import SubspaceParameters

MAX_TARGET_COMPONENT_VARIANCE = 3.0  # a few point targets make no stronger component
MAX_TARGET_COMPONENT_TAILS = 1.2  # in a component with longer ones, sparse counts pass for targets
TARGET_THRESHOLD_SIGMA = 4.25
TARGET_MARGIN_SIGMA = 11.0  # by which the targets' mean score should clear the mismatch
MAX_TARGET_FRACTION = 0.01  # of the pixels; more are the scene's texture


def select_target_components(subspace: SubspaceParameters) -> Array:
    is_weak = subspace.variances < MAX_TARGET_COMPONENT_VARIANCE
    return np.flatnonzero(is_weak & (subspace.tails < MAX_TARGET_COMPONENT_TAILS))[:24]


def estimate_target_floor(scores: Array, pixel_count: int, band_count: int) -> float:
    """Return the floor, given (rows, columns, components) `scores` in sigmas of the local noise."""
    if min(scores.shape[:2]) < 3 or not scores.size:
        return 0.0
    sums = scores[2:] + scores[1:-1] + scores[:-2]
    sums = sums[:, 2:] + sums[:, 1:-1] + sums[:, :-2]
    detail = (scores[1:-1, 1:-1] - sums * (1 / 9)).reshape(-1, scores.shape[2])
    energy = np.einsum("pk,pk->p", detail, detail)
    spectra = detail[np.argpartition(-energy, min(256, len(energy) - 1))[:256]].T
    units = spectra / (np.linalg.norm(spectra, axis=0) + 1e-30)
    direction = units[:, ((units.T @ units).clip(0) ** 6).sum(axis=0).argmax()]
    for _ in range(2):
        direction = spectra @ (direction @ spectra > TARGET_THRESHOLD_SIGMA)
        direction /= np.linalg.norm(direction) + 1e-30
    # Texture stands out in both senses, and about four pixels do by chance.
    along, against = (
        int(np.sum(sign * direction @ spectra > TARGET_THRESHOLD_SIGMA)) for sign in (1, -1)
    )
    count = min(max(0, along - 2 * against - 4), MAX_TARGET_FRACTION * pixel_count)
    return TARGET_MARGIN_SIGMA * math.sqrt(count * band_count) / pixel_count
