"""The real 2-D FFT and its inverse as products with cosine and sine matrices.

TensorRT has no DFT before 11.2. The matrices are computed from the input's shape, so one graph
serves every tile size, and an engine that knows the size folds them into constants.
"""

import math

import torch
from torch import Tensor, nn

from fidnet_export.rewrites.trigonometry import compute_angle, compute_cosine_and_sine


def _is_on_real_axis(steps: Tensor, size: int) -> Tensor:
    return (steps == 0) | (2 * steps == size)


def _build_dft_basis(size: int, frequencies: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cosines and sines of shape (size, frequencies)."""
    products = torch.arange(size, device=device)[:, None] * torch.arange(frequencies, device=device)
    steps = products % torch.full((), size, device=device)
    radians = steps.float() * (math.tau / size)
    # sin(pi) is not 0 in floats, and its sign would decide the phase of the purely real bins.
    return radians.cos(), torch.where(_is_on_real_axis(steps, size), 0.0, radians.sin())


class MatrixToPolar(nn.Module):
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = images.shape[-2:]
        cos_across, sin_across = _build_dft_basis(columns, columns // 2 + 1, images.device)
        cos_down, sin_down = _build_dft_basis(rows, rows, images.device)
        across = torch.cat([images @ cos_across, images @ sin_across], dim=-2)
        real = torch.cat([cos_down, -sin_down], dim=1) @ across
        imaginary = torch.cat([-sin_down, -cos_down], dim=1) @ across
        return (real * real + imaginary * imaginary).sqrt(), compute_angle(real, imaginary)


class MatrixFromPolar(nn.Module):
    def forward(self, amplitude: Tensor, phase: Tensor, columns: int) -> Tensor:
        rows, frequencies = amplitude.shape[-2:]
        cos_across, sin_across = _build_dft_basis(columns, frequencies, amplitude.device)
        cos_down, sin_down = _build_dft_basis(rows, rows, amplitude.device)
        # Every other column of the half spectrum also stands for its mirror image.
        unpaired = _is_on_real_axis(torch.arange(frequencies, device=amplitude.device), columns)
        fraction = torch.where(unpaired, 1.0, 2.0) / (rows * columns)
        cos_across, sin_across = (cos_across * fraction).T, (sin_across * fraction).T

        cosine, sine = compute_cosine_and_sine(phase)
        spectrum = torch.cat([amplitude * cosine, amplitude * sine], dim=-1)
        real = spectrum @ torch.cat([cos_across, -sin_across])
        imaginary = spectrum @ torch.cat([sin_across, cos_across])
        return torch.cat([cos_down, -sin_down], dim=1) @ torch.cat([real, imaginary], dim=-2)
