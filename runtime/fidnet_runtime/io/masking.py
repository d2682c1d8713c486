"""Masks a file's no-data samples on reading, and converts results for storage."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fidnet_runtime.core.arrays import Array, cast_without_wrapping
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.core.nodata import find_nodata
from fidnet_runtime.io import Source, translate_read_errors
from fidnet_runtime.io.metadata import Metadata


def can_hold(dtype: np.dtype[Any], value: float) -> bool:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return bool(np.isfinite(dtype.type(value)) == np.isfinite(value))
    return float(value).is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _list_markers(metadata: Metadata, dtype: np.dtype[Any]) -> list[Any]:
    declared = (value for value in (metadata.nodata, *metadata.extra_nodata) if value is not None)
    return [dtype.type(value) for value in declared if can_hold(dtype, value)]


def mask_nodata(
    block: Array, metadata: Metadata, band_axis: int, pixel_mask: Array | None = None
) -> Array:
    """Return the block, with a mask if the metadata make any of its samples a no-data sample."""
    masks = [] if pixel_mask is None else [pixel_mask]
    masks += [block == value for value in _list_markers(metadata, block.dtype)]
    if metadata.good_bands is not None:
        masks.append(metadata.good_bands.reshape(-1, *[1] * (2 - band_axis)) == 0)
    if metadata.valid_range:
        masks += [block < metadata.valid_range[0], block > metadata.valid_range[1]]
    if not (masks := [mask for mask in masks if mask.any()]):
        return block
    combined = np.zeros_like(block, bool)
    for mask in masks:
        combined |= mask
    return np.ma.MaskedArray(block, combined)


@dataclass(frozen=True)
class NodataMasker:
    """`user_nodata` is the user's no-data value, which counts besides the file's own.

    If the result `has_one_marker`, it can declare no second value and no valid range. No-data
    samples that were marked in those ways then get the no-data value.
    """

    source: Source
    user_nodata: float | None
    has_one_marker: bool = False

    @property
    def _rules(self) -> Metadata:
        metadata = self.source.metadata
        return (
            metadata
            if self.user_nodata is None
            else replace(metadata, extra_nodata=(*metadata.extra_nodata, self.user_nodata))
        )

    @property
    def nodata(self) -> float | None:
        """What the result declares."""
        declared = self.source.metadata.nodata
        return self.user_nodata if declared is None else declared

    def read(self, rows: slice) -> Array:
        """Read `rows`, masked wherever the file or the user declares no data."""
        with translate_read_errors(self.source.path):
            block = self.source.read(rows)
            pixel_mask = self.source.read_pixel_mask(rows) if self.source.read_pixel_mask else None
        return mask_nodata(block, self._rules, 0, pixel_mask)

    def iterate_blocks(self) -> Iterator[Array]:
        return map(self.read, self.source.iterate_row_blocks())

    def convert_for_storage(self, original: Array, denoised: Array, dtype: np.dtype[Any]) -> Array:
        """Return `denoised` in `dtype`, with no-data samples as they were.

        No valid sample gets a no-data value.
        """
        nodata_mask = ~np.isfinite(denoised)
        if has_nodata := nodata_mask.any():
            denoised = np.where(nodata_mask, 0, denoised)
        if limits := self.source.metadata.valid_range:
            denoised = denoised.clip(*limits)
        result = cast_without_wrapping(denoised, dtype)
        for value in _list_markers(self._rules, dtype):
            if (is_marker := (result == value) & ~nodata_mask).any():
                result[is_marker] = _step_from_marker(value, original[is_marker], dtype)
        if has_nodata:
            result[nodata_mask] = self._convert_nodata(original[nodata_mask], dtype)
            if self.has_one_marker:
                result[nodata_mask & self._is_marked_otherwise(original)] = self.nodata
        return result

    def _is_marked_otherwise(self, samples: Array) -> Array:
        metadata = self.source.metadata
        low, high = metadata.valid_range or (-np.inf, np.inf)
        return np.asarray(
            np.isin(samples, metadata.extra_nodata) | (samples < low) | (samples > high)
        )

    def _convert_nodata(self, samples: Array, dtype: np.dtype[Any]) -> Array:
        if np.can_cast(samples.dtype, dtype):
            return samples
        with np.errstate(over="ignore", invalid="ignore"):
            converted = (
                samples.astype(dtype)
                if dtype.kind == "f"
                else cast_without_wrapping(np.nan_to_num(samples.astype(float)), dtype)
            )
        is_lost = find_nodata(samples.astype(float)) & ~find_nodata(converted.astype(float))
        if is_lost.any():
            if self.nodata is None:
                raise InputError(
                    f"{dtype.name} cannot hold the cube's no-data samples, such as "
                    f"{samples[is_lost][0]}; "
                    "name a value for them with `nodata`"
                )
            converted[is_lost] = self.nodata
        return converted


def _step_from_marker(value: Any, originals: Array, dtype: np.dtype[Any]) -> Array:
    """Return the nearest other value, on the side where each sample was."""
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    upwards = ((originals > value) | (value == limits.min)) & (value != limits.max)
    if dtype.kind != "f":
        return np.where(upwards, min(int(value) + 1, limits.max), max(int(value) - 1, limits.min))
    # Readers allow a few units of rounding when they compare with the no-data value.
    step = max(abs(value) * 8 * limits.eps, limits.tiny)  # type: ignore[union-attr]
    return np.asarray(value + np.where(upwards, step, -step))
