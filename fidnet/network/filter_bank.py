"""A learned Wiener filter: each component's local frequencies, with a gate on each of them.

All components share its weights, and it treats a component and its negative alike. A plain
network needs over ten times as many patches to learn that.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fidnet.network.layers import create_conv3x3

FOLD = 2  # pixels between the windows
_WINDOW = 4
FREQUENCIES = _WINDOW**2
_GAIN = 2.0  # the noise's coefficients then have a sigma of a half
_INITIAL_GATE_BIAS, _INITIAL_GATE_SLOPE = 3.0, 3.0  # a gate starts half closed at two sigmas
_OWN_WEIGHT = 0.7  # of a frequency's own magnitude, beside that of all the others


class FilterBank(nn.Module):
    """Takes (images, 1, rows, columns)."""

    def __init__(self) -> None:
        super().__init__()
        self.analysis = nn.Conv2d(1, FREQUENCIES, _WINDOW, FOLD, padding=1, bias=False)
        self.gates = create_conv3x3(FREQUENCIES, FREQUENCIES)
        self.synthesis = nn.Conv2d(FREQUENCIES, FOLD**2, 3, padding=1, bias=False)

    def estimate_noise(
        self, coefficients: Tensor, magnitudes: Tensor, gate_logits: Tensor
    ) -> Tensor:
        """Return the images' noise, from their `analysis` coefficients.

        `gate_logits` is added to those of the bank's own gates.
        """
        noise_coefficients = coefficients * (self.gates(magnitudes) + gate_logits).sigmoid()
        return functional.pixel_shuffle(self.synthesis(noise_coefficients), FOLD)

    @torch.no_grad()
    def initialize_as_cosines(self) -> None:
        """Start as an overlapping cosine transform whose gates pass weak coefficients."""
        steps = torch.arange(_WINDOW)
        waves = functional.normalize(torch.cos(math.pi * (steps + 0.5) * steps[:, None] / _WINDOW))
        basis = torch.einsum("ir,jc->ijrc", waves, waves).flatten(0, 1)
        self.analysis.weight.copy_(_GAIN * basis[:, None])
        spread = functional.pad(basis, [1] * 4).flip(1, 2) * (FOLD / _WINDOW) ** 2 / _GAIN
        phases = [spread[:, top::FOLD, left::FOLD] for top in (1, 0) for left in (1, 0)]
        self.synthesis.weight.copy_(torch.stack(phases))
        weights = _OWN_WEIGHT * torch.eye(FREQUENCIES) + (1 - _OWN_WEIGHT) / FREQUENCIES
        self.gates.weight.copy_(-_INITIAL_GATE_SLOPE * weights[:, :, None, None] / 9)
        self.gates.get_parameter("bias").fill_(_INITIAL_GATE_BIAS)
