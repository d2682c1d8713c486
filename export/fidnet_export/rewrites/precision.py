"""The precision plan: FP16, except where it would overflow or flip a phase."""

import torch
from torch import Tensor, nn

from fidnet_export.rewrites.attention import MixingMatrix
from fidnet_export.rewrites.norm import ReducedGroupNorm
from fidnet_export.rewrites.replace import replace_layers

_FP32, _FP16 = torch.float32, torch.float16

# The precision inside a part, and of its output. Amplitudes grow with the tile's area, and
# rounding on the way to an FFT flips phases near pi, so all of that path stays in FP32.
_PLAN = {
    "stem": (_FP32, _FP32),
    "fourier": (_FP32, _FP16),
    "spatial_first": (_FP16, _FP16),
    "restorer": (_FP16, _FP32),
    "folded.stem": (_FP16, _FP16),
    "folded.bank.analysis": (_FP16, _FP16),
    "folded.fourier": (_FP32, _FP16),
}


class AtPrecision(nn.Module):
    """Runs a module in one precision inside a graph of another."""

    def __init__(self, inner: nn.Module, inside: torch.dtype, outside: torch.dtype) -> None:
        super().__init__()
        self.inner, self.inside, self.outside = inner, inside, outside

    def forward(self, *inputs: Tensor) -> Tensor:
        output: Tensor = self.inner(*(tensor.to(self.inside) for tensor in inputs))
        return output.to(self.outside)


def to_half_precision(network: nn.Module) -> nn.Module:
    """Convert a rewritten FIDNet in place. The result still takes and returns FP32."""
    for layer_type in (ReducedGroupNorm, MixingMatrix):  # each sums over a whole tile
        replace_layers(network, layer_type, lambda part: AtPrecision(part, _FP32, _FP16))
    parts = dict(network.named_modules())
    for name, (inside, outside) in _PLAN.items():
        if name in parts:
            network.set_submodule(name, AtPrecision(parts[name], inside, outside))
    _convert_parameters_to_fp16(network)
    return network


def _convert_parameters_to_fp16(module: nn.Module) -> None:
    if isinstance(module, AtPrecision) and module.inside == _FP32:
        return
    for parameter in module.parameters(recurse=False):
        parameter.data = parameter.data.half()
    for child in module.children():
        _convert_parameters_to_fp16(child)
