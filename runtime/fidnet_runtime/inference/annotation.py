"""Each sample's standard error and quality flags, on request."""

from typing import NamedTuple

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.quality import QualityFlag
from fidnet_runtime.core.statistics import QUANTIZATION_VARIANCE
from fidnet_runtime.inference.parameters import PipelineParameters
from fidnet_runtime.inference.reconstruction import Reconstruction
from fidnet_runtime.inference.rows import select_bands
from fidnet_runtime.inference.spatial import pad_components
from fidnet_runtime.inference.stages import pad_columns, pad_rows
from fidnet_runtime.model.graphs import CELL_SIDE

# Fitted to the 95% intervals of training scenes under white, shot and mixture noise.
ACTIVITY_WEIGHT, SMOOTH_ERROR_FRACTION, LEVERAGE_WEIGHT = 1.75, 0.02, 3.0
PATTERN_ERROR_FRACTION = 0.05  # of an oblique pattern's variance, and at most of the noise's


class Annotations(NamedTuple):
    """Arrays of the cube's shape: standard errors in its unit, and `QualityFlag` bits."""

    uncertainty: Array
    quality_mask: Array


def annotate_rows(
    engine: GraphEngine,
    result: Reconstruction,
    parameters: PipelineParameters,
    unchanged: Array,
    input_error: Array,
) -> Annotations:
    """Return the buffers that describe all bands of `result`.

    Args:
        unchanged, input_error: the bands that were left unchanged, and their standard errors.
    """
    assert result.flags is not None
    assert result.restored is not None
    normalization, source = parameters.normalization, result.rows.source
    sources, sigma = normalization.find_main_sources(), parameters.noise.sigma
    errors = select_bands(engine, _estimate_errors(engine, result, parameters), sources)
    if len(dependent := normalization.dependent):  # they follow their main source
        ratios = np.sqrt(normalization.dependent_weights**2 @ sigma**2) / sigma[sources[dependent]]
        ratios *= (
            normalization.scale[dependent]
            / normalization.scale[normalization.active][sources[dependent]]
        )
        errors[:, dependent] *= engine.to_device(ratios.clip(0, 1e30)[:, None])
    flags = result.flags.astype(np.uint8) | (result.restored > 0.5) * np.uint8(QualityFlag.RESTORED)
    flags = select_bands(engine, flags, sources)
    if len(unchanged):
        errors[:, unchanged], flags[:, unchanged] = (
            engine.to_device(input_error[:, None]),
            0,
        )
    ceiling = engine.to_device(source.normalization.ceiling[:, None])
    for flag, mask in (
        (QualityFlag.SATURATED, (source.values >= ceiling) & (result.output >= ceiling)),
        (QualityFlag.NO_DATA, np.isnan(source.values)),
    ):
        errors[mask], flags[mask] = np.nan, int(flag)
    return Annotations(errors, flags)


def _estimate_errors(
    engine: GraphEngine, result: Reconstruction, parameters: PipelineParameters
) -> Array:
    """Return the standard errors of the active bands in the cube's unit."""
    normalization, noise, decoder = parameters.normalization, parameters.noise, parameters.decoder
    subspace, source = parameters.subspace, result.rows.source
    columns, rows = parameters.get_lines(source.shape[0])
    count, scale = result.components["denoised"].shape[1], normalization.scale[normalization.active]
    # The loadings are a regression, whose error at a pixel grows with that pixel's leverage.
    signal_variances = (subspace.variances / subspace.sigma**2 - 1).clip(0)
    energies = np.prod(source.shape) / noise.correlation_area * signal_variances + len(
        subspace.basis
    )
    squared_loadings = noise.color_spectra(decoder.loadings / noise.mixed_sigma) ** 2
    floor = np.square(decoder.floor) + np.square(decoder.cell_floor) / CELL_SIDE**2
    pattern_variance = parameters.pattern.variance if parameters.pattern else 0
    pattern_variance = np.minimum(PATTERN_ERROR_FRACTION * pattern_variance, noise.sigma**2)
    assert result.restored is not None
    outputs = engine.run(
        "estimate_errors",
        **result.components,
        filled=result.rows.repaired.filled,
        restored=result.restored,
        pixel_mask=source.pixel_mask,
        loadings=decoder.stack_loadings(count),
        inverse_energy=pad_components(LEVERAGE_WEIGHT / energies, count),
        squared_loadings=pad_components(ACTIVITY_WEIGHT * squared_loadings, count).T,
        column_variance=pad_columns(columns.variance + pattern_variance),
        row_variance=pad_rows(rows.variance),
        sliding_scale=decoder.sliding_scale,
        base_variance=SMOOTH_ERROR_FRACTION * squared_loadings.sum(axis=0) + noise.sigma**2 * floor,
        noise_variance=noise.sigma**2,
        min_variance=QUANTIZATION_VARIANCE
        * (normalization.step[normalization.active] / scale) ** 2,
        error_scale=scale.clip(0, np.finfo("f4").max),
    )
    return outputs["standard_error"]
