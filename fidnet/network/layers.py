"""Per-band layers that several parts of the network share."""

from torch import Tensor, nn
from torch.nn import functional

LEAK = 0.2


def create_conv3x3(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def create_group_norm(groups: int, channels: int, requested: bool) -> nn.Module:
    return nn.GroupNorm(groups, channels) if requested else nn.Identity()


class ConvUnit(nn.Module):
    """Convolution, normalisation over the whole band, and activation."""

    def __init__(self, inputs: int, outputs: int, norm: bool) -> None:
        super().__init__()
        self.conv = create_conv3x3(inputs, outputs)
        self.norm = create_group_norm(1, outputs, norm)

    def forward(self, features: Tensor) -> Tensor:
        return functional.leaky_relu(self.norm(self.conv(features)), LEAK)
