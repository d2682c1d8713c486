"""The last graph: restores what noise cannot explain, and then bounds every change."""

import math

import torch
from torch import Tensor, nn

from fidnet.pipeline.operations import apply_ramp, sum_neighbors
from fidnet_runtime import QualityFlag
from fidnet_runtime.training_api import RESTORATION_RAMP_SIGMA, SAMPLE_THRESHOLD_SIGMA


def detect_scene(
    scores: Tensor, window_scale: Tensor, energy_weight: Tensor, energy_threshold: Tensor
) -> Tensor:
    """Return the fraction of each residual to restore, from residuals in sigmas.

    The tests are on each sample, on each three adjacent bands, and on each pixel's energy. The last
    restores James and Stein's estimate.
    """
    energy = energy_weight[None] @ (scores * scores)
    pixel_fraction = (1 - 1 / energy.clamp(min=1)) * (energy_threshold < energy)
    windows = (scores + sum_neighbors(scores, 1)) * window_scale[:, None]
    magnitudes = torch.maximum(windows.abs(), scores.abs())
    detected = apply_ramp(magnitudes, SAMPLE_THRESHOLD_SIGMA, RESTORATION_RAMP_SIGMA)
    return (detected + sum_neighbors(detected, 1) + pixel_fraction).clamp(max=1)


def bound_change(
    values: Tensor,
    estimate: Tensor,
    flags: Tensor,
    max_change: Tensor,
    minimum: Tensor,
    maximum: Tensor,
) -> Tensor:
    """Enforce the pipeline's invariant, whatever has produced `estimate`.

    A sample without a flag moves by at most `max_change`, and every sample stays within the range
    of its band's valid samples.
    """
    limit = max_change + flags * (maximum - minimum)
    bounded = torch.maximum(torch.minimum(estimate, values + limit), values - limit)
    return torch.maximum(torch.minimum(bounded, maximum), minimum)


class Restore(nn.Module):
    """Returns the final samples, their flags, their restored fractions, and each row's counts.

    `values` and `estimate` are in the cube's unit, and `filled` is normalized. `line_codes` is
    2 on dead lines and 1 on corrected ones. A sample keeps its value if it is nodata,
    or if it is saturated: at `ceiling`, with an estimate above `saturation_limit`. A hot pixel's
    estimate is lower.
    """

    def forward(
        self,
        values: Tensor,
        estimate: Tensor,
        filled: Tensor,
        weight: Tensor,
        line_codes: Tensor,
        level: Tensor,
        center: Tensor,
        scale: Tensor,
        sample_scale: Tensor,
        window_scale: Tensor,
        energy_weight: Tensor,
        energy_threshold: Tensor,
        noise_limit: Tensor,
        offset_limit: Tensor,
        minimum: Tensor,
        maximum: Tensor,
        ceiling: Tensor,
        saturation_limit: Tensor,
    ) -> tuple[Tensor, ...]:
        removed = (filled * scale[:, None] + (center[:, None] - estimate)) * weight
        scores = removed * (sample_scale / scale)[:, None] * (1 / level)
        restored = detect_scene(scores, window_scale, energy_weight, energy_threshold)
        estimate = estimate + restored * removed
        is_unsaturated = (values < ceiling[:, None]) | (estimate < saturation_limit[:, None])
        is_measured = is_unsaturated & (values.abs() < math.inf)
        measured, replaced = is_measured.float(), (weight < 0.5).float()
        is_dead = (line_codes - 1).relu()
        live_flags = line_codes * int(QualityFlag.DESTRIPED) + replaced * int(QualityFlag.REPLACED)
        flags = (live_flags + is_dead * (int(QualityFlag.FILLED) - live_flags)) * measured
        max_change = noise_limit[:, None] * level + offset_limit[:, None]
        bounded = bound_change(
            values, estimate, flags, max_change, minimum[:, None], maximum[:, None]
        )
        restored = restored * weight * measured
        return (
            torch.where(is_measured, bounded, values),
            flags,
            restored,
            (replaced * measured).sum(2),
            (restored > 0.5).float().sum(2),
        )
