"""The whole network."""

import torch
from torch import Tensor, nn

from fidnet.config import NetworkConfig
from fidnet.network.filter_bank import FREQUENCIES
from fidnet.network.folded import FOLDED_MULTIPLE, FoldedUNet, ResidualBlock
from fidnet.network.fourier import AmplitudePhaseBlock, SpectrumFilter
from fidnet.network.fusion import AttentionFusion, SumFusion
from fidnet.network.layers import ConvUnit, create_conv3x3
from fidnet.network.spectral import BAND_RECEPTIVE_RADIUS, SIZE_MULTIPLE, SpectralEvolution
from fidnet_runtime import ModelInfo


class Restorer(nn.Module):
    def __init__(self, width: int, norm: bool) -> None:
        super().__init__()
        self.first = ConvUnit(width, width, norm)
        self.second = ConvUnit(2 * width, width, norm)
        self.out = nn.Conv2d(width, 1, 1)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        restored: Tensor = self.out(self.second(torch.cat([self.first(features), skip], dim=1)))
        return restored


class FIDNet(nn.Module):
    """Denoises (batch, bands, rows, columns) whose clean signal spans about 0 to 1.

    Rows and columns must be multiples of 4, or of 8 if it is folded. The unfolded layers follow
    the authors' released weights where those differ from the paper.
    """

    def __init__(self, config: NetworkConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or NetworkConfig()
        if config.folded:
            self.folded = FoldedUNet(config)
            self._initialize_weights()
            self.folded.initialize_as_filter()
            return
        width, norm = config.spatial_width, config.norm
        self.stem = create_conv3x3(1, width)
        self.spatial_first = ConvUnit(width, width, norm)
        self.spatial_second = ConvUnit(width, width, norm)
        if config.variant != "baseline":
            self.fourier = nn.Sequential(AmplitudePhaseBlock(width), AmplitudePhaseBlock(width))
            self.fusion = (
                AttentionFusion(width, norm) if config.variant == "fidnet" else SumFusion()
            )
        self.evolution = SpectralEvolution(width, config.spectral_width)
        self.restorer = Restorer(width, norm)
        if config.residual:
            self._initialize_weights()
            self.restorer.out.weight.data.mul_(0.1)

    @torch.no_grad()
    def _initialize_weights(self) -> None:
        """Set the initial weights.

        Without norms, PyTorch's initial weights let biases dominate the signal in a few layers.
        """
        for part in self.modules():
            if isinstance(part, nn.Conv2d | nn.Conv3d | nn.ConvTranspose3d):
                nn.init.kaiming_normal_(part.weight, nonlinearity="linear")
                if part.bias is not None:
                    part.bias.zero_()
        for part in self.modules():  # random filters would scramble every phase
            if isinstance(part, SpectrumFilter):
                for weight in part.parameters():
                    weight.zero_()
            if isinstance(part, ResidualBlock):
                part.second.weight.mul_(0.3)

    @property
    def info(self) -> ModelInfo:
        config = self.config
        # Upper bounds for the per-band parts and for the last dense block.
        widest = max(3 * config.spatial_width, 4 * config.spectral_width)
        return ModelInfo(
            size_multiple=FOLDED_MULTIPLE if config.folded else SIZE_MULTIPLE,
            training_tile=config.training_tile,
            band_reach=BAND_RECEPTIVE_RADIUS,
            widest_channels=max(FREQUENCIES, widest // config.training_bands) // 4
            if config.folded
            else widest,
            domain=config.domain,
            training_bands=config.training_bands,
            folded=config.folded,
        )

    def forward(self, cubes: Tensor) -> Tensor:
        if self.config.folded:
            denoised: Tensor = self.folded(cubes)
            return denoised
        stem = self.stem(cubes.flatten(0, 1).unsqueeze(1))
        skip = self.spatial_first(stem)
        features = self.spatial_second(skip)
        if self.config.variant != "baseline":
            features = self.fusion(features, self.fourier(stem))
        restored: Tensor = self.restorer(self.evolution(features, cubes.shape[1]), skip)
        restored = restored.reshape(cubes.shape)
        return cubes + restored if self.config.residual else restored
