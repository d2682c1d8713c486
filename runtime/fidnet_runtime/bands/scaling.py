"""From the user's unit to the range of 0 to 1 that the network was trained on.

No-data samples in these cubes are NaN.
"""

from dataclasses import dataclass

import numpy as np

from fidnet_runtime.core.arrays import Array, Float32Array, split_into_blocks
from fidnet_runtime.core.devices import to_device, to_host

# The network never sees more than this, so that no outlier can overflow FP16.
UNIT_LIMIT = 3.0

_BLOCK_SIDE = 16
_SAMPLE_SIZE = 2_000_000
_TAIL_FRACTION = 1e-4
_NEGATIVE_FRACTION = 0.05  # of the range: more than noise can darken a whole block by
_MAX_OUTLIER_RATIO = 2.0
_MIN_PEAK_FRACTION = 1e-3
_MIN_PEAK_RATIO = 5


@dataclass(frozen=True)
class Scale:
    low: float
    span: float

    def to_unit(self, cube: Array) -> Float32Array:
        unit: Array = np.empty(cube.shape, np.float32, like=cube)
        for block in split_into_blocks(cube):
            exact = (cube[block].astype(np.float64) - self.low) / self.span
            unit[block] = exact.clip(-UNIT_LIMIT, UNIT_LIMIT)
        return unit


def estimate_scale(cube: Array) -> Scale:
    """Return the range of a (bands, rows, columns) cube, ignoring no-data samples and outliers."""
    blocks = _sample_blocks(cube)
    values = blocks[~np.isnan(blocks)]
    if values.size == 0:
        return Scale(0.0, 1.0)
    lowest, highest = to_host(
        np.quantile(
            values, to_device([_TAIL_FRACTION, 1 - _TAIL_FRACTION], like=values, dtype=float)
        )
    )

    # The network's output is never negative, and it recognizes dead samples by the value 0.
    # So zero stays zero unless the cube sits on a pedestal or whole areas are negative.
    darkest_area = _find_lowest_median(blocks.reshape(-1, blocks[0, 0].size))
    is_signed = darkest_area < -_NEGATIVE_FRACTION * (highest - lowest)
    low = min(lowest if is_signed else max(0.0, lowest), darkest_area)

    # A bright object has bright neighbours; a hot sample has none.
    confirmed = np.minimum(blocks, np.roll(blocks, (1, 1, 1), axis=(0, 2, 3)))
    confirmed = confirmed[confirmed > low]
    if confirmed.size:
        highest = min(
            highest,
            low + _MAX_OUTLIER_RATIO * (float(np.quantile(confirmed, 1 - _TAIL_FRACTION)) - low),
        )
    high = _detect_saturation_level(values, low, highest)
    span = high - low if high > low else float(values.max() - values.min())
    return Scale(float(low), float(span or abs(low) or 1.0))


def _sample_blocks(cube: Array) -> Array:
    """Return a random sample of (bands, blocks, rows, columns) in float64."""
    bands, rows, columns = cube.shape
    height, width = min(rows, _BLOCK_SIDE), min(columns, _BLOCK_SIDE)
    down, across = -(-rows // height), -(-columns // width)
    block_count = max(1, _SAMPLE_SIZE // (bands * height * width))
    block_indices = np.random.RandomState(0).permutation(down * across)[:block_count]
    tops = np.minimum(block_indices // across * height, rows - height)
    lefts = np.minimum(block_indices % across * width, columns - width)
    corners = (tops * columns + lefts)[:, None, None]
    pixels = to_device(
        corners + np.arange(height)[:, None] * columns + np.arange(width), like=cube, dtype=int
    )
    return cube.reshape(bands, -1).take(pixels, axis=1).astype(np.float64)


def _find_lowest_median(blocks: Array) -> float:
    """Return the lowest median of (blocks, samples), ignoring no-data samples, which sort last."""
    ordered = np.sort(blocks)
    counts = (~np.isnan(blocks)).sum(axis=1)
    block_index = np.arange(len(blocks), like=blocks)
    return float(
        np.nanmin(
            to_host(ordered[block_index, (counts - 1) // 2] + ordered[block_index, counts // 2])
        )
        / 2
    )


def _detect_saturation_level(values: Array, low: float, highest: float) -> float:
    """Return the level of the histogram peak of stuck samples, or else `highest`.

    The network removes impulses well only when they are at 1, as they were in training.
    """
    span = highest - low
    near_top = values[abs(values - highest) < span / 2]
    levels, counts = np.unique(near_top, return_counts=True)
    if counts.size < 2:
        return highest
    second_count, maximum = to_host(np.sort(counts)[-2:])
    is_peak = maximum > max(_MIN_PEAK_FRACTION * values.size, _MIN_PEAK_RATIO * second_count)
    return float(levels[counts.argmax()]) if is_peak else highest
