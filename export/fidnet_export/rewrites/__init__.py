"""Equivalent layers that every engine takes and runs fast. They need only PyTorch."""

import copy

from torch import nn

from fidnet.network import FIDNet
from fidnet.network.fourier import FromPolar, ToPolar
from fidnet.network.fusion import CrossAttention
from fidnet.network.spectral import DenseBlock
from fidnet_export.rewrites.attention import FoldedAttention
from fidnet_export.rewrites.dense import RegroupedDenseBlock
from fidnet_export.rewrites.dft import MatrixFromPolar, MatrixToPolar
from fidnet_export.rewrites.norm import ReducedGroupNorm
from fidnet_export.rewrites.precision import to_half_precision
from fidnet_export.rewrites.replace import replace_layers


# One file serves every processor, so rewrites that help some and harm others are left out. Two
# columns at once gain 14% with AVX-512 and lose 7% with AVX2. 3-D convolutions as 2-D ones gain 10%
# on ONNX Runtime and lose as much on OpenVINO. Folding the stem away is not exact at the borders.
def rewrite(network: FIDNet, fp16: bool = False) -> nn.Module:
    """Return a copy of the network in the form that is exported."""
    portable = copy.deepcopy(network).cpu()
    replace_layers(portable, ToPolar, lambda _: MatrixToPolar())
    replace_layers(portable, FromPolar, lambda _: MatrixFromPolar())
    replace_layers(portable, nn.GroupNorm, ReducedGroupNorm)
    replace_layers(portable, CrossAttention, FoldedAttention)
    replace_layers(portable, DenseBlock, RegroupedDenseBlock)
    return (to_half_precision(portable) if fp16 else portable).eval().requires_grad_(False)
