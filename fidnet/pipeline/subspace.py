"""Projection to components, and reconstruction of the bands from denoised components."""

import math

import torch
from torch import Tensor, nn

from fidnet.pipeline.operations import (
    apply_ramp,
    sum_cell_rows,
    sum_cells,
    sum_neighbors,
    sum_pixels,
)
from fidnet_runtime.training_api import (
    CELL_SIDE,
    MEMBER_THRESHOLD_SIGMA,
    MIN_RESTORED_SIGMA,
    WINDOW_THRESHOLD_SIGMA,
)


def project_spectra(
    filled: Tensor, pixel_mask: Tensor, analysis: Tensor, synthesis: Tensor, constant: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the components and the residual. Both are 0 without data, as `filled` is."""
    components = analysis @ filled + constant[:, None] * pixel_mask
    return components, filled - synthesis @ components


class Predict(nn.Module):
    """Returns each sample's scaled residual, and each pixel's sums of its squares and sizes."""

    def forward(
        self, residual_scale: Tensor, energy_weight: Tensor, **projection: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        residual = project_spectra(**projection)[1] * residual_scale[:, None]
        magnitudes = residual.abs()
        magnitude = torch.ones_like(energy_weight)[None] @ magnitudes
        return residual, energy_weight[None] @ (magnitudes * magnitudes), magnitude


class Encode(nn.Module):
    """Returns each pixel's components, its residual's weighted energy, and `expected_energy`."""

    def forward(
        self, expected_energy: Tensor, energy_weight: Tensor, **projection: Tensor
    ) -> tuple[Tensor]:
        components, residual = project_spectra(**projection)
        energy = energy_weight[None] @ (residual * residual)
        return (torch.cat([components, energy, expected_energy], 1).mT,)


class JoinTiles(nn.Module):
    """Subtracts each pixel's noise from its components, and sums what the loadings are fitted to.

    `tile_index` is a pixel's position in `noise_pixels`. Components that have no tiles are scaled
    by `shrinkage`.
    """

    def forward(
        self,
        encoded: Tensor,
        filled: Tensor,
        pixel_mask: Tensor,
        noise_pixels: Tensor,
        tile_index: Tensor,
        shrinkage: Tensor,
    ) -> tuple[Tensor, ...]:
        joined = (
            noise_pixels.index_select(0, tile_index.flatten()).reshape(*tile_index.shape, -1).mT
        )
        noise, level = joined[:, :-1] * pixel_mask, joined[:, -1:]
        components = encoded.mT[:, :-2]
        linear_noise = (components * (1 - shrinkage[:, None]))[:, noise.shape[1] :]
        noise = torch.cat([noise, linear_noise], 1)
        denoised = components - noise
        return (
            denoised,
            level,
            sum_cells(denoised),
            sum_cells(level),
            (denoised @ denoised.mT).sum(0),
            (denoised @ filled.mT).sum(0),
            sum_pixels(noise * noise),
            sum_pixels(level * level * pixel_mask),
        )


class DetectSignal(nn.Module):
    """Returns the mean residual of each cell where it is too broad and large for noise.

    The windows are three bands of one cell, and of 3 x 3 cells. Elsewhere, the fraction
    `cell_floor` is returned.
    """

    def forward(
        self,
        cell_sums: Tensor,
        cell_components: Tensor,
        cell_level: Tensor,
        loadings: Tensor,
        cell_scale: Tensor,
        cell_floor: Tensor,
    ) -> tuple[Tensor]:
        residual = cell_sums - cell_components @ loadings
        scores = residual * cell_scale / cell_level
        narrow = (scores + sum_neighbors(scores, 2)) * (1 / math.sqrt(3))
        wide = narrow + sum_neighbors(narrow, 0)
        wide = (wide + sum_neighbors(wide, 1)) * (1 / 3)
        fraction = apply_ramp(torch.maximum(narrow.abs(), wide.abs()), WINDOW_THRESHOLD_SIGMA, 1)
        # A large residual is restored sample by sample, and must not spread over its cell.
        # The level is not relied on, since an unknown material raises it.
        excess = (
            (residual * (cell_scale / (MEMBER_THRESHOLD_SIGMA * CELL_SIDE**3))).abs().clamp(min=1)
        )
        return (torch.maximum(fraction, cell_floor) / excess * residual * (1 / CELL_SIDE**2),)


class Reconstruct(nn.Module):
    """Rebuilds the bands in the cube's unit, and screens what that removes.

    Returns:
        estimate: the denoised components' spectra, each cell's signal, and the floor.
        scores: the residuals in sigmas.
        is_suspect: 1 at the pixels where `Restore` could restore a sample, or the whole spectrum.
        column_scores, row_scores: the other pixels' scores, summed over each column of a cell and
            over each row.
    """

    def forward(
        self,
        filled: Tensor,
        denoised: Tensor,
        level: Tensor,
        pixel_mask: Tensor,
        cell_signal: Tensor,
        loadings: Tensor,
        sample_scale: Tensor,
        energy_weight: Tensor,
        energy_threshold: Tensor,
        removed_scale: Tensor,
        scale: Tensor,
        center: Tensor,
        minimum: Tensor,
        maximum: Tensor,
    ) -> tuple[Tensor, ...]:
        cell_rows, _, band_count = cell_signal.shape
        strips = cell_signal[:, :, None].expand(-1, -1, CELL_SIDE, -1)
        broad = strips.reshape(cell_rows, -1, band_count).mT[:, None]
        residual = (filled - loadings.T @ denoised).unflatten(0, (cell_rows, CELL_SIDE)) - broad
        residual = residual.flatten(0, 1)
        estimate = (filled - residual * removed_scale[:, None]) * scale[:, None] + center[:, None]
        estimate = torch.maximum(torch.minimum(estimate, maximum[:, None]), minimum[:, None])

        scores = residual * sample_scale[:, None] * (pixel_mask / level)
        squares = scores * scores
        is_extreme = squares.amax(1, True) > MIN_RESTORED_SIGMA**2
        is_suspect = (is_extreme | (energy_threshold < energy_weight[None] @ squares)).float()
        counted = scores * (1 - is_suspect)
        return estimate, scores, is_suspect, sum_cell_rows(counted), counted.sum(2)
