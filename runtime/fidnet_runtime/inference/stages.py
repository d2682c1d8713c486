"""The stages of the default pipeline. Each turns parameters into graph inputs and runs the graphs.

Buffers are (rows, bands, columns) on the engine's device, padded with NaN to whole cells. No stage
needs to read them, so the camera export can trace these same functions with PyTorch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine, Tensors
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.core.thresholds import SAMPLE_THRESHOLD_SIGMA
from fidnet_runtime.inference.parameters import (
    DecoderParameters,
    LineDefects,
    NoiseParameters,
    NormalizationParameters,
    OutlierParameters,
    PipelineParameters,
    StripePattern,
    StuckValues,
    SubspaceParameters,
)
from fidnet_runtime.inference.refinement import refine_unconverged_pixels
from fidnet_runtime.inference.spatial import (
    SpatialDenoiser,
    compute_residual_fraction,
    count_spatial_components,
    pad_components,
)
from fidnet_runtime.inference.tile_layout import (
    round_to_cells,
)
from fidnet_runtime.tiling.tiles import Predictor, Tiling

Lines = tuple[LineDefects, LineDefects]  # the columns, and the rows


@dataclass(frozen=True)
class RepairedRows:
    """The active bands in the normalized unit, with outliers and missing samples predicted.

    Attributes:
        filled: 0 where `pixel_mask` is.
        weight: the probability that each sample is a measurement.
        pixel_mask: (rows, 1, columns); 1 at the pixels that have data.
        valid_count: each band's finite samples.
        row_weight_sums, row_maximum: (rows, bands); the second is of the values as they came.
    """

    filled: Array
    weight: Array
    pixel_mask: Array
    valid_count: Array
    row_weight_sums: Array
    row_maximum: Array

    @cached_property
    def weight_sum(self) -> Array:
        return np.asarray(to_host(self.row_weight_sums).sum(axis=0, dtype=float))


def build_line_inputs(name: str, columns: Array, rows: Array) -> Tensors:
    """Pad (lines, bands) arrays to whole cells, as the inputs `column_name` and `row_name`."""
    padded_columns = np.zeros((columns.shape[1], round_to_cells(len(columns))), np.float32)
    padded_rows = np.zeros((round_to_cells(len(rows)), rows.shape[1], 1), np.float32)
    padded_columns[:, : len(columns)], padded_rows[: len(rows), :, 0] = columns.T, rows
    return {f"column_{name}": padded_columns, f"row_{name}": padded_rows}


def mask_stuck_values(
    engine: GraphEngine, values: Array, normalization: NormalizationParameters, stuck: StuckValues
) -> tuple[Array, Array]:
    """Return the active bands of `values` with stuck values as nodata, and their counts."""
    active = normalization.active
    values = values if len(active) == values.shape[1] else values[:, active]
    if not stuck.radius.any():
        return values, np.zeros(len(active))
    center = stuck.center * normalization.scale[active] + normalization.center[active]
    rounding_error = 3e-7 * abs(center)
    radius = np.maximum(stuck.radius * normalization.scale[active], rounding_error)
    outputs = engine.run(
        "mask_stuck_values",
        values=values,
        peak_center=center,
        peak_radius=radius * (stuck.radius > 0),
    )
    return outputs["masked"], outputs["stuck_count"]


def repair_rows(
    engine: GraphEngine,
    values: Array,
    normalization: NormalizationParameters,
    lines: Lines,
    outliers: OutlierParameters,
    previous: RepairedRows | None = None,
) -> RepairedRows:
    """Normalize the active bands' `values`, and run the E-steps, from `previous` if there is one.

    Rows without a suspect sample are skipped, unless the run is traced.
    """
    inputs = {
        **vars(outliers),
        **build_line_inputs("offset", *(defects.offset for defects in lines)),
    }
    outputs = engine.run(
        "normalize",
        values=values,
        center=normalization.center[normalization.active],
        gain=1 / normalization.scale[normalization.active],
        **build_line_inputs("weight", *(~defects.is_dead for defects in lines)),
        **inputs,
    )
    outputs |= {"filled": outputs["observed"], "weight": outputs["prior"]}
    rows = None if engine.is_traced else _select_suspect_rows(outputs, outliers)
    if rows is None or len(rows):
        start = outputs if previous is None else vars(previous)
        tensors = {name: outputs[name] for name in ("observed", "prior", "pixel_mask")}
        tensors |= {"filled": start["filled"], "weight": start["weight"]}
        if rows is not None:
            tensors = {name: buffer[rows] for name, buffer in tensors.items()}
        for _ in range(outliers.iteration_count):
            state = {"previous_filled": tensors["filled"], "previous_weight": tensors["weight"]}
            tensors |= engine.run("repair", **(inputs | tensors), **state)
        if outliers.synthesis.any() and not engine.is_traced:
            refine_unconverged_pixels(engine, tensors, inputs)
        for name in ("filled", "weight", "row_weight_sums"):
            if rows is None:
                outputs[name] = tensors[name]
            else:
                outputs[name][rows] = tensors[name]
    return RepairedRows(*(outputs[field.name] for field in fields(RepairedRows)))


def _select_suspect_rows(outputs: Tensors, outliers: OutlierParameters) -> Array | None:
    """Return the rows with a large residual or a missing sample, or None if most rows do."""
    is_incomplete = outputs["row_weight_sums"].min(axis=1) < outputs["pixel_mask"].sum(axis=(1, 2))
    # A model without factors would predict missing samples by the center, which they already hold.
    is_suspect = to_host(
        (outputs["outlier_score"] > 1) | (is_incomplete & bool(outliers.synthesis.any()))
    )
    return None if is_suspect.mean() > 0.8 else np.flatnonzero(is_suspect)


def destripe_rows(
    engine: GraphEngine, repaired: RepairedRows, lines: Lines, pattern: StripePattern | None = None
) -> RepairedRows:
    """Apply the lines' gains and biases, and subtract `pattern`."""
    if pattern is None and not any(defects.has_affine_correction for defects in lines):
        return repaired
    row_count, band_count, column_count = repaired.filled.shape
    pattern = pattern or StripePattern(np.zeros((1, 1, 1)), np.zeros((1, band_count)))
    if len(pattern.spectra) > band_count:  # the engines' profiles end there
        pattern = StripePattern(pattern.images @ pattern.spectra, np.eye(band_count))
    images = np.zeros((row_count, len(pattern.spectra), column_count), np.float32)
    images[: pattern.images.shape[0], :, : pattern.images.shape[1]] = pattern.images.swapaxes(1, 2)
    outputs = engine.run(
        "destripe",
        **vars(repaired),
        **build_line_inputs("gain", *(defects.gain for defects in lines)),
        **build_line_inputs("offset", *(defects.bias for defects in lines)),
        pattern_images=images,
        pattern_spectra=pattern.spectra.T,
    )
    return replace(repaired, filled=outputs["destriped"])


def sum_lines(
    engine: GraphEngine,
    buffer: Array,
    shape: tuple[int, int],
    poolings: Sequence[Array] | None = None,
) -> list[Array]:
    """Return the (bands, segments, lines) sums of the columns and of the rows, on the host.

    Args:
        shape: the rows and columns without the padding.
        poolings: the (segments, rows) and (segments, columns) matrices; by default, whole lines.
    """
    row_pooling, column_pooling = (
        np.pad(pooling, [(0, 0), (0, round_to_cells(size) - size)])
        for pooling, size in zip(
            poolings or [np.ones((1, size)) for size in shape], shape, strict=True
        )
    )
    outputs = engine.run(
        "sum_lines", filled=buffer, row_pooling=row_pooling.T, column_pooling=column_pooling
    )
    return [
        outputs["column_sums"].astype("f4")[..., : shape[1]].swapaxes(0, 1),
        to_host(outputs["row_sums"])[: shape[0]].transpose(1, 2, 0),
    ]


def decorrelate_rows(
    engine: GraphEngine, repaired: RepairedRows, noise: NoiseParameters
) -> RepairedRows:
    """Return the rows in the unit of `noise.mix_spectra`."""
    if noise.whitening is None:
        return repaired
    outputs = engine.run("mix_bands", spectra=repaired.filled, matrix=noise.whitening.T)
    return replace(repaired, filled=outputs["mixed"])


def encode_rows(
    engine: GraphEngine,
    repaired: RepairedRows,
    noise: NoiseParameters,
    subspace: SubspaceParameters,
    leading_count: int,
) -> Array:
    """Return the channels of each pixel of decorrelated rows.

    They are the components in sigmas of their noise, any zeros that pad them, a constant 1, the
    energy outside the components, and its expectation.
    """
    count = max(len(subspace.sigma), count_spatial_components(subspace, leading_count)) + 1
    outputs = engine.run(
        "encode",
        **vars(repaired),
        mean=noise.mix_spectra(subspace.mean),
        inverse_sigma=1 / noise.mixed_sigma,
        analysis=pad_components((subspace.basis / subspace.sigma).T, count),
        synthesis=pad_components((subspace.basis * subspace.sigma).T, count).T,
        constant=np.arange(count) == count - 1,
        residual_fraction=compute_residual_fraction(subspace)[None],
    )
    return outputs["encoded"]


def decode_rows(
    engine: GraphEngine,
    repaired: RepairedRows,
    cell_sums: Array,
    components: Tensors,
    decoder: DecoderParameters,
) -> Tensors:
    """Rebuild decorrelated rows from the outputs of `join_tiles`; return `decode`'s tensors."""
    loadings = pad_components(decoder.loadings, components["denoised"].shape[1] - 1)
    inputs = {**vars(decoder), **components, "loadings": np.vstack([loadings, decoder.intercept])}
    signal = engine.run("detect_signal", cell_sums=cell_sums, **inputs)
    inputs |= vars(repaired) | signal
    return inputs | engine.run("decode", **inputs)


def find_noisy_bands(normalization: NormalizationParameters, noise: NoiseParameters) -> Array:
    """Return the mask of those among all the bands that have measurable noise."""
    return np.asarray(normalization.build_expansion()[noise.is_measurable].any(axis=0))


def denormalize_rows(
    engine: GraphEngine,
    values: Array,
    clean: Array,
    normalization: NormalizationParameters,
    noise: NoiseParameters,
    is_rejected: Array | bool = False,
) -> Array:
    """Return all bands in the unit of `values`, from decorrelated `clean` active bands."""
    band_count, expansion = len(normalization.center), normalization.build_expansion()
    if noise.coloring is not None or len(normalization.active) < band_count:
        matrix = expansion if noise.coloring is None else noise.coloring @ expansion
        clean = engine.run("mix_bands", spectra=clean, matrix=matrix.T)["mixed"]
    # A band that is mostly saturated shows little noise, so it gets at least the typical margin.
    sigma = noise.sigma @ abs(expansion) * normalization.scale
    margin = 2 * SAMPLE_THRESHOLD_SIGMA * np.maximum(sigma, np.median(sigma))
    outputs = engine.run(
        "denormalize",
        values=values,
        clean=clean,
        lower_bound=normalization.minimum,
        saturation_limit=normalization.ceiling - margin,
        magnitude_limit=np.where(find_noisy_bands(normalization, noise) > is_rejected, np.inf, 0),
        **vars(normalization),
    )
    return outputs["output"]


def create_empty_lines(shape: tuple[int, int], band_count: int) -> Lines:
    row_count, column_count = shape
    return (
        LineDefects.create_empty(column_count, band_count),
        LineDefects.create_empty(row_count, band_count),
    )


@dataclass(frozen=True)
class AppliedRows:
    """The result of `apply_parameters`, and the intermediate outputs by which it can be checked."""

    output: Array
    repaired: RepairedRows
    cell_sums: Array
    encoded: Array
    decoded: Tensors
    stuck_count: Array


def apply_parameters(
    engine: GraphEngine,
    network: Predictor,
    tiling: Tiling,
    values: Array,
    shape: tuple[int, int],
    parameters: PipelineParameters,
    find_source_pixels: Callable[[Array, tuple[int, int]], Array | None] = lambda *_: None,
    context: Array | None = None,
) -> AppliedRows:
    """Run all stages on padded FP32 `values`, with no estimation in between.

    Args:
        shape: the rows and columns without the padding.
        find_source_pixels: gives `SpatialDenoiser` its `source_pixels` from the pixel mask.
        context: the encoded rows before `values`, in whole cells.
    """
    normalization, noise, subspace = parameters.normalization, parameters.noise, parameters.subspace
    lines = parameters.columns, create_empty_lines(shape, len(normalization.active))[1]
    active_values, stuck_count = mask_stuck_values(engine, values, normalization, parameters.stuck)
    repaired = repair_rows(engine, active_values, normalization, lines, parameters.outliers)
    decorrelated = decorrelate_rows(engine, destripe_rows(engine, repaired, lines), noise)
    cell_sums = engine.run("sum_cells", filled=decorrelated.filled)["cell_sums"]
    encoded = encode_rows(engine, decorrelated, noise, subspace, tiling.info.training_bands)
    if context is not None:
        encoded, shape = np.concatenate([context, encoded]), (len(context) + shape[0], shape[1])
    source_pixels = find_source_pixels(encoded[:, None, :, -3], shape)  # the constant channel
    components = SpatialDenoiser(engine, network, tiling, noise, subspace).denoise(
        encoded, decorrelated.filled, decorrelated.pixel_mask, shape, source_pixels
    )
    decoded = decode_rows(engine, decorrelated, cell_sums, components, parameters.decoder)
    output = denormalize_rows(
        engine, values, decoded["clean"], normalization, noise, parameters.is_rejected
    )
    return AppliedRows(output, repaired, cell_sums, encoded, decoded, stuck_count)
