"""Projection to components, and reconstruction of the bands from denoised components."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fidnet.pipeline.operations import apply_ramp, sum_cells, sum_neighbors, sum_pixels
from fidnet_runtime.training_api import (
    CELL_SIDE,
    MEMBER_THRESHOLD_SIGMA,
    RESTORATION_RAMP_SIGMA,
    SAMPLE_THRESHOLD_SIGMA,
    WINDOW_THRESHOLD_SIGMA,
)


class Project(nn.Module):
    """Applies each column's gain and offset, and splits each spectrum into components and residual.

    The channels of `projected` are the components, the weighted energy of the scaled residual, and
    `expected_energy`. `peak` is that residual's largest square. A sample that is not finite
    makes its pixel's energy so.
    """

    def forward(
        self,
        values: Tensor,
        pixel_mask: Tensor,
        expected_energy: Tensor,
        gain: Tensor,
        offset: Tensor,
        analysis: Tensor,
        synthesis: Tensor,
        constant: Tensor,
        residual_scale: Tensor,
        energy_weight: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        corrected = values * gain + offset
        components = analysis @ corrected + constant[:, None]
        residual = (corrected - synthesis @ components) * residual_scale[:, None]
        squares = residual * residual
        channels = [components, energy_weight[None] @ squares, expected_energy]
        return corrected, (torch.cat(channels, 1) * pixel_mask).mT, squares.amax(1, True)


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
        is_suspect: 1 at the pixels where a test of `Restore` could restore something.
        window_peak: for windows of 2 x 2 and of 4 x 4 pixels by three bands, the largest mean
            residual in sigmas, at the window's first pixel.
        column_scores, row_scores: the other pixels' residuals in sigmas, summed over each column of
            a cell and over each row.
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
        window_scale: Tensor,
        sliding_weight: Tensor,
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

        inverse_level = pixel_mask / level
        scores = residual * sample_scale[:, None] * inverse_level
        squares = scores * scores
        windows = (scores + sum_neighbors(scores, 1)) * window_scale[:, None]
        peak = torch.maximum(squares.amax(1, True).sqrt(), find_peak_magnitude(windows))
        energy = energy_weight[None] @ squares
        limit = SAMPLE_THRESHOLD_SIGMA - RESTORATION_RAMP_SIGMA / 2
        is_suspect = ((peak > limit) | (energy_threshold < energy)).float()

        sums, window_peaks = windows.clamp(-limit, limit) * sliding_weight[:, None], []
        for step in (1, 2):  # each doubles the side
            sums = sums[step:] + sums[:-step]
            sums = sums[..., step:] + sums[..., :-step]
            padding = (0, 2 * step - 1, 0, 0, 0, 2 * step - 1)
            window_peaks.append(functional.pad(find_peak_magnitude(sums) / (2 * step), padding))
        scores = scores * (1 - is_suspect)
        column_scores = scores.unflatten(0, (cell_rows, CELL_SIDE)).sum(1)
        return estimate, is_suspect, torch.cat(window_peaks, 1), column_scores, scores.sum(2)


def find_peak_magnitude(values: Tensor) -> Tensor:
    """Return the largest magnitude among the bands. Two reductions write less than `abs` would."""
    return torch.maximum(values.amax(1, True), -values.amin(1, True))
