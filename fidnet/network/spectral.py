"""Spectral evolution: the only part of the network in which bands see each other."""

import torch
from torch import Tensor, nn

SIZE_MULTIPLE = 4  # the UNet halves rows and columns twice
BAND_RECEPTIVE_RADIUS = (
    15  # 3 x 3 x 3 convolutions in series: how many bands away an output can see
)
_ACROSS_PIXELS = (1, 2, 2)


def create_conv3x3x3(inputs: int, outputs: int, bias: bool = True) -> nn.Conv3d:
    return nn.Conv3d(inputs, outputs, 3, padding=1, bias=bias)


def create_downsampler(width: int) -> nn.Conv3d:
    return nn.Conv3d(width, width, _ACROSS_PIXELS, stride=_ACROSS_PIXELS)


def create_upsampler(width: int) -> nn.ConvTranspose3d:
    return nn.ConvTranspose3d(width, width // 2, _ACROSS_PIXELS, stride=_ACROSS_PIXELS)


class DenseBlock(nn.Module):
    """Each layer sees the input and all layers before it."""

    def __init__(self, width: int, growth: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            create_conv3x3x3(width + index * growth, growth, bias=False) for index in range(depth)
        )
        self.out = nn.Conv3d(width + depth * growth, width, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        gathered = features
        for layer in self.layers:
            gathered = torch.cat([gathered, layer(gathered).relu()], dim=1)
        refined: Tensor = self.out(gathered) + features
        return refined


class UNet(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        full, half, quarter = 2 * growth, 4 * growth, 8 * growth
        self.encode_full = nn.Sequential(
            create_conv3x3x3(width, full), nn.ReLU(), create_conv3x3x3(full, full), nn.ReLU()
        )
        self.encode_half = nn.Sequential(
            create_downsampler(full),
            create_conv3x3x3(full, half),
            nn.ReLU(),
            DenseBlock(half, growth, 2),
        )
        self.encode_quarter = nn.Sequential(
            create_downsampler(half),
            create_conv3x3x3(half, quarter),
            nn.ReLU(),
            DenseBlock(quarter, growth, 3),
        )
        self.up_to_half = create_upsampler(quarter)
        self.decode_half = DenseBlock(half, growth, 3)
        self.up_to_full = create_upsampler(half)
        self.decode_full = DenseBlock(full, growth, 2)
        self.out = nn.Conv3d(full, width, 1)

    def forward(self, volume: Tensor) -> Tensor:
        full = self.encode_full(volume)
        half = self.encode_half(full)
        quarter = self.encode_quarter(half)
        half = self.decode_half(self.up_to_half(quarter) + half)
        full = self.decode_full(self.up_to_full(half) + full)
        decoded: Tensor = self.out(full)
        return decoded


class SpectralEvolution(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.unet = UNet(width, growth)
        self.out = create_conv3x3x3(2 * width, width)

    def forward(self, features: Tensor, bands: int) -> Tensor:
        """Takes and returns (batch x bands, channels, rows, columns)."""
        # Both reshuffles are free when channels come last, in forms that OpenVINO does cheaply.
        volume = features.permute(0, 2, 3, 1).unflatten(0, (-1, bands)).permute(0, 4, 1, 2, 3)
        evolved: Tensor = self.out(torch.cat([volume, self.unet(volume) + volume], dim=1)) + volume
        return evolved.flatten(3).transpose(1, 2).reshape(features.shape)
