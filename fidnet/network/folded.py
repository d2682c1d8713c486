"""The folded FIDNet, which takes a tile's components as channels.

The paper's network gives each band a few channels of its own at full size, which fill no vector
register. Here, 2 x 2 pixels of all components share one wide vector, and every convolution is 2-D.
The UNet mostly steers a filter bank.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fidnet.config import NetworkConfig
from fidnet.network.filter_bank import FOLD, FREQUENCIES, FilterBank
from fidnet.network.fourier import AmplitudePhaseBlock
from fidnet.network.fusion import AttentionFusion, SumFusion
from fidnet.network.layers import create_conv3x3
from fidnet_runtime.training_api import SIGMAS_PER_UNIT

FOLDED_MULTIPLE = 8  # rows and columns are halved three times
_SIGMA = 1 / SIGMAS_PER_UNIT


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = create_conv3x3(width, width), create_conv3x3(width, width)

    def forward(self, features: Tensor) -> Tensor:
        refined: Tensor = features + self.second(self.first(features).relu())
        return refined


class FourierPrior(nn.Module):
    """Fuses the Fourier extractor's features, a narrow branch, into the spatial ones."""

    def __init__(self, width: int, config: NetworkConfig) -> None:
        super().__init__()
        narrow, has_attention = config.spatial_width, config.variant == "fidnet"
        self.narrow, self.widen = nn.Conv2d(width, narrow, 1), nn.Conv2d(narrow, width, 1)
        self.fusion = AttentionFusion(narrow, config.norm) if has_attention else SumFusion()

    def forward(self, features: Tensor, fourier: Tensor) -> Tensor:
        fused: Tensor = features + self.widen(self.fusion(self.narrow(features), fourier))
        return fused


def _create_upsampler(inputs: int, outputs: int) -> nn.Module:
    """Return a 2x upsampler, which both CPU engines run faster than a transposed convolution."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.Upsample(scale_factor=2.0))


class FoldedUNet(nn.Module):
    """Denoises (batch, components, rows, columns). Missing components are zeros."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        count, half = config.training_bands, config.spectral_width
        quarter = eighth = 2 * half

        def create_blocks(width: int) -> nn.Module:
            return nn.Sequential(*(ResidualBlock(width) for _ in range(config.depth)))

        self.bank = FilterBank()
        self.stem = nn.Conv2d(count, half, 2 * FOLD, FOLD, padding=1)
        self.from_magnitudes = nn.Conv2d(count * FREQUENCIES, half, 1)
        self.to_quarter = nn.Conv2d(half, quarter, 2, 2)
        self.has_fourier = config.variant != "baseline"
        if self.has_fourier:
            narrow = config.spatial_width
            self.fourier = nn.Sequential(
                nn.Conv2d(count, narrow, 2 * FOLD, 2 * FOLD), AmplitudePhaseBlock(narrow)
            )
            self.prior = FourierPrior(quarter, config)
        self.encode_quarter, self.decode_quarter = create_blocks(quarter), create_blocks(quarter)
        self.eighth = nn.Sequential(
            nn.Conv2d(quarter, eighth, 2, 2),
            create_blocks(eighth),
            _create_upsampler(eighth, quarter),
        )
        self.to_half, self.decode_half = _create_upsampler(quarter, half), ResidualBlock(half)
        self.advice = nn.Conv2d(half, count * FREQUENCIES, 1)
        self.shares = nn.Conv2d(half, count, 1)
        self.corrections = create_conv3x3(half, count * FOLD**2)

    @torch.no_grad()
    def initialize_as_filter(self) -> None:
        """Scale the weights so that the UNet starts with little effect on the filter bank."""
        self.bank.initialize_as_cosines()
        for layer in (self.stem, self.advice, self.shares):
            layer.weight.mul_(0.1)
        self.corrections.weight.mul_(0.02)
        self.shares.get_parameter("bias").fill_(-1)

    def forward(self, tiles: Tensor) -> Tensor:
        coefficients = self.bank.analysis(tiles.flatten(0, 1).unsqueeze(1))
        magnitudes = coefficients.abs()
        stacked_magnitudes = magnitudes.reshape(tiles.shape[0], -1, *magnitudes.shape[2:])
        features = self._compute_features(
            tiles, self.stem(tiles) + self.from_magnitudes(stacked_magnitudes)
        )
        gate_logits = self.advice(features).reshape(coefficients.shape)
        filtered = tiles - self.bank.estimate_noise(coefficients, magnitudes, gate_logits).reshape(
            tiles.shape
        )
        # What is left of pure noise is shrunk away, by at most one sigma. The corrections are what
        # the other components predict, which no gate could give.
        fractions = functional.interpolate(
            self.shares(features).sigmoid(), scale_factor=float(FOLD)
        )
        corrections = functional.pixel_shuffle(self.corrections(features), FOLD)
        denoised: Tensor = filtered - fractions * filtered.clamp(-_SIGMA, _SIGMA) + corrections
        return denoised

    def _compute_features(self, tiles: Tensor, half: Tensor) -> Tensor:
        quarter = self.to_quarter(half)
        if self.has_fourier:
            quarter = self.prior(quarter, self.fourier(tiles))
        quarter = self.encode_quarter(quarter)
        quarter = self.decode_quarter(quarter + self.eighth(quarter))
        features: Tensor = self.decode_half(half + self.to_half(quarter))
        return features
