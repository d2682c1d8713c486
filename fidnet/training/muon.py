"""Muon (K. Jordan and others, 2024) for convolutions, with Adam for the other weights.

torch.optim.Muon takes only matrices, and works in bf16, which most CPUs emulate.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from fidnet.replay import Replayed

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATION_COUNT = 5
_STEP_SIZE = 0.2  # of the rate: the size of Adam's typical step, so that one rate serves both
_WEIGHT_DECAY = 0.05  # its steps never shrink, so weights would otherwise keep growing
_MIN_CHANNEL_COUNT = 4


class Muon(torch.optim.Adam):
    def __init__(self, weights: Iterable[Tensor], betas: tuple[float, float]) -> None:
        parameters = list(weights)
        super().__init__(parameters, betas=betas, foreach=True)
        self._kernels = [
            weight
            for weight in parameters
            if weight.dim() > 2 and min(weight.shape[:2]) >= _MIN_CHANNEL_COUNT
        ]
        self._replayed_update = Replayed(self._update_kernels)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        gradients = [kernel.grad for kernel in self._kernels]
        if self._kernels:
            rate = self._kernels[0].new_full((), self.param_groups[0]["lr"])
            self._replayed_update(rate, *gradients)  # type: ignore[arg-type]
        for kernel in self._kernels:
            kernel.grad = None  # Adam skips weights without one
        super().step()
        for kernel, gradient in zip(self._kernels, gradients, strict=True):
            kernel.grad = gradient

    def _update_kernels(self, rate: Tensor, *gradients: Tensor) -> None:
        decay = 1 - rate * _WEIGHT_DECAY
        kernels_by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = {}
        for kernel, gradient in zip(self._kernels, gradients, strict=True):
            # Adam's own loader expects a step in every state.
            state = self.state[kernel] or {"step": torch.zeros(()), "momentum": gradient * 0}
            self.state[kernel] = state
            state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
            nesterov_update = gradient.lerp(state["momentum"], _MOMENTUM).flatten(1)
            kernels_by_shape.setdefault(nesterov_update.shape, []).append((kernel, nesterov_update))
        for shape, members in kernels_by_shape.items():
            directions = _orthogonalize(
                torch.stack([nesterov_update for _, nesterov_update in members])
            )
            for (kernel, _), direction in zip(members, directions, strict=True):
                size = _STEP_SIZE * max(shape) ** 0.5
                kernel.mul_(decay).addcmul_(direction.reshape(kernel.shape), rate, value=-size)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps, which push every singular value of each matrix towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    linear, cubic, quintic = _QUINTIC
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(_ITERATION_COUNT):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
