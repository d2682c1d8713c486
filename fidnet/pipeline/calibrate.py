"""Converts a camera's raw counts by its references."""

import math

import torch
from torch import Tensor, nn


class Calibrate(nn.Module):
    """Subtracts the dark frame, applies the gain and interpolates bad detector pixels.

    Counts above `ceiling` become infinite. `neighbor_index` holds the two flat detector
    pixels that each one is interpolated from, which are the pixel itself unless it is bad.
    """

    def forward(
        self,
        counts: Tensor,
        dark: Tensor,
        gain: Tensor,
        interpolation_weight: Tensor,
        ceiling: Tensor,
        neighbor_index: Tensor,
    ) -> tuple[Tensor]:
        values = torch.where(ceiling < counts, math.inf, (counts - dark) * gain).flatten(1)
        first, second = (values.index_select(1, neighbor_index[side]) for side in (0, 1))
        weight = interpolation_weight.flatten()
        return ((first * (1 - weight) + second * weight).reshape(counts.shape),)
