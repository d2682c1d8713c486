"""The repair stage: a light screen of all pixels, and the E-step on those that it flags."""

import math

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine, Tensors
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.buffers import allocate_array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.core.thresholds import OUTLIER_RAMP_WIDTH
from fidnet_runtime.inference.parameters import (
    Lines,
    NormalizationParameters,
    OutlierParameters,
    StuckValues,
)
from fidnet_runtime.inference.patches import Mosaic
from fidnet_runtime.inference.rows import InputRows, RepairedRows, select_bands
from fidnet_runtime.inference.stages import pad_columns, pad_rows, project_rows

PATCH_SHAPE = (5, 3)  # the E-step compares a pixel with its neighbours
MAX_GATHERED_FRACTION = 0.05  # of the pixels; beyond it, their patches cost more than all rows do
# In noise variances. Several outliers raise a pixel's variance, and would hide one another.
MAX_SCREENING_VARIANCE = 4.0
MAX_CONVERGED_CHANGE_SIGMA = 15.0  # the sum over a pixel's bands of what one step moved them by
MAX_UNCONVERGED_FRACTION, MIN_REFINED_COUNT = 0.03, 128  # of the pixels that moved most
MAX_REFINEMENT_COUNT = 8


def mask_stuck_values(engine: GraphEngine, rows: InputRows, stuck: StuckValues) -> Array:
    """Return the active bands of `rows`, with NaN in place of stuck values."""
    active = rows.normalization.active
    values, scale = select_bands(engine, rows.values, active), rows.normalization.scale[active]
    if not stuck.radius.any():
        return values
    centers = stuck.center * scale + rows.normalization.center[active]
    rounding_error = 3e-7 * abs(centers)
    radii = np.maximum(stuck.radius * scale, rounding_error) * (stuck.radius > 0)
    first, second = (
        abs(values - engine.to_device(center[:, None])) < engine.to_device(radius[:, None])
        for center, radius in zip(centers, radii, strict=True)
    )
    masked: Array = engine.array_module.where(first | second, math.nan, values)
    return masked


def repair_rows(
    engine: GraphEngine,
    rows: InputRows,
    values: Array,
    lines: Lines,
    outliers: OutlierParameters,
    previous: RepairedRows | None = None,
) -> RepairedRows:
    """Normalize the active bands' `values`, and run the E-steps, from `previous` if given."""
    observed, is_suspect = _screen_pixels(engine, rows, values, lines, outliers)
    model = vars(outliers) | _build_band_interpolation(rows.normalization)
    state = {"observed": observed, "pixel_mask": rows.pixel_mask, "is_suspect": is_suspect}
    if previous:
        state |= {"filled": previous.filled, "weight": previous.weight}
    if rows.has_data is None:
        state = _run_steps(engine, state, model, outliers.iteration_count)
        return RepairedRows(
            state["filled"], state["weight"], is_suspect, state["residual_weight"], np.zeros(0)
        )
    suspects, pixel_count = np.nonzero(to_host(is_suspect)[:, 0]), int(rows.has_data.sum())
    max_refined_count = max(MIN_REFINED_COUNT, int(MAX_UNCONVERGED_FRACTION * pixel_count))
    if len(suspects[0]) > MAX_GATHERED_FRACTION * pixel_count:
        state = _run_steps(engine, state, model, outliers.iteration_count)
        weight_sum = to_host(state["row_weight_sums"]).sum(axis=0, dtype=float)
        weight_sum += _refine_pixels(engine, state, model, max_refined_count)
        return RepairedRows(
            state["filled"], state["weight"], is_suspect, state["residual_weight"], weight_sum
        )
    weight = allocate_array(observed)
    weight[...] = rows.pixel_mask
    residual_weight, weight_sum = (
        rows.pixel_mask.copy(),
        np.full(weight.shape[1], 1.0 * pixel_count),
    )
    if len(suspects[0]):
        mosaic, state = _gather_patches(engine, state, *suspects)
        state = _run_steps(engine, state, model, outliers.iteration_count)
        is_center = (mosaic.row_offsets == 2) & (mosaic.column_offsets == 1)
        state["change"] *= engine.to_device(is_center[:, None])
        _refine_pixels(engine, state, model, max_refined_count)
        targets = {"filled": observed, "weight": weight, "residual_weight": residual_weight}
        for name, target in targets.items():
            mosaic.scatter(state[name], target)
        weight_sum -= to_host((1 - mosaic.list_centers(state["weight"])).sum(axis=0))
    filled = rows.clear_empty_pixels(observed)
    return RepairedRows(filled, weight, is_suspect, residual_weight, weight_sum)


def _screen_pixels(
    engine: GraphEngine, rows: InputRows, values: Array, lines: Lines, outliers: OutlierParameters
) -> tuple[Array, Array]:
    """Return the normalized samples less their line offsets, and a map of the pixels to repair.

    Dead lines are NaN. A pixel is flagged if it lacks a sample, or if its largest residual is in
    the range of outliers for the variance of the others.
    """
    active = rows.normalization.active
    center, scale = rows.normalization.center[active], rows.normalization.scale[active]
    column_offset, row_offset = (np.where(line.is_dead, np.nan, line.offset) for line in lines)
    if row_offset.any():
        values = values - engine.to_device(pad_rows(row_offset * scale))
    threshold = outliers.threshold - OUTLIER_RAMP_WIDTH / 2
    outputs = project_rows(
        engine,
        values,
        rows.pixel_mask,
        outliers.analysis,
        outliers.synthesis,
        outliers.bias,
        gain=1 / scale[:, None],
        offset=-pad_columns(column_offset) - (center / scale)[:, None],
        residual_scale=outliers.inflation * outliers.residual_scale / np.sqrt(threshold),
        energy_weight=threshold / outliers.inflation,
    )
    if (1 - outliers.inlier_fraction).sum() > MAX_GATHERED_FRACTION:  # most pixels have outliers
        return outputs["corrected"], rows.pixel_mask
    peak, energy = outputs["peak"], outputs["projected"][:, None, :, -2]
    with np.errstate(invalid="ignore", over="ignore"):
        variance = (energy - peak * float(threshold.max())) * float(
            outliers.studentized_threshold.min()
        )
        is_inlier = (energy < math.inf) & ((peak < 1) | (peak < variance))
    is_inlier &= peak < MAX_SCREENING_VARIANCE
    return outputs["corrected"], engine.to_device(~is_inlier) * rows.pixel_mask


def _build_band_interpolation(normalization: NormalizationParameters) -> Tensors:
    """Return the inputs that give each band from the line through its two nearest bands.

    The line is straight in the cube's unit, where spectra are smooth.
    """
    center, scale = (
        normalization.center[normalization.active],
        normalization.scale[normalization.active],
    )
    bands = np.arange(len(center))
    index, weight = np.stack([bands - 1, bands + 1]), np.full((2, len(bands)), 0.5)
    index[:, 0], index[:, -1] = (1, 2), (len(bands) - 2, len(bands) - 3)
    weight[:, [0, -1]] = [[2], [-1]]
    if len(bands) < 3:
        index, weight = np.stack([bands[::-1]] * 2), np.full_like(weight, 0.5)
    with np.errstate(over="ignore"):
        offset = ((weight * center[index]).sum(axis=0) - center) / scale
        weight = weight * scale[index] / scale
    return {
        "adjacent_index": index,
        "adjacent_weight": weight.clip(-1e6, 1e6),
        "adjacent_offset": offset.clip(-1e9, 1e9),
    }


def _run_steps(engine: GraphEngine, state: Tensors, model: Tensors, count: int) -> Tensors:
    """Return `state` with the outputs of the last of `count` E-steps."""
    for _ in range(count):
        if is_initial := "filled" not in state:
            zeros = engine.array_module.zeros_like(state["observed"])
            state = state | {"filled": zeros, "weight": zeros}
        state = state | engine.run(
            "repair",
            **model,
            **state,
            previous_filled=state["filled"],
            previous_weight=state["weight"],
            is_initial=np.array([is_initial]),
        )
        state["is_suspect"] = state.pop("remains_suspect")
    return state


def _gather_patches(
    engine: GraphEngine, state: Tensors, rows: Array, columns: Array
) -> tuple[Mosaic, Tensors]:
    """Return the E-step's inputs around these pixels."""
    mosaic = Mosaic(engine, rows - 2, columns - 1, PATCH_SHAPE, state["observed"].shape[::2])
    names = ("observed", "pixel_mask", "is_suspect", "filled", "weight")
    patches = {name: mosaic.gather(state[name]) for name in names if name in state}
    # As in the graph, an adjacent pixel beyond the image is absent; a further row is the edge's.
    is_present = mosaic.is_inside | (abs(mosaic.row_offsets - 2) == 2)
    patches["observed"] += engine.to_device(np.where(is_present, 0, np.nan)[:, None])
    return mosaic, patches


def _refine_pixels(engine: GraphEngine, state: Tensors, model: Tensors, max_count: int) -> Array:
    """Run further E-steps at the pixels of `state` that still move, and return each band's gain.

    The largest outlier of a pixel hides the next one, so each step uncovers only some of them.
    """
    change = to_host(state["change"])[:, 0]
    index = np.flatnonzero(change > MAX_CONVERGED_CHANGE_SIGMA)
    if not (len(index) and model["synthesis"].any()):
        return np.zeros(1)
    index = index[np.argsort(-change.ravel()[index], kind="stable")[:max_count]]
    mosaic, patches = _gather_patches(engine, state, *np.divmod(index, change.shape[1]))
    first_weight = patches["weight"]
    for _ in range(MAX_REFINEMENT_COUNT):
        patches = _run_steps(engine, patches, model, 1)
        if float(mosaic.list_centers(patches["change"]).max()) < MAX_CONVERGED_CHANGE_SIGMA / 5:
            break
    for name in ("filled", "weight", "residual_weight"):
        mosaic.scatter(patches[name], state[name])
    return to_host(mosaic.list_centers(patches["weight"] - first_weight).sum(axis=0))
