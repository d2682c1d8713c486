"""Runs the graphs that give each sample a standard error and quality flags."""

from typing import NamedTuple

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine, Tensors
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.inference.parameters import NormalizationParameters, PipelineParameters
from fidnet_runtime.inference.spatial import pad_components
from fidnet_runtime.inference.stages import (
    Lines,
    build_line_inputs,
    find_noisy_bands,
)
from fidnet_runtime.model.graphs import CELL_SIDE

# Fitted to the 95% intervals of training scenes under white, shot and mixture noise.
ACTIVITY_WEIGHT, SMOOTH_ERROR_FRACTION, LEVERAGE_WEIGHT = 1.75, 0.02, 3.0


class Annotations(NamedTuple):
    """Arrays of the cube's shape: standard errors in its unit, and `QualityFlag` bits."""

    uncertainty: Array
    quality_mask: Array


def annotate_rows(
    engine: GraphEngine,
    values: Array,
    output: Array,
    decoded: Tensors,
    lines: Lines,
    parameters: PipelineParameters,
    graph_normalization: NormalizationParameters,
) -> Annotations:
    """Return the float buffers that describe `output`, from the tensors of `decode_rows`.

    Args:
        graph_normalization: that of `values` and `output`.
    """
    normalization, noise, decoder = parameters.normalization, parameters.noise, parameters.decoder
    expansion = normalization.build_expansion()
    samples = engine.run(
        "flag_samples",
        **decoded,
        **build_line_inputs("weight", *(~defects.is_dead for defects in lines)),
        **build_line_inputs("stripe", *(defects.is_striped for defects in lines)),
    )
    if expansion.shape[0] < expansion.shape[1]:  # a dependent band takes its main source's flags
        selection = np.arange(len(expansion)) == normalization.find_main_sources()[:, None]
        samples = {
            name: engine.run("mix_bands", spectra=buffer, matrix=selection)["mixed"]
            for name, buffer in samples.items()
        }
    # The loadings are a regression, whose error at a pixel grows with that pixel's leverage.
    subspace, pixel_count = parameters.subspace, len(lines[0].offset) * len(lines[1].offset)
    signal_variances = (subspace.variances / subspace.sigma**2 - 1).clip(0)
    energies = pixel_count / noise.correlation_area * signal_variances + len(subspace.basis)
    component_count = decoded["denoised"].shape[1]
    activity = engine.run(
        "measure_activity",
        **decoded,
        inverse_energy=pad_components(LEVERAGE_WEIGHT / energies, component_count),
    )
    loadings = noise.color_spectra(decoder.loadings / noise.mixed_sigma) @ expansion
    smooth_variance = SMOOTH_ERROR_FRACTION * np.square(loadings).sum(axis=0)
    noise_variance = noise.sigma**2 @ expansion**2
    floor = np.square(decoder.floor) + np.square(decoder.cell_floor) / CELL_SIDE**2
    residual_variance = (noise.sigma**2 * floor) @ expansion**2
    is_undecidable = expansion[noise.is_undecidable].any(axis=0)
    is_noisy = find_noisy_bands(normalization, noise) | is_undecidable
    is_rejected = parameters.is_rejected | is_undecidable
    outputs = engine.run(
        "estimate_errors",
        values=values,
        output=output,
        level=decoded["level"],
        **activity,
        **samples,
        squared_loadings=pad_components(
            ACTIVITY_WEIGHT * loadings**2 * ~is_rejected, component_count
        ).T,
        base_variance=np.where(is_rejected, noise_variance, smooth_variance + residual_variance),
        noise_variance=noise_variance,
        ceiling=graph_normalization.ceiling,
        error_scale=(normalization.scale * is_noisy).clip(0, np.finfo("f4").max),
        flag_scale=is_noisy & ~is_rejected,
    )
    return Annotations(outputs["standard_error"], outputs["final_flags"])
