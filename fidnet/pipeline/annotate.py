"""Each sample's standard error and quality flags. These graphs run only on request."""

import math

import torch
from torch import Tensor, nn

from fidnet.pipeline.operations import sum_neighbors
from fidnet.pipeline.subspace import Decode
from fidnet_runtime import QualityFlag


def sum_box(images: Tensor) -> Tensor:
    """Sum (rows, channels, columns) over 3 x 3 pixels."""
    rows = images + sum_neighbors(images, 0)
    return rows + sum_neighbors(rows, 2)


class MeasureActivity(nn.Module):
    """Returns the error variance of each denoised component, and each pixel's leverage.

    Detail of energy `e` leaves Wiener's filter an error of variance `e / (1 + e)`, both in noise
    variances. `inverse_energy` is the reciprocal of each component's sum of squares.
    """

    def forward(
        self, denoised: Tensor, level: Tensor, pixel_mask: Tensor, inverse_energy: Tensor
    ) -> tuple[Tensor, Tensor]:
        inverse_count = pixel_mask / sum_box(pixel_mask).clamp(min=1)
        detail = (denoised - sum_box(denoised) * inverse_count) * (pixel_mask / level)
        energy = sum_box(detail * detail) * inverse_count
        return level * level * energy / (1 + energy), inverse_energy[None] @ (denoised * denoised)


class FlagSamples(Decode):
    """Returns the flags of the active bands, and the fraction of each residual that was restored.

    A line's weight is 0 if it is dead, and its stripe is 1 if that was corrected.
    """

    def forward(self, **tensors: Tensor) -> tuple[Tensor, Tensor]:
        is_live = tensors.pop("column_weight") * tensors.pop("row_weight")
        is_striped = torch.maximum(tensors.pop("column_stripe"), tensors.pop("row_stripe"))
        restored = self.decode(**tensors)[1]
        measured_flags = (
            (tensors["weight"] < 0.5).float() * int(QualityFlag.REPLACED)
            + is_striped * int(QualityFlag.DESTRIPED)
            + (restored * tensors["weight"] > 0.5).float() * int(QualityFlag.RESTORED)
        )
        return measured_flags * is_live + (1 - is_live) * int(QualityFlag.FILLED), restored


class EstimateErrors(nn.Module):
    """Returns the standard error and the final flags of all bands. Both mark nodata and saturation.

    The variances are in the normalized unit, and the error is in that of `error_scale`.
    """

    def forward(
        self,
        values: Tensor,
        output: Tensor,
        flags: Tensor,
        restored: Tensor,
        activity: Tensor,
        leverage: Tensor,
        level: Tensor,
        squared_loadings: Tensor,
        **band_vectors: Tensor,
    ) -> tuple[Tensor, Tensor]:
        base_variance, noise_variance, ceiling, error_scale, flag_scale = (
            band_vectors[name][:, None]
            for name in ("base_variance", "noise_variance", "ceiling", "error_scale", "flag_scale")
        )
        variance = squared_loadings @ activity + base_variance * (level * level)
        variance = variance + noise_variance * leverage.clamp(max=1)
        variance = variance + restored * (noise_variance * (level * level) - variance).relu()
        is_valid, is_unsaturated = values.abs() < math.inf, output < ceiling
        is_measured = is_valid & (is_unsaturated | (values < ceiling))
        other_flags = is_valid.float() * int(QualityFlag.SATURATED - 1) + int(QualityFlag.NO_DATA)
        return (
            torch.where(is_measured, variance.sqrt() * error_scale, math.nan),
            torch.where(is_measured, flags * flag_scale, other_flags),
        )
