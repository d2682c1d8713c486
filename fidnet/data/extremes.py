"""Masks the few samples that would stretch a scene's range, such as a hot pixel's."""

import logging
from dataclasses import replace

import numpy as np

from fidnet.data.scenes import Scene
from fidnet_runtime.training_api import Array

logger = logging.getLogger(__name__)

MAX_EXTREME_FRACTION = 1e-3
MIN_GAP_FRACTION = 0.25  # of the other samples' range; a highlight's values leave no such gap


def find_connected_range(samples: Array) -> tuple[float, float]:
    """Return the range of finite `samples` up to the first wide gap in each tail."""
    count = min(int(MAX_EXTREME_FRACTION * len(samples)) + 1, (len(samples) - 1) // 2)
    ordered = np.partition(samples, [count, len(samples) - 1 - count])
    tails = np.sort(ordered[: count + 1])[::-1], np.sort(ordered[len(samples) - 1 - count :])
    limits = []
    for tail, opposite in zip(tails, tails[::-1], strict=True):
        spans = abs(tail[:-1] - opposite[0])
        is_gap = (abs(np.diff(tail)) > MIN_GAP_FRACTION * spans) & (spans > 0)
        limits.append(float(tail[is_gap.argmax() if is_gap.any() else -1]))
    return limits[0], limits[1]


def mask_extreme_samples(scene: Scene) -> Scene:
    """Return `scene` with NaN for its extreme samples, scaled to 0 to 1 by the others."""
    low, high = find_connected_range(scene.cube[np.isfinite(scene.cube)])
    if not (is_extreme := (scene.cube < low) | (scene.cube > high)).any():
        return scene
    logger.warning("Masked %d extreme samples of %s", is_extreme.sum(), scene.name)
    cube = np.where(is_extreme, np.float32(np.nan), (scene.cube - low) / (high - low))
    noisy = None if scene.noisy is None else (scene.noisy - low) / (high - low)
    return replace(scene, cube=cube, noisy=noisy)
