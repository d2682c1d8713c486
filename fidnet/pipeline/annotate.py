"""Each sample's standard error. This graph runs only on request."""

import math

import torch
from torch import Tensor, nn

from fidnet.pipeline.operations import sum_neighbors
from fidnet_runtime.training_api import CONFIRMED_THRESHOLD_SIGMA

# Of the squared mean of a window's residual, if noise hardly explains it. The window may hold a
# feature, of which a part or nothing was restored.
WINDOW_ERROR_WEIGHT = 0.4


def sum_box(images: Tensor) -> Tensor:
    """Sum (rows, channels, columns) over 3 x 3 pixels."""
    rows = images + sum_neighbors(images, 0)
    return rows + sum_neighbors(rows, 2)


def estimate_component_variance(denoised: Tensor, level: Tensor, pixel_mask: Tensor) -> Tensor:
    """Detail of energy `e` leaves Wiener's filter an error variance of `e / (1 + e)`."""
    inverse_count = pixel_mask / sum_box(pixel_mask).clamp(min=1)
    detail = (denoised - sum_box(denoised) * inverse_count) * (pixel_mask / level)
    energy = sum_box(detail * detail) * inverse_count
    return level * level * energy / (1 + energy)


def estimate_window_variance(scores: Tensor) -> Tensor:
    """Return what windows of 3 x 3 pixels by three bands add, in the variance of `scores`."""
    sums = sum_box(scores.clamp(-CONFIRMED_THRESHOLD_SIGMA, CONFIRMED_THRESHOLD_SIGMA))
    squares = (sums + sum_neighbors(sums, 1)).square() * (1 / 27)
    energy = sum_box(squares * (squares > CONFIRMED_THRESHOLD_SIGMA**2).float())
    # A feature is significant in several adjacent windows, so their sum is damped.
    return (energy + sum_neighbors(energy, 1)).sqrt() * (WINDOW_ERROR_WEIGHT / math.sqrt(27) / 2)


class EstimateErrors(nn.Module):
    """Returns the standard error of the active bands, in the unit of `error_scale`.

    The variances are in the normalized unit. `inverse_energy` is the reciprocal of each component's
    sum of squares, which gives a pixel's leverage. `restored` is the restored fraction.
    """

    def forward(
        self,
        filled: Tensor,
        restored: Tensor,
        denoised: Tensor,
        level: Tensor,
        pixel_mask: Tensor,
        loadings: Tensor,
        inverse_energy: Tensor,
        squared_loadings: Tensor,
        column_variance: Tensor,
        row_variance: Tensor,
        sliding_scale: Tensor,
        base_variance: Tensor,
        noise_variance: Tensor,
        min_variance: Tensor,
        error_scale: Tensor,
    ) -> tuple[Tensor]:
        local_variance = noise_variance[:, None] * (level * level)
        scores = (filled - loadings.T @ denoised) * sliding_scale[:, None] * (pixel_mask / level)
        leverage = (inverse_energy[None] @ (denoised * denoised)).clamp(max=1)
        variance = (
            squared_loadings @ estimate_component_variance(denoised, level, pixel_mask)
            + base_variance[:, None] * (level * level)
            + noise_variance[:, None] * leverage
            + local_variance * estimate_window_variance(scores).clamp(max=1)
        )
        variance = variance + restored * (local_variance - variance).relu()
        variance = torch.maximum(variance + column_variance + row_variance, min_variance[:, None])
        return (variance.sqrt() * error_scale[:, None],)
