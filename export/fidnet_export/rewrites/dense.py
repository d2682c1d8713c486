"""Dense blocks regrouped by input."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fidnet.network.spectral import DenseBlock


class RegroupedDenseBlock(nn.Module):
    """Convolves each feature once, for all the layers that read it.

    The arithmetic is the same, but wide outputs fill vector registers that 12 channels leave
    partly empty, and only one concatenation remains.
    """

    def __init__(self, block: DenseBlock) -> None:
        super().__init__()
        weights = [layer.get_parameter("weight").detach() for layer in block.layers]
        self.growth = weights[0].shape[0]
        edges = [0, *(weight.shape[1] for weight in weights)]
        self.kernels = nn.ParameterList(
            torch.cat([reader[:, edges[source] : edges[source + 1]] for reader in weights[source:]])
            for source in range(len(weights))
        )
        self.out = block.out

    def forward(self, features: Tensor) -> Tensor:
        gathered = [features]
        first, *later = self.kernels
        sums = functional.conv3d(features, first, padding=1)
        for kernel in later:
            complete, pending = sums.split([self.growth, kernel.shape[0]], dim=1)
            gathered.append(complete.relu())
            sums = functional.conv3d(gathered[-1], kernel, padding=1) + pending
        refined: Tensor = self.out(torch.cat([*gathered, sums.relu()], dim=1)) + features
        return refined
