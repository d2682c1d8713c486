"""The components of a whitened cube: every direction that stands above the noise."""

import math
from dataclasses import dataclass

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.statistics import (
    compute_noise_edge,
    decompose_leading,
    decompose_symmetric,
    find_principal_axes,
)
from fidnet_runtime.core.thresholds import PIXEL_THRESHOLD_SIGMA
from fidnet_runtime.estimation.factors import MAX_RANK
from fidnet_runtime.estimation.noise import (
    MAX_EFFECTIVE_PIXEL_COUNT,
    NoiseEstimate,
    SpectralMoments,
)
from fidnet_runtime.inference.parameters import SubspaceParameters
from fidnet_runtime.inference.spatial import MAX_SPATIAL_COMPONENT_COUNT
from fidnet_runtime.model.graphs import CELL_SIDE

MIN_COMPONENT_COUNT = 8  # the networks were trained with no fewer
EIGENVALUE_MARGIN = (
    3.0  # times the spread of noise's eigenvalues; nearer, cells give a truer direction
)
MIN_CELL_COUNT = 24


@dataclass(frozen=True)
class SubspaceEstimate:
    """The parameters, and what the diagnostics and the decoder need of their fit.

    Attributes:
        pixel_count: the independent pixels behind the covariance.
        skewness: of each band's noise.
    """

    parameters: SubspaceParameters
    pixel_count: float
    skewness: Array


def estimate_subspace(
    moments: SpectralMoments,
    noise: NoiseEstimate,
    cell_sums: Array,
    cell_sizes: Array,
    skewness: Array,
) -> SubspaceEstimate:
    """Find the directions above the Marchenko-Pastur edge, in pixels or in blocks of them.

    Averaging pixels lowers the noise but not a broad signal, so a faint plume shows only in blocks.

    Args:
        cell_sums, cell_sizes: (cell rows, cell columns, bands or 1); the sums of the repaired
            spectra, and the numbers of valid pixels.
    """
    whiten, band_count = noise.parameters.whiten_spectra, len(moments.mean)
    pixel_count = min(moments.pixel_count * noise.independent_fraction, MAX_EFFECTIVE_PIXEL_COUNT)
    covariance = whiten(whiten(moments.covariance).T)
    if noise.parameters.whitening is None:  # predicted samples lack noise, which would hide a band
        covariance += np.diag(1 - moments.inlier_fraction)
    null_excess = compute_noise_edge(band_count, pixel_count) - 1
    values, vectors = decompose_leading(
        covariance, min(MAX_RANK, moments.pixel_count + MIN_COMPONENT_COUNT)
    )
    basis = vectors[:, values > 1 + EIGENVALUE_MARGIN * null_excess]
    cells = _whiten_blocks(cell_sums, cell_sizes, moments.mean, noise)
    blocks = _whiten_blocks(_sum_blocks(cell_sums), _sum_blocks(cell_sizes), moments.mean, noise)
    for sums in (cells, blocks):
        basis = np.hstack(
            [basis, _find_block_directions(sums, basis, noise.parameters.correlation_area)]
        )
    # What the blocks took was part of the next eigenvectors, so those are made orthogonal to it.
    count = basis.shape[1]
    candidates = vectors[:, : count + max(MIN_COMPONENT_COUNT, np.sum(values > 1 + null_excess))]
    axes, lengths, _ = np.linalg.svd(candidates - basis @ (basis.T @ candidates), False)
    axes = axes[:, lengths > 0.5]
    values, rotation = decompose_symmetric(axes.T @ covariance @ axes)
    weak_count = np.sum(values > compute_noise_edge(band_count - count, pixel_count))
    basis = np.hstack([basis, axes @ rotation[:, : max(MIN_COMPONENT_COUNT - count, weak_count)]])
    if basis.shape[1] > MAX_SPATIAL_COMPONENT_COUNT:
        ranks = np.argsort(np.argsort(-np.square(basis.T.astype("f4") @ cells).sum(axis=1)))
        basis = basis[:, np.argsort(ranks >= MAX_SPATIAL_COMPONENT_COUNT, kind="stable")]
    # An eigenvector's sign is arbitrary, and would otherwise follow the engine's rounding.
    basis = basis * np.where(np.cos(np.arange(band_count) ** 2) @ basis < 0, -1, 1)
    variances = np.einsum("bk,bk->k", basis, covariance @ basis)
    # A direction that was selected for its variance also holds more than its share of noise.
    excess = variances - 1
    sigma = np.sqrt(1 + np.minimum(excess, null_excess**2 / excess.clip(1e-9)).clip(0))
    is_significant = excess > EIGENVALUE_MARGIN * null_excess
    rank, chi_squared = (
        is_significant.sum(),
        pixel_count * basis[:, is_significant] ** 2 @ variances[is_significant],
    )
    has_signal = chi_squared > rank + PIXEL_THRESHOLD_SIGMA * (math.sqrt(2 * rank) + 2)
    parameters = SubspaceParameters(
        moments.mean,
        basis,
        variances,
        sigma,
        compute_tails(skewness, basis),
        has_signal,
        np.sqrt(moments.covariance.diagonal().clip(0)),
    )
    return SubspaceEstimate(parameters, pixel_count, skewness)


def compute_tails(skewness: Array, basis: Array) -> Array:
    """Return each component's tail quantile over a Gaussian's, by Bernstein's bound."""
    return np.asarray(1 + PIXEL_THRESHOLD_SIGMA / 6 * np.sqrt(skewness**2 @ basis**4))


def _sum_blocks(cells: Array) -> Array:
    """Sum (cell rows, cell columns, channels) over blocks of 4 x 4 cells."""
    for _ in range(2):
        sums = cells[::CELL_SIDE].copy()
        for offset in range(1, CELL_SIDE):
            sums[: len(cells[offset::CELL_SIDE])] += cells[offset::CELL_SIDE]
        cells = sums.swapaxes(0, 1)
    return cells


def _whiten_blocks(sums: Array, sizes: Array, mean: Array, noise: NoiseEstimate) -> Array:
    """Return the (bands, blocks) sums of the blocks that have data, scaled to unit noise."""
    has_data = sizes[..., 0] > 0
    centered = (sums[has_data] - sizes[has_data] * mean.astype("f4")) / np.sqrt(sizes[has_data])
    return noise.parameters.whiten_spectra(centered).astype("f4").T


def _find_block_directions(blocks: Array, basis: Array, correlation_area: int) -> Array:
    """Return the directions outside `basis` in which (bands, blocks) vary more than noise does."""
    residual_band_count, block_count = len(basis) - basis.shape[1], blocks.shape[1]
    if block_count < MIN_CELL_COUNT or residual_band_count < 2:
        return basis[:, :0]
    residual = blocks - basis @ (basis.T @ blocks)
    residual -= residual.mean(axis=1, keepdims=True)
    shorter = (residual if len(residual) <= block_count else residual.T).astype("f4")
    values = np.linalg.eigvalsh((shorter @ shorter.T).astype(float) / block_count)[::-1]
    # Resampled noise averages out more slowly. The Marchenko-Pastur median gives its level.
    level: float = correlation_area
    if residual_band_count < block_count:
        level = np.median(values[:residual_band_count]) / (
            1 - residual_band_count / block_count / 3
        )
    count = np.sum(values > max(1, level) * compute_noise_edge(residual_band_count, block_count))
    return find_principal_axes(residual)[1][:, :count] if count else basis[:, :0]
