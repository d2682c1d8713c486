"""One optimiser step, as fast as the device allows."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fidnet.network import FIDNet
from fidnet.replay import Replayed
from fidnet.training.distributed_context import DistributedContext
from fidnet.training.loss import compute_fidnet_loss
from fidnet.training.muon import Muon
from fidnet.training.settings import Settings
from fidnet.training.tuning import count_samples_per_pass, has_native_bf16, tune_for_training

# With AVX-512, PyTorch 2.13's Conv3d gives garbage for its weights' gradient at this depth.
_BF16_UNSAFE_BAND_COUNT = 2


class TrainingStep:
    def __init__(self, network: FIDNet, settings: Settings, context: DistributedContext) -> None:
        self._settings, self._context = settings, context
        self.bf16 = settings.precision == "bf16" or (
            settings.precision == "auto" and has_native_bf16(context.device)
        )
        if context.device.type == "cpu" and settings.patch_bands == _BF16_UNSAFE_BAND_COUNT:
            self.bf16 = False
        tune_for_training(network, context.device)
        self._module: nn.Module = network
        if context.size > 1:
            self._module = DistributedDataParallel(self._module)
        self._folding = settings.patch_bands if settings.folded else 1
        self._parameters = list(network.parameters())
        betas = (settings.beta1, settings.beta2)
        optimizer = Muon if settings.optimizer == "muon" else torch.optim.Adam
        self.optimizer = optimizer(self._parameters, betas=betas)
        self._gradients = (
            self._accumulate_gradients if context.size > 1 else Replayed(self._accumulate_gradients)
        )

    def step(self, noisy: Tensor, clean: Tensor, rate: float) -> float:
        """Run one step and return the batch's loss.

        If the loss or a gradient is not finite, return NaN and change nothing.
        """
        loss, gradient_norm = self._context.sum_over_processes(self._gradients(noisy, clean))
        if not math.isfinite(loss + gradient_norm):
            return math.nan
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        return loss

    def _accumulate_gradients(self, noisy: Tensor, clean: Tensor) -> Tensor:
        """Give the weights their gradients. Returns the loss and the gradients' norm."""
        self.optimizer.zero_grad()
        size = self._settings.micro_batch or max(
            1, count_samples_per_pass(self._context.device) // (clean[0].numel() // self._folding)
        )
        parts = list(zip(noisy.split(size), clean.split(size), strict=True))
        losses = [self._run_backward_pass(*part, is_last=part is parts[-1]) for part in parts]
        gradients = [weight.grad for weight in self._parameters if weight.grad is not None]
        return torch.stack([torch.stack(losses).sum(), nn.utils.get_total_norm(gradients)])

    def _run_backward_pass(self, noisy: Tensor, clean: Tensor, is_last: bool) -> Tensor:
        module = self._module
        skips_sync = isinstance(module, DistributedDataParallel) and not is_last
        with module.no_sync() if skips_sync else nullcontext():  # type: ignore[operator]
            with torch.autocast(
                self._context.device.type, torch.bfloat16, self.bf16, cache_enabled=False
            ):
                denoised = module(noisy)
            settings = self._settings
            loss = compute_fidnet_loss(
                denoised, clean, settings.fourier_weight, settings.pixel_loss
            )
            loss = loss * (len(clean) / settings.batch_size)
            (loss * self._context.size).backward()  # the processes' gradients are averaged
        return loss.detach()
