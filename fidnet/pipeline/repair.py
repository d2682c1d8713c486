"""The E-step of outlier repair: predict each band from the others, and weigh each sample.

The model is a mixture. An inlier is its leave-one-out prediction under a factor model, plus
Gaussian noise. An outlier is uniform.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fidnet.pipeline.operations import sum_neighbors
from fidnet_runtime.training_api import MAX_NORMALIZED_MAGNITUDE, OUTLIER_RAMP_WIDTH

MISSING_MARGIN, MISSING_SIGMA = 0.05, 100.0  # a fraction of the bands; sigmas if all are missing
SPATIAL_SUPPORT = 2.5  # a spike is isolated: a third of it in the adjacent pixels makes it scene
ADJACENT_NOISE_SIGMA = 2.0  # so much of those pixels' residual is no evidence
MAX_RELAXATION = 1.9  # filling several bands at once converges for any factor below 2
SIGMA_PER_MEAN_MAGNITUDE = math.sqrt(math.pi / 2)


class MixtureModel(NamedTuple):
    """The vectors of the runtime's `OutlierParameters`, as columns that broadcast against rows."""

    bias: Tensor
    inflation: Tensor
    residual_scale: Tensor
    threshold: Tensor
    studentized_threshold: Tensor
    support: Tensor
    skewness: Tensor
    inlier_fraction: Tensor
    row_support: Tensor
    partner_minimum: Tensor
    max_run_count: Tensor
    variance_slope: Tensor
    variance_intercept: Tensor


def estimate_residual_variance(weighted: Tensor, weight: Tensor, model: MixtureModel) -> Tensor:
    """Return the variance of inlier residuals. Every band of an unknown material deviates.

    The pixel's mean magnitude is robust to many outliers. The energy of its other bands, as in a
    studentized residual, is exact for a single one.
    """
    mean_magnitude = weighted.abs().sum(1, True) / (weight.sum(1, True) + 1e-3)
    squares = weighted * weighted
    other_energy = (1 / model.inflation).T @ squares - squares
    pixel_variance = (SIGMA_PER_MEAN_MAGNITUDE * mean_magnitude).square()
    return torch.minimum(pixel_variance, other_energy * model.studentized_threshold).clamp(min=1)


def compute_shared_square(
    residual: Tensor, square: Tensor, prior: Tensor, curvature: Tensor, row_support: Tensor
) -> Tensor:
    """Return the part of the squared residual that adjacent pixels or bands share.

    If the spectrum runs smoothly through a sample, in the cube's unit or in the normalized one,
    it is the prediction that has failed. `curvature` is multiplied by the residual.
    """
    shared, measured = square - curvature, residual * prior
    # A deviation that goes on for two rows in both directions is a column's defect.
    padded = torch.cat([measured[:1], measured[:1], measured, measured[-1:], measured[-1:]])
    is_short = (torch.minimum(padded[4:] * residual, padded[:-4] * residual) < square / 3).float()
    for adjacent in (
        sum_neighbors(measured, 0) * is_short * row_support,
        sum_neighbors(measured, 2),
    ):
        adjacent = adjacent - adjacent.clamp(-ADJACENT_NOISE_SIGMA, ADJACENT_NOISE_SIGMA)
        shared = torch.maximum(shared, adjacent * (SPATIAL_SUPPORT * residual))
    return shared.relu()


class Repair(nn.Module):
    """Returns the samples with outliers moved to their prediction, and each sample's weight.

    Samples of `observed` that are not finite are predicted. Only pixels where `is_suspect` is 1 can
    have outliers. If `is_initial` is 1, the two previous buffers are zeros, and the step starts
    from `observed`. A band is interpolated from the bands at `adjacent_index`, with
    `adjacent_weight`, plus `adjacent_offset`.

    Returns:
        filled, weight, and the weight's sum over each row.
        residual_weight: each pixel's mean weight over the directions outside the factors.
        change: how far each pixel's samples have moved in all, in sigmas.
        remains_suspect: `is_suspect` for the next step.
    """

    def forward(
        self,
        observed: Tensor,
        previous_filled: Tensor,
        previous_weight: Tensor,
        pixel_mask: Tensor,
        is_suspect: Tensor,
        is_initial: Tensor,
        analysis: Tensor,
        synthesis: Tensor,
        partner_index: Tensor,
        adjacent_index: Tensor,
        adjacent_weight: Tensor,
        adjacent_offset: Tensor,
        **vectors: Tensor,
    ) -> tuple[Tensor, ...]:
        model = MixtureModel(**{name: vector[..., None] for name, vector in vectors.items()})
        is_measured = observed.abs() < MAX_NORMALIZED_MAGNITUDE
        observed, prior = torch.where(is_measured, observed, 0), is_measured.float()
        previous_filled = previous_filled + is_initial * observed
        previous_weight = previous_weight + is_initial * prior
        scores = torch.cat([analysis @ previous_filled, pixel_mask], 1)
        misfit = previous_filled - torch.cat([synthesis, model.bias], 1) @ scores
        replaced = observed - previous_filled
        residual = (misfit * model.inflation + replaced) * model.residual_scale
        weighted = residual * previous_weight
        estimate = previous_filled - misfit * model.inflation.clamp(max=MAX_RELAXATION)
        variance = torch.maximum(
            estimate_residual_variance(weighted, previous_weight, model),
            estimate * model.variance_slope + model.variance_intercept,
        )
        # The predictions of a pixel with unusually many missing bands are not to be relied on.
        missing_excess = (
            model.inlier_fraction.mean(0) - prior.mean(1, True) - MISSING_MARGIN
        ).relu()
        variance = variance + (missing_excess * MISSING_SIGMA).square()
        variance = variance + model.skewness * residual.relu()
        below, above = (previous_filled.index_select(1, adjacent_index[side]) for side in (0, 1))
        line = below * adjacent_weight[0, :, None] + above * adjacent_weight[1, :, None]
        curvatures = (observed - line - adjacent_offset[:, None], observed - (below + above) * 0.5)
        curvature = torch.minimum(*(part * residual for part in curvatures)) * model.residual_scale
        square = residual * residual
        unexplained = square - model.support * compute_shared_square(
            residual, square, prior, curvature, model.row_support
        )
        probability = 0.5 + (model.threshold - unexplained / variance) * (1 / OUTLIER_RAMP_WIDTH)
        is_deviant = (model.threshold < square * prior).float()
        is_paired = is_deviant.index_select(1, partner_index) > 0.5
        is_scene = is_paired & (model.partner_minimum < observed)
        min_probability = torch.maximum(is_scene.float(), 1 - is_suspect)
        weight = prior * torch.maximum(probability.clamp(max=1), min_probability)
        # More separate runs of outliers than chance gives a pixel are the lines of a rare material.
        is_outlier = (prior - weight > 0.5).float()
        is_run_start = (is_outlier - is_outlier.index_select(1, adjacent_index[0])).relu()
        has_converged = (weight - previous_weight).abs().amax(1, True) < 0.5
        is_material = ((model.max_run_count < is_run_start.sum(1, True)) & has_converged).float()
        weight = torch.maximum(weight, prior * is_material)
        filled = estimate + weight * (observed - estimate)
        fractions = (1 / model.inflation).T
        residual_weight = (fractions / fractions.sum()) @ weight
        change = model.residual_scale.T @ (filled - previous_filled).abs()
        return (
            filled,
            weight,
            weight.sum(2),
            residual_weight,
            change,
            is_suspect * (1 - is_material),
        )
