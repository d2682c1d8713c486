"""Restores faint features that span several pixels: small windows, and whole lines."""

import math
from functools import reduce
from typing import Any, cast

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array, index_along_axis, split_into_blocks
from fidnet_runtime.core.buffers import allocate_array
from fidnet_runtime.core.statistics import measure_noise_limit
from fidnet_runtime.core.thresholds import (
    CONFIRMED_THRESHOLD_SIGMA,
    MIN_RESTORED_SIGMA,
    SAMPLE_THRESHOLD_SIGMA,
    WINDOW_THRESHOLD_SIGMA,
)
from fidnet_runtime.inference.parameters import DecoderParameters

WINDOW_SIDES = (2, 4)  # pixels
CODES_PER_SIGMA = 256  # the sum of 16 clipped residuals then fits 16 bits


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
    if module is not np:  # a trace cannot add in place
        return cast(
            Array, values + shift_array(module, values, 1, 1) + shift_array(module, values, 1, -1)
        )
    sums = values * 1
    sums[:, 1:] += values[:, :-1]
    sums[:, :-1] += values[:, 1:]
    return sums


def _sum_windows(module: Any, values: Array, side: int, direction: int) -> Array:
    """Sum the `side` x `side` pixels that end at each one, or with a `direction` of -1, begin."""
    for axis in (0, 2):
        for step in (1, 2)[: side // 2]:
            values = values + shift_array(module, values, axis, direction * step)
    return values


class WindowScreen:
    """Finds the largest residuals of three-band windows, in a buffer of the shape of `like`.

    The sums are stored as 16-bit integers, which halves the time of adding them up.
    """

    def __init__(self, engine: GraphEngine, decoder: DecoderParameters, like: Array) -> None:
        self._engine, self._module = engine, engine.array_module
        unit = math.sqrt(3) * decoder.sample_scale * decoder.window_scale
        self._scale, self._weight = (
            engine.to_device(vector[:, None].repeat(1 if engine.is_traced else like.shape[2], 1))
            for vector in (decoder.window_scale, CODES_PER_SIGMA * decoder.sliding_scale / unit)
        )
        if not engine.is_traced:
            self._sums = allocate_array(like, dtype="i2")
            self.has_window = allocate_array(like, like.shape[::2], bool)

    def add_scores(self, rows: slice, scores: Array) -> None:
        """Take these rows' residuals in sigmas, and mark where `restore` could restore a window."""
        if self._engine.is_traced:
            sums = _sum_adjacent_bands(self._module, scores) * self._scale
            self._sums = sums.clip(-MIN_RESTORED_SIGMA, MIN_RESTORED_SIGMA) * self._weight
            return
        for block in split_into_blocks(scores):
            sums = _sum_adjacent_bands(self._module, scores[block])
            sums *= self._scale
            self.has_window[rows][block] = abs(sums).max(axis=1) > MIN_RESTORED_SIGMA
            sums.clip(-MIN_RESTORED_SIGMA, MIN_RESTORED_SIGMA, out=sums)
            sums *= self._weight
            self._sums[rows][block] = sums

    def find_peaks(self) -> Array:
        """Return the (rows, sides, columns) largest mean in sigmas, at a window's first pixel."""
        module, sums = self._module, self._sums

        def measure_bands(bands: slice) -> list[Array]:
            windows, peaks = sums[:, bands], []
            for step in (1, 2):  # each doubles the side
                windows = windows[step:] + windows[:-step]
                windows = windows[..., step:] + windows[..., :-step]
                peaks.append(module.amax(abs(windows), 1))
            return peaks

        blocks = split_into_blocks(sums.swapaxes(0, 1), 2)
        all_peaks = zip(*self._engine.map_blocks(measure_bands, blocks), strict=True)
        zeros, maps = self._engine.to_device(np.zeros(sums.shape[::2])), []
        for side, peaks in zip(WINDOW_SIDES, all_peaks, strict=True):
            peak = self._engine.to_device(reduce(module.maximum, peaks)) / (side * CODES_PER_SIGMA)
            peak = module.concatenate([peak, zeros[: side - 1, side - 1 :]], 0)
            maps.append(module.concatenate([peak, zeros[:, : side - 1]], 1))
        stacked: Array = module.stack(maps, 1)
        return stacked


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
    return np.asarray((_sum_adjacent_bands(np, is_signal.T) > 0) * (score_sums / pixel_counts).T)
