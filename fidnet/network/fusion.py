"""Ways to merge the spatial and the Fourier features of a band."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fidnet.config import ATTENTION_HEADS
from fidnet.network.layers import LEAK, create_conv3x3, create_group_norm


class LargeKernelProjection(nn.Module):
    """Makes queries, or keys and values, from an 11 x 11 neighbourhood."""

    def __init__(self, inputs: int, outputs: int, norm: bool) -> None:
        super().__init__()
        self.expand = nn.Conv2d(inputs, outputs, 1, bias=False)
        self.near = nn.Conv2d(outputs, outputs, 5, padding=2, groups=outputs)
        self.far = nn.Conv2d(outputs, outputs, 3, padding=3, dilation=3, groups=outputs)
        self.mix = nn.Conv2d(outputs, outputs, 1)
        self.norm = create_group_norm(2, outputs, norm)

    def forward(self, features: Tensor) -> Tensor:
        mixed = self.mix(self.far(self.near(self.expand(features))))
        return functional.leaky_relu(self.norm(mixed), LEAK)


class ChannelAffinity(nn.Module):
    """How much each query channel takes from each key channel of its head."""

    def __init__(self) -> None:
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(ATTENTION_HEADS, 1, 1))

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        cosines = functional.normalize(queries, dim=-1) @ functional.normalize(keys, dim=-1).mT
        return (cosines * self.temperature).softmax(dim=-1)


class CrossAttention(nn.Module):
    def __init__(self, width: int, norm: bool) -> None:
        super().__init__()
        self.query = LargeKernelProjection(width, width, norm)
        self.key_value = LargeKernelProjection(width, 2 * width, norm)
        self.affinity = ChannelAffinity()
        self.out = nn.Conv2d(width, width, 1, bias=False)

    def forward(self, source: Tensor, complement: Tensor) -> Tensor:
        keys, values = self.key_value(complement).chunk(2, dim=1)
        weights = self.affinity(split_heads(self.query(source)), split_heads(keys))
        attended: Tensor = self.out((weights @ split_heads(values)).reshape(source.shape))
        return attended


def split_heads(features: Tensor) -> Tensor:
    """(images, channels, rows, columns) to (images, heads, channels of a head, pixels)."""
    return torch.unflatten(features.flatten(2), 1, (ATTENTION_HEADS, -1))


class AttentionFusion(nn.Module):
    def __init__(self, width: int, norm: bool) -> None:
        super().__init__()
        self.into_spatial = CrossAttention(width, norm)
        self.into_fourier = CrossAttention(width, norm)
        self.out = create_conv3x3(2 * width, width)

    def forward(self, spatial: Tensor, fourier: Tensor) -> Tensor:
        attended = [
            spatial + self.into_spatial(spatial, fourier),
            fourier + self.into_fourier(fourier, spatial),
        ]
        fused: Tensor = self.out(torch.cat(attended, dim=1))
        return fused


class SumFusion(nn.Module):
    def forward(self, spatial: Tensor, fourier: Tensor) -> Tensor:
        return spatial + fourier
