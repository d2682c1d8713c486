"""Estimates a calibration from dark and white references, which have noise of their own."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fidnet_runtime.calibration.calibration import FULL_SCALE_COUNTS, Calibration
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.core.statistics import compute_median, compute_noise_edge, compute_robust_sigma

_ANOMALY_THRESHOLD_SIGMA = 6.0  # a good pixel exceeds that once in 500 million
_MIN_ANOMALY_FRACTION = 0.005  # of a band's level, for references that have no scatter
_MAX_RESPONSE_ERROR = 0.25  # relative; a pixel with more is not linear enough to calibrate
# Over the variance of the band's other pixels in the dark.
_MIN_VARIANCE_RATIO, _MAX_VARIANCE_RATIO = 0.05, 4.0
_MIN_ROW_COUNT = 16  # fewer give no pixel's own variance
_NEIGHBOR_COUNT = 5  # bands
_EDGE_MARGIN = 1.3
MAX_CLIPPED_ROW_FRACTION = 0.1  # clipping so few samples lowers a pixel's mean by 0.05 sigmas
MAX_HOT_PIXEL_FRACTION = 0.02  # of a band; more saturated pixels are too much light
MAX_CLIPPED_BAND_FRACTION = 0.5


@dataclass(frozen=True)
class _Frame:
    """The (bands, columns) mean of a reference, split into what is smooth and what is not.

    Attributes:
        scatter: each band's standard deviation about `smooth`: fixed pattern and noise together.
        is_anomalous: the pixels that lie far outside that.
    """

    mean: Array
    smooth: Array
    scatter: Array
    is_anomalous: Array

    def apply_wiener_filter(self, variance: Array) -> Array:
        """Return the Wiener estimate, if each band's mean has noise of this variance."""
        kept = (1 - variance / (self.scatter**2 + 1e-30)).clip(0, 1)
        return np.asarray(
            self.smooth + (self.mean - self.smooth) * np.maximum(kept, self.is_anomalous)
        )


def fit_calibration(
    dark: Array | None, white: Array | None, bad_pixel_mask: Array | None, saturation: float
) -> Calibration:
    """Fit (bands, rows, columns) references. `bad_pixel_mask` is (bands, columns)."""
    if dark is None:
        assert bad_pixel_mask is not None
        dark = np.zeros((len(bad_pixel_mask), 1, bad_pixel_mask.shape[1]))
    dark_variances = _estimate_variances(dark)
    dark_frame = _decompose_frame(dark.mean(axis=1, dtype=float), is_relative=False)
    read_variance = compute_median(np.nan_to_num(dark_variances))
    level = dark_frame.apply_wiener_filter(read_variance / dark.shape[1])
    bad = dark_frame.is_anomalous | _has_anomalous_noise(dark_variances, dark.shape[1])
    bad = bad if bad_pixel_mask is None else bad | bad_pixel_mask
    gain, shot_variance = np.ones_like(level), np.zeros_like(read_variance)
    is_clipped = np.zeros_like(bad)
    if white is not None:
        _check_light(white, dark, level)
        saturation = min(saturation, _find_full_scale(white))
        is_clipped = _find_clipped_pixels(white, saturation)
        response = _decompose_frame(white.mean(axis=1, dtype=float) - level, is_relative=True)
        variance = compute_median(np.nan_to_num(_estimate_variances(white)))
        noise = (
            variance / white.shape[1]
            if white.shape[1] > 1
            else _estimate_unshared_variance(response)
        )
        is_weak = ~(abs(response.mean - response.smooth) < _MAX_RESPONSE_ERROR * response.smooth)
        bad = (bad | (response.is_anomalous & is_weak)) & ~is_clipped
        light = response.apply_wiener_filter(noise)
        is_lit = (response.smooth > response.scatter / 2) & (light > 0) & ~is_clipped
        gain = 1 / np.where(is_lit, light, np.nan)
        shot_variance = (variance - read_variance).clip(0) * (dark.shape[1] > 1)
    brightest = (dark if white is None else white).max(axis=1)
    return Calibration(
        level.astype("f4"),
        gain.astype("f4"),
        bad,
        read_variance[:, 0],
        shot_variance[:, 0],
        float(np.nanmax(brightest, initial=0, where=~bad)),
        saturation,
        is_clipped=is_clipped,
    )


def _estimate_variances(rows: Array) -> Array:
    """Return each pixel's variance from row-to-row differences, which ignores lamp drift."""
    steps = np.diff(rows, axis=1)
    return np.asarray(np.einsum("brc,brc->bc", steps, steps) / (2 * max(1, steps.shape[1])), float)


def _has_anomalous_noise(variances: Array, rows: int) -> Array:
    """Mask of the pixels that flicker, or are stuck. Under one count, rounding hides both."""
    nominal = compute_median(np.nan_to_num(variances))
    uniform = (1 + _ANOMALY_THRESHOLD_SIGMA / math.sqrt(rows)) ** 2
    is_anomalous = (variances > max(_MAX_VARIANCE_RATIO, uniform) * nominal) | (
        variances < _MIN_VARIANCE_RATIO * nominal
    )
    return np.asarray(is_anomalous & (nominal > 1) & (rows >= _MIN_ROW_COUNT))


def _decompose_frame(mean: Array, is_relative: bool) -> _Frame:
    """Separate the low-rank part (lamp, vignetting and dust) from each pixel's own pattern."""
    level = compute_median(np.nan_to_num(mean))
    unit = abs(level) + 1e-3 * abs(level).max() + 1e-30 if is_relative else np.ones_like(level)
    shape = np.nan_to_num((mean - level) / unit)
    padded = np.pad(shape, [(_NEIGHBOR_COUNT // 2,) * 2, (0, 0)], "reflect")
    smooth = (
        level + unit * compute_median(sliding_window_view(padded, _NEIGHBOR_COUNT, axis=0))[..., 0]
    )
    steps = np.nan_to_num(np.diff(mean, axis=1, append=mean[:, :1]))
    scale = scatter = np.maximum(
        compute_robust_sigma(steps) / math.sqrt(2), 1e-6 * abs(level) + 1e-30
    )

    def find_anomalous() -> Array:
        limit = np.maximum(_ANOMALY_THRESHOLD_SIGMA * scatter, _MIN_ANOMALY_FRACTION * abs(level))
        return np.asarray(~(abs(mean - smooth) <= limit))

    for _ in range(2):
        smooth = level + scale * _approximate_low_rank(
            (np.where(find_anomalous(), smooth, mean) - level) / scale
        )
        scatter = np.maximum(compute_robust_sigma(np.nan_to_num(mean - smooth)), scale / 2)
    return _Frame(np.where(np.isnan(mean), smooth, mean), smooth, scatter, find_anomalous())


def _approximate_low_rank(frame: Array) -> Array:
    """Return the part of a frame that stands above noise of about unit variance."""
    left, lengths, right = np.linalg.svd(frame, full_matrices=False)
    kept = lengths**2 > _EDGE_MARGIN * compute_noise_edge(*frame.shape) * frame.shape[1]
    return np.asarray((left * lengths * kept) @ right)


def _estimate_unshared_variance(response: _Frame) -> Array:
    """Return the noise variance of a single frame.

    Pixels' gains scatter alike in all bands, and noise does not.
    """
    level = abs(compute_median(response.smooth)) + 1e-30
    pattern = np.quantile(response.scatter / level, 0.1) * level
    return np.asarray((response.scatter**2 - 2 * pattern**2).clip(0))


def _check_light(white: Array, dark: Array, level: Array) -> None:
    light = np.nanmedian(white.mean(axis=1) - level, axis=1)
    if not light.max() > max(
        -light.min(), _ANOMALY_THRESHOLD_SIGMA * math.sqrt(np.nanmedian(_estimate_variances(dark)))
    ):
        raise InputError(
            "the white reference is not brighter than the dark one; check that they are not swapped"
        )


def _find_full_scale(white: Array) -> float:
    """Return the highest count if a converter's range ends there, and otherwise infinity."""
    top = float(np.nanmax(white))
    is_near_end = any(0 <= count - top <= count / 255 for count in FULL_SCALE_COUNTS)
    is_repeated = np.count_nonzero(white == top) > max(1, white.shape[1] / 2)
    return top if is_near_end and is_repeated else math.inf


def _find_clipped_pixels(white: Array, saturation: float) -> Array:
    """Return the (bands, columns) mask of the pixels whose response is unknown."""
    is_clipped = (white >= saturation).mean(axis=1) > MAX_CLIPPED_ROW_FRACTION
    is_affected = is_clipped.sum(axis=1) > 1 + MAX_HOT_PIXEL_FRACTION * white.shape[2]
    if is_affected.mean() > MAX_CLIPPED_BAND_FRACTION:
        raise InputError(
            f"the white reference is saturated in {is_affected.sum()} of {len(white)} bands; "
            "take it with a shorter exposure"
        )
    return np.asarray(is_clipped & is_affected[:, None])
