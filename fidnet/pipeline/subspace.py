"""Projection to components, and reconstruction of the bands from denoised components."""

import math

import torch
from torch import Tensor, nn

from fidnet.pipeline.operations import apply_ramp, sum_cells, sum_neighbors, sum_pixels
from fidnet_runtime.training_api import (
    CELL_SIDE,
    MEMBER_THRESHOLD_SIGMA,
    SAMPLE_THRESHOLD_SIGMA,
    WINDOW_THRESHOLD_SIGMA,
)


class Encode(nn.Module):
    """Returns each pixel's components, the energy outside them, and that energy's expectation."""

    def forward(
        self,
        filled: Tensor,
        weight: Tensor,
        pixel_mask: Tensor,
        mean: Tensor,
        inverse_sigma: Tensor,
        analysis: Tensor,
        synthesis: Tensor,
        constant: Tensor,
        residual_fraction: Tensor,
    ) -> tuple[Tensor]:
        whitened = (filled - mean[:, None]) * inverse_sigma[:, None]
        components = analysis @ whitened
        residual = whitened - synthesis @ components
        energy = (residual * residual).sum(1, True)
        channels = [components + constant[:, None], energy, residual_fraction @ weight]
        return ((torch.cat(channels, 1) * pixel_mask).mT,)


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


class Decode(nn.Module):
    """Rebuilds the bands, and restores the residual wherever it is too large for noise.

    The tests are on each sample, on each three adjacent bands, and on each pixel's energy. The
    last restores James and Stein's estimate. The fraction `floor` is restored everywhere.
    """

    def forward(self, **tensors: Tensor) -> tuple[Tensor, Tensor]:
        clean, restored = self.decode(**tensors)
        return clean, sum_pixels(restored)

    def decode(
        self,
        filled: Tensor,
        weight: Tensor,
        denoised: Tensor,
        level: Tensor,
        cell_signal: Tensor,
        loadings: Tensor,
        sample_scale: Tensor,
        window_scale: Tensor,
        floor: Tensor,
        energy_weight: Tensor,
        energy_threshold: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the bands, and the fraction of each residual that a test has restored."""
        scene = loadings.T @ denoised
        removed = (filled - scene) * weight
        scores = removed * sample_scale[:, None] * (1 / level)
        magnitudes = scores.abs()
        energy = energy_weight[None] @ (scores * scores)
        pixel_fraction = (1 - 1 / energy.clamp(min=1)) * (energy_threshold < energy)
        cell_rows, _, band_count = cell_signal.shape
        strips = cell_signal[:, :, None].expand(-1, -1, CELL_SIDE, -1)
        broad = strips.reshape(cell_rows, -1, band_count).mT[:, None]
        # In a cell that holds signal, a window of the same sign needs less evidence.
        max_prior = SAMPLE_THRESHOLD_SIGMA - MEMBER_THRESHOLD_SIGMA
        prior = (broad * (CELL_SIDE * sample_scale[:, None])).clamp(-max_prior, max_prior)
        windows = (scores + sum_neighbors(scores, 1)) * window_scale[:, None]
        windows = (windows.unflatten(0, (cell_rows, CELL_SIDE)) + prior).flatten(0, 1).abs()
        detected = apply_ramp(torch.maximum(windows, magnitudes), SAMPLE_THRESHOLD_SIGMA, 0.5)
        detected = (detected + sum_neighbors(detected, 1) + pixel_fraction).clamp(max=1)
        fine = removed.unflatten(0, (cell_rows, CELL_SIDE)) - broad
        fraction = torch.maximum(detected, floor[:, None]).reshape(fine.shape)
        return scene + (broad + fraction * fine).flatten(0, 1), detected
