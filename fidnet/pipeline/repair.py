"""The E-step of outlier repair: predict each band from the others, and weigh each sample.

The model is a mixture. An inlier is its leave-one-out prediction under a factor model, plus
Gaussian noise. An outlier is uniform.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fidnet.pipeline.operations import sum_neighbors

RAMP_WIDTH = 10.0  # the range of squared sigmas over which a sample's weight falls from 1 to 0
MISSING_MARGIN, MISSING_SIGMA = 0.05, 100.0  # a fraction of the bands; sigmas if all are missing
SPATIAL_SUPPORT = 2.5  # a spike is isolated: a third of it in the adjacent columns makes it scene
ADJACENT_NOISE_SIGMA = 2.0  # so much of those columns' residual is no evidence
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


def compute_unexplained_square(
    residual: Tensor, prior: Tensor, observed: Tensor, filled: Tensor, model: MixtureModel
) -> Tensor:
    """Return the squared residual, less what adjacent columns or bands share of it.

    If the spectrum runs smoothly through a sample, it is the prediction that has failed.
    """
    neighbor_counts = sum_neighbors(torch.ones_like(model.support), 0).clamp(min=1)
    curvature = observed - sum_neighbors(filled, 1) * (1 / neighbor_counts)
    shared = (residual - curvature * model.residual_scale) * residual
    adjacent = sum_neighbors(residual * prior, 2)
    adjacent = adjacent - adjacent.clamp(-ADJACENT_NOISE_SIGMA, ADJACENT_NOISE_SIGMA)
    shared = torch.maximum(shared, adjacent * (SPATIAL_SUPPORT * residual))
    return residual * residual - model.support * shared.relu()


class Repair(nn.Module):
    """Returns the samples with outliers moved to their prediction, and each sample's weight.

    `change` is how far each pixel's samples have moved in all, in sigmas.
    """

    def forward(
        self,
        observed: Tensor,
        prior: Tensor,
        previous_filled: Tensor,
        previous_weight: Tensor,
        pixel_mask: Tensor,
        analysis: Tensor,
        synthesis: Tensor,
        **vectors: Tensor,
    ) -> tuple[Tensor, ...]:
        model = MixtureModel(**{name: vector[..., None] for name, vector in vectors.items()})
        scores = torch.cat([analysis @ previous_filled, pixel_mask], 1)
        misfit = previous_filled - torch.cat([synthesis, model.bias], 1) @ scores
        replaced = observed - previous_filled
        residual = (misfit * model.inflation + replaced) * model.residual_scale
        weighted = residual * previous_weight
        variance = estimate_residual_variance(weighted, previous_weight, model)
        # The predictions of a pixel with unusually many missing bands are not to be relied on.
        missing_excess = (
            model.inlier_fraction.mean(0) - prior.mean(1, True) - MISSING_MARGIN
        ).relu()
        variance = variance + (missing_excess * MISSING_SIGMA).square()
        variance = variance + model.skewness * residual.relu()
        square = compute_unexplained_square(residual, prior, observed, previous_filled, model)
        probability = (model.threshold / RAMP_WIDTH + 0.5) - square / (variance * RAMP_WIDTH)
        weight = prior * probability.clamp(0, 1)
        estimate = previous_filled - misfit * model.inflation.clamp(max=MAX_RELAXATION)
        filled = estimate + weight * (observed - estimate)
        change = model.residual_scale.T @ (filled - previous_filled).abs()
        return filled, weight, weight.sum(2), change
