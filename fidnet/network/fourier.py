"""The amplitude-phase block. Its transforms are modules so that export can replace them."""

import torch
from torch import Tensor, nn

from fidnet.network.layers import create_conv3x3

_MIN_AMPLITUDE = 1e-4  # amplitudes below this are rounding residue


class ToPolar(nn.Module):
    """Amplitude and phase of the unnormalised half spectrum of each image."""

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        spectrum = torch.fft.rfft2(images.to(torch.promote_types(images.dtype, torch.float32)))
        if spectrum.requires_grad:
            # The phase's slope is 1 / amplitude, which explodes on flat and black patches.
            spectrum = torch.where(
                spectrum.detach().abs() > _MIN_AMPLITUDE, spectrum, spectrum.detach()
            )
        return spectrum.abs(), spectrum.angle()


class FromPolar(nn.Module):
    """The images whose half spectra have this amplitude and phase."""

    def forward(self, amplitude: Tensor, phase: Tensor, columns: int) -> Tensor:
        # A filtered amplitude can be negative, where torch.polar is undefined.
        spectrum = torch.complex(amplitude * phase.cos(), amplitude * phase.sin())
        images: Tensor = torch.fft.irfft2(spectrum, s=(amplitude.shape[-2], columns))
        return images


class SpectrumFilter(nn.Module):
    """Filters amplitude and phase separately and returns to image space."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_polar = ToPolar()
        self.amplitude = create_conv3x3(width, width)
        self.phase = create_conv3x3(width, width)
        self.from_polar = FromPolar()

    def forward(self, features: Tensor) -> Tensor:
        amplitude, phase = self.to_polar(features)
        amplitude = amplitude + self.amplitude(amplitude)
        phase = phase + self.phase(phase)
        images: Tensor = self.from_polar(amplitude, phase, features.shape[-1])
        return images


class AmplitudePhaseBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, 1)
        self.filter = SpectrumFilter(width)
        self.out = create_conv3x3(width, width)

    def forward(self, features: Tensor) -> Tensor:
        filtered: Tensor = self.out(self.filter(self.mix(features)).abs())
        return filtered
