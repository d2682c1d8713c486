"""Tests whether parameters that were fitted to earlier rows still describe a block."""

from dataclasses import dataclass

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.core.thresholds import SAMPLE_THRESHOLD_SIGMA
from fidnet_runtime.estimation.band_stripes import find_absent_offsets
from fidnet_runtime.estimation.decoder import measure_cell_energy
from fidnet_runtime.estimation.outliers import compute_misfit, measure_noise_ratio
from fidnet_runtime.inference.parameters import PipelineParameters
from fidnet_runtime.inference.reconstruction import Reconstruction
from fidnet_runtime.model.graphs import CELL_SIDE
from fidnet_runtime.pipeline.decoder_fit import sample_cells
from fidnet_runtime.pipeline.repair import (
    MAX_EXCESS_OUTLIER_FRACTION,
    compute_excess_outliers,
    has_expected_noise,
)
from fidnet_runtime.pipeline.section import Section, gather_pixels

MAX_CELL_ENERGY_RATIO = 1.2  # over the fitted rows'; more is a material that the components lack
MIN_INLIER_COUNT = 64  # give a sigma to 15%
MAX_HARMLESS_STRIPE_SIGMA = 0.5  # the root mean square of a band's corrections
MAX_BAND_NOISE_CHANGE = 2.5  # against the typical band's; materials change photon noise less


@dataclass(frozen=True)
class Staleness:
    """The outcome for one block.

    Attributes:
        is_harmed: those of all the bands that the parameters could make worse, or do not model.
        needs_refit: the rows hold something that the parameters lack.
    """

    is_harmed: Array
    needs_refit: bool


def check_staleness(
    section: Section, parameters: PipelineParameters, result: Reconstruction
) -> Staleness:
    """Compare the noise, the outliers and the materials of a block with the fit's."""
    normalization, outliers, decoder = (
        parameters.normalization,
        parameters.outliers,
        parameters.decoder,
    )
    active, repaired = normalization.active, result.rows.repaired
    # A change may have begun in the last rows.
    index = section.sample_index[-max(len(section.sample_index) // 4, 2 * MIN_INLIER_COUNT) :]
    spectra, weight = (
        gather_pixels(buffer, index) for buffer in (repaired.filled, repaired.weight)
    )
    if parameters.noise.coloring is not None:
        spectra = parameters.noise.color_spectra(spectra.T).T
    ratios = measure_noise_ratio(outliers, spectra, weight > 0.5)
    is_measured = np.isin(active, section.varying_bands) & parameters.noise.is_measurable
    is_measured &= (weight > 0.5).sum(axis=1) >= MIN_INLIER_COUNT
    ratios = np.where(
        is_measured, ratios, np.median(ratios[is_measured]) if is_measured.any() else 1
    )
    # The error that the fit leaves is that of its own noise, and may exceed a lower noise.
    has_changed = ratios**2 < 2 * decoder.error_fraction.clip(0, 0.1)
    has_changed |= ratios < min(1, np.median(ratios)) / MAX_BAND_NOISE_CHANGE
    has_changed &= is_measured & (outliers.skewness < 0.25)
    has_outliers = (
        compute_excess_outliers(outliers, repaired, section.valid_count[active])
        > MAX_EXCESS_OUTLIER_FRACTION
    )
    cells = sample_cells(result.rows.cell_sums, result.components, len(parameters.subspace.sigma))
    loadings = np.vstack([decoder.loadings, decoder.intercept])
    cell_energy = measure_cell_energy(cells, loadings, parameters.noise.mixed_sigma)
    is_described = (
        cell_energy <= MAX_CELL_ENERGY_RATIO * decoder.cell_energy and has_expected_noise(ratios)
    )
    expansion = normalization.build_expansion()
    is_harmed = expansion[has_changed].any(axis=0)
    is_harmed[section.varying_bands] |= ~expansion.any(axis=0)[section.varying_bands]
    return Staleness(is_harmed, bool(is_harmed.any() or has_outliers.any() or not is_described))


def find_vanished_stripes(parameters: PipelineParameters, result: Reconstruction) -> Array:
    """Return the active bands whose last rows lack the stripes that the parameters correct."""
    columns, source = parameters.columns, result.rows.source
    normalization, (row_count, column_count) = source.normalization, source.shape
    squares = np.square((columns.bias - columns.offset) / parameters.noise.sigma)
    is_tested = squares.mean(axis=0) > MAX_HARMLESS_STRIPE_SIGMA**2
    is_tested |= squares.max(axis=0) > SAMPLE_THRESHOLD_SIGMA**2
    if not is_tested.any():
        return np.asarray(is_tested)
    active = normalization.active
    last_rows = source.values[max(0, row_count - CELL_SIDE) : row_count, :, :column_count]
    profiles = (
        to_host(last_rows.mean(axis=0))[active].T - normalization.center[active]
    ) / normalization.scale[active]
    is_valid = (np.isfinite(profiles) & ~columns.is_dead).T
    corrected = ((profiles - columns.offset) * columns.gain + columns.bias).T
    predicted = to_host(
        result.rows.repaired.filled[max(0, row_count - CELL_SIDE) : row_count].mean(axis=0)
    )[:, :column_count]
    stripes = np.where(is_valid, profiles.T - corrected, 0)
    corrected = np.where(is_valid, corrected, predicted)
    # A band's own stripes show against the other bands, and shared ones against adjacent columns.
    misfit, raw_misfit = (
        compute_misfit(parameters.outliers, spectra) for spectra in (corrected, corrected + stripes)
    )
    is_absent = find_absent_offsets(raw_misfit, raw_misfit - misfit) | find_absent_offsets(
        corrected + stripes, stripes
    )
    return np.asarray(is_tested & is_absent)
