"""Detects abrupt changes of a cube's noise or scene, which need separate statistics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import is_on_gpu, to_host
from fidnet_runtime.core.nodata import to_float_with_nan
from fidnet_runtime.tiling.rows import concatenate_rows

_MIN_ROW_COUNT, _MIN_PIXEL_COUNT = 16, 8000  # on each side
_BAND_GROUP_COUNT, _SAMPLE_COLUMN_COUNT = 12, 96
_NEAR_DISTANCE, _FAR_DISTANCE = 4, 16
_MIN_NOISE_STEP = 0.3  # a mean of log ratios
_SINGLE_GROUP_FACTOR = 5.0  # times that, if only one group of bands changes
_MIN_ABRUPTNESS = 0.8  # the fraction of a step that the nearest rows show
_NULL_THRESHOLD = 3.0  # times the median step: a smaller one is no change
_SPLICE_THRESHOLD = 1.7


def _sample_block(block: Array) -> Array:
    """Return some columns of runs of three adjacent bands from all over the spectrum."""
    band_count, row_count, column_count = block.shape
    step = max(3, band_count // _BAND_GROUP_COUNT)
    block = block[: band_count // step * step, :, :: max(1, column_count // _SAMPLE_COLUMN_COUNT)]
    # A copy in the order of memory reads each cache line once.
    runs = block.reshape(-1, step, *block.shape[1:])[:, :3].copy(order="K")
    return runs.reshape(-1, row_count, block.shape[2])


def find_first_change(blocks: Sequence[Array]) -> int | None:
    """Return the first row of the second part of consecutive (bands, rows, columns) `blocks`."""
    (bands, _, columns), rows = blocks[0].shape, sum(block.shape[1] for block in blocks)
    margin = max(_MIN_ROW_COUNT, -(-_MIN_PIXEL_COUNT // columns))
    if bands < 3 or rows < 2 * margin or columns < _MIN_ROW_COUNT:
        return None
    sampled = concatenate_rows(list(map(_sample_block, blocks)))
    sampled = to_float_with_nan(to_host(sampled) if is_on_gpu(sampled) else sampled)
    low, middle, high = (sampled[offset::3] for offset in range(3))
    with np.errstate(all="ignore"):  # no-data samples give NaN, which is no change
        scores = np.fmax(
            _score_noise_steps(low - middle + (high - middle)), _score_splices(low + middle + high)
        )
    scores = np.nan_to_num(scores[margin : rows - margin + 1])
    change_rows = np.flatnonzero(scores > 1)
    return (
        int(margin + change_rows[0] + scores[change_rows[0] :][:_FAR_DISTANCE].argmax())
        if change_rows.size
        else None
    )


def _compute_nanmean(values: Any, axis: int | tuple[int, ...], keepdims: bool = False) -> Array:
    """np.nanmean warns of empty slices in a way that one thread alone cannot silence."""
    means = values.mean(axis, keepdims=keepdims)
    if not np.isfinite(means).all():
        counts = np.isfinite(values).sum(axis, keepdims=keepdims)
        values = np.where(np.isnan(values), 0, values)
        means = values.sum(axis, keepdims=keepdims) / counts
    return means  # type: ignore[no-any-return]


def _score_noise_steps(curvature: Array) -> Array:
    noise = np.log(_compute_nanmean(abs(curvature[..., 1:] - curvature[..., :-1]), axis=2))
    noise[np.isinf(noise)] = np.nan

    def measure_step(distance: int) -> Array:
        padded = np.pad(noise, [(0, 0), (distance, distance)], constant_values=np.nan)
        means = sliding_window_view(padded, distance, axis=1).mean(axis=2)
        steps = np.abs(means[:, distance:] - means[:, :-distance])
        largest = np.fmax.reduce(steps, axis=0) / _SINGLE_GROUP_FACTOR
        return np.asarray(np.fmax(_compute_nanmean(steps, axis=0), largest))

    near, far = measure_step(_NEAR_DISTANCE), measure_step(_FAR_DISTANCE)
    # In sparse counts, the steps are large everywhere.
    minimum = max(
        _MIN_NOISE_STEP,
        _NULL_THRESHOLD * np.median(np.nan_to_num(far[_FAR_DISTANCE:-_FAR_DISTANCE])),
    )
    return np.asarray(
        np.minimum(far, near / _MIN_ABRUPTNESS) * (near > _MIN_ABRUPTNESS * far) / minimum
    )


def _score_splices(images: Array) -> Array:
    """Score each row boundary as a splice, which has one edge where a road has two."""
    jumps = abs(images[:, 1:] - images[:, :-1])
    jumps = _compute_nanmean(
        jumps / _compute_nanmean(jumps, axis=(1, 2), keepdims=True), axis=(0, 2)
    )
    around = sliding_window_view(
        np.pad(jumps, 2 * _NEAR_DISTANCE, constant_values=np.inf), 4 * _NEAR_DISTANCE + 1
    )
    return np.pad(
        jumps / np.delete(around, 2 * _NEAR_DISTANCE, axis=1).max(axis=1) / _SPLICE_THRESHOLD, 1
    )
