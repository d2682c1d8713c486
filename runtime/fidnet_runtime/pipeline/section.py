"""A section's samples on the engine's device, and the bounded samples that the host reads."""

from dataclasses import dataclass, replace

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array, choose_float_dtype
from fidnet_runtime.core.buffers import allocate_array
from fidnet_runtime.core.devices import is_on_gpu, to_device, to_host
from fidnet_runtime.core.nodata import copy_with_nan
from fidnet_runtime.core.quality import QualityFlag
from fidnet_runtime.core.thresholds import MAX_NORMALIZED_MAGNITUDE
from fidnet_runtime.estimation.fill import find_fill, may_have_fill
from fidnet_runtime.estimation.images import sample_evenly, sample_pixels
from fidnet_runtime.inference.annotation import Annotations
from fidnet_runtime.inference.parameters import NormalizationParameters
from fidnet_runtime.inference.tile_layout import round_to_cells

# The largest sample gives a variance to 2%. Among many bands each matters less, so fewer pixels
# do, down to what a regression needs.
MAX_SAMPLE_PIXEL_COUNT, SAMPLE_VALUE_COUNT, MIN_SAMPLE_PIXELS_PER_BAND = 4096, 400_000, 6
MAX_FILL_BAND_COUNT = 48


def gather_pixels(buffer: Array, pixel_index: Array, channels: Array | None = None) -> Array:
    """Return the (channels, pixels) of a (rows, channels, columns) buffer, on the host."""
    _, channel_count, column_count = buffer.shape
    rows, columns = np.divmod(pixel_index, column_count)
    starts = to_device(rows * channel_count * column_count + columns, like=buffer, dtype=np.intp)
    channels = np.arange(channel_count) if channels is None else channels
    steps = to_device(channels[:, None] * column_count, like=buffer, dtype=np.intp)
    return to_host(buffer.take(steps + starts))


def gather_images(buffer: Array, shape: tuple[int, int], channels: Array | slice) -> Array:
    """Return (channels, rows, columns) of such a buffer without its padding, on the host."""
    return np.ascontiguousarray(to_host(buffer[: shape[0], channels, : shape[1]]).swapaxes(0, 1))


@dataclass(frozen=True)
class Section:
    """Rows and columns that share their statistics.

    Attributes:
        values: (rows, bands, columns) floats, with NaN for nodata, for fill, and in the padding
            to whole cells.
        shape: the rows and columns without the padding.
        sample_index, spectra: the flat indices of pixels from all over it, and their (bands,
            pixels) values.
        fill: the mask of the pixels that hold undeclared fill, and their values.
    """

    values: Array
    shape: tuple[int, int]
    sample_index: Array
    spectra: Array
    fill: tuple[Array, Array] | None = None

    @classmethod
    def load(cls, samples: Array, engine: GraphEngine) -> "Section":
        """Copy (bands, rows, columns) `samples`, which may be masked, to the engine's device."""
        samples = to_host(samples) if is_on_gpu(samples) and not engine.on_gpu else samples
        band_count, row_count, column_count = samples.shape
        padded_shape = (round_to_cells(row_count), band_count, round_to_cells(column_count))
        values = allocate_array(samples, padded_shape, choose_float_dtype(samples.dtype))
        values[row_count:] = values[..., column_count:] = np.nan
        copy_with_nan(samples, values[:row_count, :, :column_count].swapaxes(0, 1))
        section = cls._draw_sample(values, (row_count, column_count))
        if not len(bands := section.varying_bands):
            return section
        if not may_have_fill(
            gather_images(values, section.shape, bands[sample_evenly(len(bands), 3)])
        ):
            return section
        bands = bands[sample_evenly(len(bands), MAX_FILL_BAND_COUNT)]
        if not (fill_mask := find_fill(gather_images(values, section.shape, bands))).any():
            return section
        pixels = values[:row_count, :, :column_count].swapaxes(1, 2)
        mask = to_device(fill_mask, like=values, dtype=bool)
        fill = mask, pixels[mask]
        pixels[mask] = np.nan
        return replace(cls._draw_sample(values, section.shape), fill=fill)

    @classmethod
    def _draw_sample(cls, values: Array, shape: tuple[int, int]) -> "Section":
        band_count, candidates = values.shape[1], np.zeros(values.shape[::2], bool)
        has_data = np.isfinite(gather_images(values, shape, sample_evenly(band_count, 7))).any(
            axis=0
        )
        candidates[: shape[0], : shape[1]] = has_data if has_data.any() else True
        count = max(SAMPLE_VALUE_COUNT // band_count, MIN_SAMPLE_PIXELS_PER_BAND * band_count)
        index = sample_pixels(candidates, min(count, MAX_SAMPLE_PIXEL_COUNT))
        spectra = gather_pixels(values, index)
        is_valid = np.isfinite(spectra).any(axis=0)
        return cls(values, shape, index[is_valid], spectra.compress(is_valid, axis=1))

    @property
    def varying_bands(self) -> Array:
        lowest = np.fmin.reduce(self.spectra, axis=1, initial=np.inf)
        return np.flatnonzero(lowest < np.fmax.reduce(self.spectra, axis=1, initial=-np.inf))

    def get_graph_normalization(
        self, normalization: NormalizationParameters
    ) -> NormalizationParameters:
        is_fp32 = self.values.dtype == np.float32
        return normalization if is_fp32 else normalization.to_normalized_unit()

    def get_graph_values(
        self, normalization: NormalizationParameters
    ) -> tuple[Array, NormalizationParameters]:
        """Return the values in FP32, and the normalization that applies to them.

        Wider types are normalized first, since FP32 would lose their noise under a large offset.
        """
        if self.values.dtype == np.float32:
            return self.values, normalization
        center, scale = (
            to_device(array[:, None], like=self.values, dtype=self.values.dtype)
            for array in (normalization.center, normalization.scale)
        )
        normalized = allocate_array(self.values)
        with np.errstate(over="ignore"):
            for row, target in zip(self.values, normalized, strict=True):
                target[...] = ((row - center) / scale).clip(
                    -MAX_NORMALIZED_MAGNITUDE, MAX_NORMALIZED_MAGNITUDE
                )
        return normalized, normalization.to_normalized_unit()

    def write_result(
        self, output: Array, graph_values: Array, normalization: NormalizationParameters
    ) -> Array:
        """Return the graphs' `output` as (bands, rows, columns) in the section's own type.

        A section of a wider type is overwritten, except where the output equals `graph_values`.
        """
        if self.values.dtype != np.float32:
            center, scale = (
                to_device(array[:, None], like=output, dtype=self.values.dtype)
                for array in (normalization.center, normalization.scale)
            )
            for row, before, after in zip(self.values, graph_values, output, strict=True):
                np.copyto(row, after * scale + center, where=after != before)
            output = self.values
        return self.crop_result(output)

    def crop_annotations(self, buffers: Annotations | None) -> Annotations:
        """Return them as (bands, rows, columns). None is for a section that was not denoised."""
        if buffers is None:
            flags = ~np.isfinite(self.values) * np.uint8(QualityFlag.NO_DATA)
            buffers = Annotations(np.full_like(self.values, np.nan, np.float32), flags)
        errors, flags = (
            buffer[: self.shape[0], :, : self.shape[1]].swapaxes(0, 1) for buffer in buffers
        )
        return Annotations(errors, flags.astype(np.uint8))

    def crop_result(self, output: Array) -> Array:
        """Return a (bands, rows, columns) view of `output`, with the fill written into it."""
        pixels = output[: self.shape[0], :, : self.shape[1]].swapaxes(1, 2)
        if self.fill:
            pixels[self.fill[0]] = self.fill[1]
        return pixels.transpose(2, 0, 1)
