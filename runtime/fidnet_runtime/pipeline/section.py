"""A section's samples on the engine's device, and the bounded samples that the host reads."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array, choose_float_dtype
from fidnet_runtime.core.buffers import allocate_array
from fidnet_runtime.core.devices import is_on_gpu, to_device, to_host
from fidnet_runtime.core.nodata import copy_with_nan, reduce_extreme
from fidnet_runtime.core.statistics import MEDIAN_SQUARE, QUANTIZATION_VARIANCE
from fidnet_runtime.core.thresholds import MAX_NORMALIZED_MAGNITUDE
from fidnet_runtime.estimation.fill import find_fill, may_have_fill
from fidnet_runtime.estimation.images import sample_evenly, sample_pixels
from fidnet_runtime.estimation.normalization import estimate_quantization
from fidnet_runtime.inference.annotation import Annotations
from fidnet_runtime.inference.parameters import NormalizationParameters
from fidnet_runtime.inference.rows import InputRows
from fidnet_runtime.inference.tile_layout import round_to_cells

# The largest sample gives a variance to 2%. Among many bands each matters less, so fewer pixels
# do, down to what a regression needs.
MAX_SAMPLE_PIXEL_COUNT, SAMPLE_VALUE_COUNT, MIN_SAMPLE_PIXELS_PER_BAND = 4096, 400_000, 6
MAX_FILL_BAND_COUNT = 48
MIN_STEP_COUNT = 64


def gather_pixels(buffer: Array, pixel_index: Array, channels: Array | None = None) -> Array:
    """Return the (channels, pixels) of a (rows, channels, columns) buffer, on the host."""
    rows, columns = (
        to_device(positions, like=buffer, dtype=np.intp)
        for positions in np.divmod(pixel_index, buffer.shape[2])
    )
    spectra = to_host(buffer[rows, :, columns]).T
    return np.ascontiguousarray(spectra if channels is None else spectra[channels])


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
        has_data, valid_count: the mask of the pixels that have a valid sample, with the padding,
            and each band's number of those samples.
        sample_index, spectra: the flat indices of pixels from all over it, and their (bands,
            pixels) values.
        fill: the mask of the pixels that hold undeclared fill, and their values.
    """

    values: Array
    shape: tuple[int, int]
    has_data: Array
    valid_count: Array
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
        may_have_nodata = copy_with_nan(
            samples, values[:row_count, :, :column_count].swapaxes(0, 1)
        )
        section = cls._draw_sample(values, (row_count, column_count), may_have_nodata)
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
        return replace(cls._draw_sample(values, section.shape, True), fill=fill)

    @classmethod
    def _draw_sample(
        cls, values: Array, shape: tuple[int, int], may_have_nodata: bool
    ) -> "Section":
        band_count, has_data = values.shape[1], np.zeros(values.shape[::2], bool)
        has_data[: shape[0], : shape[1]], valid_count = True, np.full(band_count, math.prod(shape))
        if may_have_nodata:
            is_valid = np.isfinite(values)
            has_data = to_host(is_valid.any(axis=1))
            valid_count = to_host(is_valid.sum(axis=0, dtype=np.int32).sum(axis=1))
        count = max(SAMPLE_VALUE_COUNT // band_count, MIN_SAMPLE_PIXELS_PER_BAND * band_count)
        index = sample_pixels(has_data, min(count, MAX_SAMPLE_PIXEL_COUNT))
        return cls(values, shape, has_data, valid_count, index, gather_pixels(values, index))

    @cached_property
    def pixel_count(self) -> int:
        return int(self.has_data.sum())

    @property
    def valid_pixel_mask(self) -> Array:
        """`has_data` without the padding."""
        return self.has_data[: self.shape[0], : self.shape[1]]

    @cached_property
    def varying_bands(self) -> Array:
        lowest = np.fmin.reduce(self.spectra, axis=1, initial=np.inf)
        return np.flatnonzero(lowest < np.fmax.reduce(self.spectra, axis=1, initial=-np.inf))

    def measure_step_sigma(self, bands: Array) -> Array:
        """Return a bound on the noise of these bands, from the steps between adjacent pixels."""
        index = self.sample_index[::4]
        index = index if len(index) > MIN_STEP_COUNT else self.sample_index
        distance = self.values.shape[2] if self.shape[0] > 1 else 1
        here, above = (
            gather_pixels(self.values, pixels, bands) for pixels in (index, abs(index - distance))
        )
        with np.errstate(over="ignore", invalid="ignore"):
            steps = np.sort(abs(here.astype(float) - above), axis=1)
        counts = np.isfinite(steps).sum(axis=1)
        steps = np.nan_to_num(steps, posinf=0)
        sigma = steps[np.arange(len(steps)), counts // 2] / math.sqrt(2 * MEDIAN_SQUARE)
        return np.asarray(np.where(sigma > 0, sigma, steps.sum(axis=1) / counts.clip(1)))

    def bound_noise(self, bands: Array) -> Array:
        """Return the standard error of bands that are left unchanged, whose noise is unknown.

        It is the sigma of their steps or, without adjacent samples, their spread. It is at least
        that of the quantization.
        """
        if not (len(bands) and len(self.sample_index)):
            return np.zeros(len(bands))
        ordered = np.sort(self.spectra, axis=1).astype(float)
        quantization = estimate_quantization(ordered)[bands] * math.sqrt(QUANTIZATION_VARIANCE)
        sigma = self.measure_step_sigma(bands)
        with np.errstate(over="ignore"):
            spread = np.nan_to_num(np.fmax.reduce(ordered, 1) - ordered[:, 0])[bands] / 4
        is_sparse = self.valid_count[bands] ** 2 < MIN_STEP_COUNT * self.pixel_count
        return np.maximum(np.where(is_sparse, spread, sigma), quantization).clip(0, 1e38)

    def to_input_rows(
        self, engine: GraphEngine, normalization: NormalizationParameters
    ) -> InputRows:
        """Return the samples in FP32.

        Wider types are normalized first, since FP32 would lose their noise under a large offset.
        """
        values = self.values
        if values.dtype != np.float32:
            center, scale = (
                to_device(array[:, None], like=values, dtype=values.dtype)
                for array in (normalization.center, normalization.scale)
            )
            values, normalization = allocate_array(values), normalization.to_normalized_unit()
            with np.errstate(over="ignore"):
                for row, target in zip(self.values, values, strict=True):
                    target[...] = ((row - center) / scale).clip(
                        -MAX_NORMALIZED_MAGNITUDE, MAX_NORMALIZED_MAGNITUDE
                    )
        minimum, maximum = (
            np.nan_to_num(
                to_host(reduce_extreme(reduce_extreme(values, 0, is_maximum), 1, is_maximum))
            )
            for is_maximum in (False, True)
        )
        pixel_mask = engine.to_device(self.has_data[:, None])
        is_complete = bool(self.valid_count.min() == self.pixel_count)
        return InputRows(
            values,
            self.shape,
            normalization,
            pixel_mask,
            minimum,
            maximum,
            self.has_data,
            is_complete,
        )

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

    def crop_annotations(self, buffers: Annotations) -> Annotations:
        """Return them as (bands, rows, columns)."""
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
