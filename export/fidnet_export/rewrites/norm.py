"""Group normalisation from plain reductions."""

from torch import Tensor, nn


class ReducedGroupNorm(nn.Module):
    """Replaces GroupNormalization, which several TensorRT 10 releases get wrong.

    It never reshapes the features, so an engine can keep them channels-last.
    """

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.groups, self.channels, self.epsilon = norm.num_groups, norm.num_channels, norm.eps
        self.weight, self.bias = norm.weight, norm.bias

    def forward(self, features: Tensor) -> Tensor:
        centered = features - self._compute_group_mean(features)
        sigma = (self._compute_group_mean(centered * centered) + self.epsilon).sqrt()
        return centered * (self.weight[:, None, None] / sigma) + self.bias[:, None, None]

    def _compute_group_mean(self, features: Tensor) -> Tensor:
        group_size = self.channels // self.groups
        channel_means = features.mean(dim=(2, 3)).reshape(-1, self.groups, group_size)
        group_means = channel_means.mean(dim=2, keepdim=True)
        return group_means.expand(-1, -1, group_size).reshape(-1, self.channels, 1, 1)
