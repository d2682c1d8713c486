"""Gathers the sums and samples of a denoised section that its decoder is fitted to."""

import numpy as np

from fidnet_runtime.backends.graph_engine import Tensors
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import match_device, to_host
from fidnet_runtime.estimation.decoder import ComponentSums, ResidualSample, fit_decoder
from fidnet_runtime.estimation.images import sample_pixels
from fidnet_runtime.estimation.outliers import estimate_missing_products
from fidnet_runtime.estimation.point_targets import estimate_target_floor, select_target_components
from fidnet_runtime.inference.parameters import DecoderParameters
from fidnet_runtime.model.graphs import CELL_SIDE
from fidnet_runtime.pipeline.analysis import Analysis
from fidnet_runtime.pipeline.section import Section, gather_pixels

RESIDUAL_SAMPLE_COUNT = 512


def sample_cells(cell_sums: Array, components: Tensors, component_count: int) -> ResidualSample:
    """Return cells that have data in all pixels, from the outputs of `join_tiles`."""
    sizes = to_host(components["cell_components"][..., -1])
    index = sample_pixels(sizes >= min(CELL_SIDE**2, sizes.max()), RESIDUAL_SAMPLE_COUNT)
    sums, denoised, level = (
        to_host(buffer.reshape(-1, buffer.shape[2])[index])
        for buffer in (cell_sums, components["cell_components"], components["cell_level"])
    )
    return ResidualSample(sums, denoised[:, np.r_[:component_count, -1]], level)


def fit_section_decoder(
    section: Section, analysis: Analysis, components: Tensors, keep_noise: float | None
) -> DecoderParameters:
    """Fit the decoder to `components`, the outputs of `join_tiles`."""
    parameters, repaired = analysis.parameters, analysis.rows.repaired
    subspace, noise = parameters.subspace, parameters.noise
    used, index = np.r_[: len(subspace.sigma), -1], section.sample_index
    gram_matrix = components["gram_matrix"][np.ix_(used, used)]
    products = components["cross_products"][used]
    missing_products = estimate_missing_products(parameters.outliers, products, gram_matrix[-1])
    missing_products *= noise.is_measurable & (noise.whitening is None)
    removed_fraction = components["removed_energy"][used] / (components["level_energy"] + 1e-30)
    index = index[:: max(1, len(index) // RESIDUAL_SAMPLE_COUNT)]
    spectra, denoised, level, weight = (
        gather_pixels(buffer, index).T
        for buffer in (
            repaired.filled,
            components["denoised"],
            components["level"],
            repaired.weight,
        )
    )
    min_floor = 0.0
    if keep_noise is None and len(selected := select_target_components(subspace)):
        row_count, column_count = section.shape
        scores = to_host(
            analysis.rows.encoded.take(match_device(selected, analysis.rows.encoded), 2)
        )[:row_count, :column_count]
        scores *= (subspace.sigma / subspace.tails)[selected].astype("f4")
        scores /= to_host(components["level"][:row_count, :, :column_count]).swapaxes(1, 2)
        min_floor = estimate_target_floor(scores, section.pixel_count, len(subspace.basis))
    return fit_decoder(
        ComponentSums(gram_matrix, products, missing_products, removed_fraction),
        ResidualSample(spectra, denoised[:, used], level, weight),
        sample_cells(analysis.rows.cell_sums, components, len(subspace.sigma)),
        noise,
        analysis.subspace,
        keep_noise,
        min_floor,
    )
