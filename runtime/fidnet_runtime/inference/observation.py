"""What the repair observes: the normalized samples less line offsets, and the missing ones."""

import math
from typing import cast

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.thresholds import MAX_NORMALIZED_MAGNITUDE
from fidnet_runtime.inference.parameters import Lines, StuckValues
from fidnet_runtime.inference.rows import InputRows, select_bands
from fidnet_runtime.inference.samples import SampleList, SampleSet, find_samples
from fidnet_runtime.inference.stages import pad_columns, pad_rows, scale_rows


def mask_stuck_values(engine: GraphEngine, rows: InputRows, stuck: StuckValues) -> Array:
    """Return the active bands of `rows`, with NaN in place of stuck values."""
    active, module = rows.normalization.active, engine.array_module
    values, scale = select_bands(engine, rows.values, active), rows.normalization.scale[active]
    if not stuck.radius.any():
        return values
    centers = stuck.center * scale + rows.normalization.center[active]
    rounding_error = 3e-7 * abs(centers)
    radii = np.maximum(stuck.radius * scale, rounding_error) * (stuck.radius > 0)
    bands = np.flatnonzero(radii.any(axis=0) | engine.is_traced)
    masked = select_bands(engine, values, bands)
    first, second = (
        abs(masked - engine.to_device(center[bands, None])) < engine.to_device(radius[bands, None])
        for center, radius in zip(centers, radii, strict=True)
    )
    masked = cast(Array, module.where(first | second, math.nan, masked))
    if len(bands) == len(active):
        return masked
    values = values.copy() if values is rows.values else values
    values[:, bands] = masked
    return values


class ObservedSamples:
    """The active bands' `values` in the normalized unit, less the offsets of `lines`."""

    def __init__(self, engine: GraphEngine, rows: InputRows, values: Array, lines: Lines) -> None:
        self._engine, self._rows, self._values = engine, rows, values
        active = rows.normalization.active
        center, scale = rows.normalization.center[active], rows.normalization.scale[active]
        columns, row_offset = (np.where(line.is_dead, np.nan, line.offset) for line in lines)
        self._gain = 1 / scale
        self._column_term = engine.to_device(-pad_columns(columns) - (center / scale)[:, None])
        self._row_term = engine.to_device(-pad_rows(row_offset)) if row_offset.any() else None
        self._has_dead_lines = any(line.is_dead.any() for line in lines)

    def normalize_all(self) -> Array:
        """Return a new buffer, with NaN on dead lines and zeros at the pixels without data."""
        buffer = scale_rows(self._engine, self._values, self._gain[:, None], self._column_term)
        if self._row_term is not None:
            buffer = scale_rows(self._engine, buffer, None, self._row_term, is_in_place=True)
        return self._rows.clear_empty_pixels(buffer)

    def gather(self, samples: SampleSet) -> Array:
        """Return what `normalize_all` has at `samples`."""
        values: Array = samples.gather(self._values) * samples.select(self._gain)
        values = values + samples.gather(self._column_term[None])
        return values if self._row_term is None else values + samples.gather(self._row_term)

    def find_missing(self, normalized: Array) -> SampleSet:
        """Return the samples that are nodata, stuck, on a dead line, or too large to square."""
        engine, rows = self._engine, self._rows
        if rows.is_complete and self._values is rows.values and not self._has_dead_lines:
            extent = np.maximum(abs(rows.maximum), abs(rows.minimum)) + abs(
                rows.normalization.center
            )
            if (extent * self._gain < MAX_NORMALIZED_MAGNITUDE / 2).all():
                return SampleList(engine, engine.to_device(np.zeros(0), "int64"), normalized.shape)
        return find_samples(engine, normalized, MAX_NORMALIZED_MAGNITUDE)
