"""Random streams named by what they are for, so that none depends on what ran before."""

import hashlib
import math

import torch
from torch import Tensor


def create_generator(*purpose: object, device: torch.device | str = "cpu") -> torch.Generator:
    digest = hashlib.sha256(repr(purpose).encode()).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest[:8], "little"))


class RandomSource:
    """Random tensors on a generator's device."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator, self._device = generator, generator.device

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device)

    def integers(self, low: int, stop: int, *shape: int) -> Tensor:
        return torch.randint(low, stop, shape, generator=self._generator, device=self._device)

    def log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low * (self.uniform(*shape) * math.log(high / low)).exp()
