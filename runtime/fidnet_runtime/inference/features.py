"""Restores faint features that span several pixels: small windows, and whole lines."""

import math
from typing import Any

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array, index_along_axis
from fidnet_runtime.core.statistics import measure_noise_limit
from fidnet_runtime.core.thresholds import (
    CONFIRMED_THRESHOLD_SIGMA,
    SAMPLE_THRESHOLD_SIGMA,
    WINDOW_THRESHOLD_SIGMA,
)

WINDOW_SIDES = (2, 4)  # pixels


def shift_array(module: Any, values: Array, axis: int, distance: int) -> Array:
    """Return `values` moved towards higher indices by `distance`, with zeros at the vacated end."""
    size = values.shape[axis]
    count = min(abs(distance), size)
    zeros = module.zeros_like(values[index_along_axis(axis, slice(count))])
    if distance > 0:
        parts = [zeros, values[index_along_axis(axis, slice(size - count))]]
    else:
        parts = [values[index_along_axis(axis, slice(count, size))], zeros]
    shifted: Array = module.concatenate(parts, axis)
    return shifted


def _sum_adjacent_bands(module: Any, values: Array) -> Array:
    sums: Array = values + shift_array(module, values, 1, 1) + shift_array(module, values, 1, -1)
    return sums


def _sum_windows(module: Any, values: Array, side: int, direction: int) -> Array:
    """Sum the `side` x `side` pixels that end at each one, or with a `direction` of -1, begin."""
    for axis in (0, 2):
        for step in (1, 2)[: side // 2]:
            values = values + shift_array(module, values, axis, direction * step)
    return values


def select_windows(engine: GraphEngine, window_peak: Array) -> Array:
    """Return (rows, sides, columns) maps of 1 at the first pixel of each window to restore.

    A window must be significant, and the most significant of all that could overlap it.
    """
    module = engine.array_module
    nearby = module.maximum(window_peak[:, :1], window_peak[:, 1:])
    for axis in (0, 2):
        for step in (1, 2):
            shifted = (shift_array(module, nearby, axis, sign * step) for sign in (1, -1))
            nearby = module.maximum(nearby, module.maximum(*shifted))
    return engine.to_device(
        (window_peak > WINDOW_THRESHOLD_SIGMA) & (nearby < window_peak * (1 + 1e-6))
    )


def estimate_window_signal(engine: GraphEngine, scores: Array, anchors: Array) -> Array:
    """Return each selected window's mean residual, in the bands around those where it stands out.

    Args:
        scores: the residuals in sigmas. Large ones are restored one by one, and count little here.
        anchors: from `select_windows`.
    """
    module, signal = engine.array_module, 0 * scores[:, :1]
    scores = scores.clip(-CONFIRMED_THRESHOLD_SIGMA, CONFIRMED_THRESHOLD_SIGMA)
    for index, side in enumerate(WINDOW_SIDES):
        sums = _sum_windows(module, scores, side, -1) * anchors[:, index : index + 1]
        limit = WINDOW_THRESHOLD_SIGMA * side * math.sqrt(3)
        is_significant = engine.to_device(abs(_sum_adjacent_bands(module, sums)) > limit)
        means = sums * _sum_adjacent_bands(module, is_significant).clip(0, 1) * (1 / side**2)
        signal = signal + _sum_windows(module, means, side, 1)
    return signal


def estimate_line_signal(score_sums: Array, pixel_counts: Array, skewness: Array) -> Array:
    """Return the (lines, bands) mean residual of each line where that is signal, on the host.

    That needs two adjacent bands. One band's line is what remains of a stripe.

    Args:
        score_sums: (bands, lines) residuals in sigmas, over `pixel_counts` pixels.
    """
    pixel_counts = pixel_counts.clip(1)
    scores = score_sums / np.sqrt(pixel_counts)
    limit = measure_noise_limit(
        _sum_adjacent_bands(np, scores.T).T,
        3,
        skewness / np.sqrt(pixel_counts.max()),
        SAMPLE_THRESHOLD_SIGMA,
    )
    shared = np.minimum(abs(scores[1:]), abs(scores[:-1])) * (scores[1:] * scores[:-1] > 0)
    is_pair = 3 * shared > limit[1:, None]
    is_signal = np.pad(is_pair, [(1, 0), (0, 0)]) | np.pad(is_pair, [(0, 1), (0, 0)])
    return np.asarray(_sum_adjacent_bands(np, is_signal.T) * (score_sums / pixel_counts).T)
