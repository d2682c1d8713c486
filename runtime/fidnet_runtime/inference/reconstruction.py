"""Rebuilds the bands from denoised components, restores what is scene, and bounds every change.

A light graph rebuilds all pixels. The graph `restore` then runs on those that anything has flagged,
or on all of them, with the same result.
"""

from dataclasses import dataclass

import numpy as np

from fidnet_runtime.backends.graph_engine import Consumer, GraphEngine, Tensors
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.core.quality import QualityFlag
from fidnet_runtime.core.thresholds import SAMPLE_THRESHOLD_SIGMA
from fidnet_runtime.inference.features import (
    WINDOW_SIDES,
    WindowScreen,
    estimate_line_signal,
    estimate_window_signal,
    select_windows,
)
from fidnet_runtime.inference.parameters import MAX_UNFLAGGED_CORRECTION_SIGMA, PipelineParameters
from fidnet_runtime.inference.patches import Mosaic
from fidnet_runtime.inference.rows import EncodedRows, merge_bands, select_bands
from fidnet_runtime.inference.stages import mix_bands, pad_columns, pad_rows

MAX_GATHERED_FRACTION = 0.25  # of the pixels; beyond it, running on all rows is faster
UNLIMITED = 1e30
_PIXEL_INPUTS = ("values", "estimate", "filled", "weight", "level")


@dataclass(frozen=True)
class Reconstruction:
    """The result of the whole sequence.

    Attributes:
        output: all bands, in the unit of the input.
        replaced_count, restored_count: (rows, active bands), the samples that have these flags.
        flags, restored: of the active bands, if they were requested: REPLACED, FILLED and
            DESTRIPED, and the fraction of each residual that was restored.
    """

    rows: EncodedRows
    components: Tensors
    output: Array
    replaced_count: Array
    restored_count: Array
    flags: Array | None
    restored: Array | None


class Reconstructor:
    """Rebuilds one block of rows from `components`, the outputs of `join_tiles`."""

    def __init__(
        self,
        engine: GraphEngine,
        rows: EncodedRows,
        components: Tensors,
        parameters: PipelineParameters,
    ) -> None:
        self._engine, self._rows, self._components = engine, rows, components
        self._parameters, self._source = parameters, rows.source
        self._level, self._decoder = components["level"], parameters.decoder

    def reconstruct(self, needs_flags: bool) -> Reconstruction:
        engine, source, parameters = self._engine, self._source, self._parameters
        normalization, coloring = source.normalization, parameters.noise.coloring
        active, sources = normalization.active, normalization.find_main_sources()
        is_mixed = coloring is not None or len(normalization.dependent) > 0
        inputs = self._describe_bands(active, needs_bounds=not is_mixed)
        inputs["estimate"], is_flagged = self._estimate_bands(inputs)
        if (
            is_flagged is None
            or needs_flags
            or is_mixed
            or is_flagged.mean() > MAX_GATHERED_FRACTION
        ):
            outputs = engine.run(
                "restore", line_codes=self._build_line_codes(sources[active]), **inputs
            )
        else:
            outputs = self._restore_pixels(inputs, is_flagged)
        output, slots = outputs["output"], sources
        if is_mixed:  # the bands are rebuilt only now, so the bounds need a run of their own
            expansion, slots = normalization.build_expansion(), np.arange(len(sources))
            matrix = expansion if coloring is None else coloring @ expansion
            filled = mix_bands(engine, output, source.pixel_mask, matrix.T)
            inputs = self._describe_bands(slots) | {"filled": filled, "sample_scale": 0 * slots}
            scale, center = (
                engine.to_device(inputs[name][:, None]) for name in ("scale", "center")
            )
            inputs |= {
                "estimate": filled * scale + center,
                "line_codes": self._build_line_codes(sources),
            }
            bounded = engine.run("restore", **inputs)
            output = bounded["output"]
            for name in ("flags", "replaced_count"):
                outputs[name] = select_bands(engine, bounded[name], active)
        is_changed = parameters.find_noisy_bands() & ~parameters.is_rejected
        if not is_changed.all():
            output = merge_bands(
                engine, select_bands(engine, output, slots), source.values, ~is_changed
            )
        counts = outputs["replaced_count"], outputs["restored_count"]
        annotations = outputs.get("flags"), outputs.get("restored")
        return Reconstruction(self._rows, self._components, output, *counts, *annotations)

    def _describe_bands(self, bands: Array, needs_bounds: bool = True) -> Tensors:
        """Return the inputs of `restore` for these among all the bands, except the estimate.

        Without bounds, they are in the unit of the decorrelated samples.
        """
        engine, source, decoder = self._engine, self._source, self._decoder
        normalization, noise = source.normalization, self._parameters.noise
        sources, filled = normalization.find_main_sources()[bands], self._rows.repaired.filled
        sigma = (noise.sigma @ abs(normalization.build_expansion()) * normalization.scale)[bands]
        tails = 1 / (decoder.sample_scale * noise.mixed_sigma)[sources]
        # A mostly saturated band shows little noise, so it gets at least the typical margin.
        margin = 2 * SAMPLE_THRESHOLD_SIGMA * np.maximum(sigma, np.median(sigma))
        inputs = {
            "values": select_bands(engine, source.values, bands),
            "filled": filled,
            "weight": select_bands(engine, self._rows.repaired.weight, sources),
            "level": self._level,
            # The estimate has kept the floor of each residual.
            "sample_scale": (decoder.sample_scale / (1 - decoder.floor).clip(1e-3))[sources],
            "window_scale": decoder.window_scale[sources],
            "energy_weight": decoder.energy_weight[sources],
            "energy_threshold": decoder.energy_threshold,
            "center": normalization.center[bands],
            "scale": normalization.scale[bands],
            "noise_limit": SAMPLE_THRESHOLD_SIGMA * tails * sigma,
            "offset_limit": 2 * MAX_UNFLAGGED_CORRECTION_SIGMA * sigma,
            "minimum": select_bands(engine, engine.to_device(source.minimum), bands, 0),
            "maximum": select_bands(engine, engine.to_device(source.maximum), bands, 0),
            "ceiling": normalization.ceiling[bands],
            "saturation_limit": normalization.ceiling[bands] - margin,
        }
        if needs_bounds:
            return inputs
        ones = np.ones(len(bands))
        limits = dict.fromkeys(("offset_limit", "maximum", "ceiling"), UNLIMITED * ones)
        return (
            inputs
            | limits
            | {"values": filled, "center": 0 * ones, "scale": ones, "minimum": -UNLIMITED * ones}
        )

    def _build_line_codes(self, sources: Array, mosaic: Mosaic | None = None) -> Array:
        """Return 2 on dead lines, and 1 where a correction is significant or large.

        The buffer is that of all pixels, or of those in `mosaic`.
        """
        engine, parameters, flags = self._engine, self._parameters, []
        for defects in parameters.get_lines(self._source.shape[0]):
            is_striped = defects.find_corrected_lines(parameters.noise.sigma)
            if parameters.pattern:
                is_striped[:, list(parameters.pattern.angles)] = True
            flags.append(np.where(defects.is_dead, np.float32(2), is_striped)[:, sources])
        columns, rows = map(engine.to_device, (pad_columns(flags[0]), pad_rows(flags[1])))
        if engine.is_traced:  # a broadcast constant would be stored whole
            rows = rows[:, :1] * self._source.pixel_mask
        if mosaic:
            shape = (len(rows), *columns.shape)
            columns, rows = (
                mosaic.gather(np.broadcast_to(part, shape)) for part in (columns, rows)
            )
        codes: Array = engine.array_module.maximum(columns, rows)
        return codes

    def _estimate_bands(self, inputs: Tensors) -> tuple[Array, Array | None]:
        """Return the estimate, and unless the run is traced, the mask of the pixels to restore."""
        engine, decoder, source = self._engine, self._decoder, self._source
        loadings = decoder.stack_loadings(self._components["denoised"].shape[1])
        tensors = vars(decoder) | self._components | {"loadings": loadings}
        tensors |= engine.run("detect_signal", cell_sums=self._rows.cell_sums, **tensors)
        screen = WindowScreen(engine, decoder, inputs["filled"])
        outputs = engine.run(
            "reconstruct",
            Consumer("scores", screen.add_scores),
            **inputs | tensors,
            pixel_mask=source.pixel_mask,
            removed_scale=1 - decoder.floor,
        )
        estimate, anchors = outputs["estimate"], select_windows(engine, screen.find_peaks())
        buffers = {"estimate": estimate} | {
            name: inputs[name] for name in ("filled", "weight", "level")
        }
        if source.has_data is None:
            return self._add_window_signal(buffers, inputs, anchors), None
        is_flagged = to_host(outputs["is_suspect"])[:, 0] > 0
        line_masks = self._add_line_signal(outputs, inputs["scale"], source.has_data & ~is_flagged)
        is_flagged |= to_host(screen.has_window) | line_masks[0] | line_masks[1][:, None]
        is_flagged |= to_host(self._rows.repaired.is_repaired)[:, 0]
        tops, sides, lefts = np.nonzero(to_host(anchors))
        if len(tops):
            mosaic = Mosaic(engine, tops, lefts, (max(WINDOW_SIDES),) * 2, is_flagged.shape)
            is_first = mosaic.row_offsets + mosaic.column_offsets == 0
            anchors = np.stack([is_first & (mosaic.expand(sides) == index) for index in (0, 1)], 1)
            patches = {name: mosaic.gather(buffer) for name, buffer in buffers.items()}
            restored = self._add_window_signal(patches, inputs, engine.to_device(anchors))
            mosaic.scatter(restored, estimate, mosaic.is_inside)
            mosaic.mark(is_flagged)
        if np.isfinite(inputs["ceiling"]).any():
            ceiling = engine.to_device(inputs["ceiling"][:, None])
            is_flagged |= to_host((inputs["values"] >= ceiling).any(axis=1))
        return estimate, is_flagged & source.has_data

    def _add_window_signal(self, buffers: Tensors, inputs: Tensors, anchors: Array) -> Array:
        """Return the estimate among `buffers`, with the mean residual of the selected windows."""
        decoder = self._decoder
        sigma = inputs["scale"] * (1 - decoder.floor).clip(1e-3) / decoder.sliding_scale
        scale, center, sigma = (
            self._engine.to_device(vector[:, None])
            for vector in (inputs["scale"], inputs["center"], sigma)
        )
        removed = (buffers["filled"] * scale + (center - buffers["estimate"])) * buffers["weight"]
        sigma = sigma * buffers["level"]
        signal = estimate_window_signal(self._engine, removed / sigma, anchors)
        restored: Array = buffers["estimate"] + signal * sigma
        return restored

    def _add_line_signal(self, outputs: Tensors, scale: Array, is_counted: Array) -> list[Array]:
        """Add the signal along columns and rows to the estimate, and return the masks of those."""
        decoder, sigma, masks = self._decoder, self._parameters.noise.mixed_sigma, []
        all_sums = to_host(outputs["column_scores"].sum(axis=0)), to_host(outputs["row_scores"]).T
        for axis, sums in enumerate(all_sums):
            size = self._source.shape[1 - axis]
            signal = estimate_line_signal(
                sums[:, :size] / (decoder.sample_scale * sigma)[:, None],
                is_counted.sum(axis=axis)[:size],
                self._parameters.outliers.skewness,
            )
            masks.append(np.pad(signal.any(axis=1), (0, sums.shape[1] - size)))
            if len(lines := np.flatnonzero(masks[-1])):
                step = self._engine.to_device(signal[lines] * sigma * scale * (1 - decoder.floor))
                estimate, level = (
                    buffer.swapaxes(0, 2 - 2 * axis)
                    for buffer in (outputs["estimate"], self._level)
                )
                estimate[lines] += step[..., None] * level[lines]
        return masks

    def _restore_pixels(self, inputs: Tensors, is_flagged: Array) -> Tensors:
        """Run `restore` on the flagged pixels. The others keep their estimate."""
        output = inputs["estimate"]
        counts = np.zeros((2, *output.shape[:2]))
        rows, columns = np.nonzero(is_flagged)
        if len(rows):
            mosaic = Mosaic(self._engine, rows, columns, (1, 1), is_flagged.shape)
            patches = {name: mosaic.gather(inputs[name]) for name in _PIXEL_INPUTS}
            patches["line_codes"] = self._build_line_codes(np.arange(output.shape[1]), mosaic)
            outputs = self._engine.run("restore", **inputs | patches)
            mosaic.scatter(outputs["output"], output)
            flags = mosaic.list_centers(outputs["flags"]) % int(QualityFlag.DESTRIPED)
            for count, mask in zip(
                counts, (flags > 0, mosaic.list_centers(outputs["restored"]) > 0.5), strict=True
            ):
                pixels, bands = np.nonzero(to_host(mask))
                np.add.at(count, (rows[pixels], bands), 1)
        assert self._source.has_data is not None
        rows, columns = np.nonzero(~self._source.has_data)
        if len(rows):
            output[rows, :, columns] = inputs["values"][rows, :, columns]
        return {"output": output, "replaced_count": counts[0], "restored_count": counts[1]}
