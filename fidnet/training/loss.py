"""The training loss; by default, the paper's."""

from torch import Tensor
from torch.nn.functional import l1_loss

from fidnet.network.fourier import ToPolar

_to_polar = ToPolar()


def compute_fidnet_loss(
    denoised: Tensor, clean: Tensor, fourier_weight: float, pixel_loss: str = "l1"
) -> Tensor:
    """Return the pixel loss, plus L1 on each band's amplitude and on its raw phase."""
    denoised = denoised.float()
    if pixel_loss == "l1":
        loss = l1_loss(denoised, clean)
    else:  # a squared error would care only for the hardest patches
        loss = (denoised - clean).square().flatten(1).mean(dim=1).clamp_min(1e-12).sqrt().mean()
    if fourier_weight:
        (amplitude, phase), (clean_amplitude, clean_phase) = _to_polar(denoised), _to_polar(clean)
        fourier = l1_loss(amplitude, clean_amplitude) + l1_loss(phase, clean_phase)
        loss = loss + fourier_weight * fourier
    return loss
