"""The patches of each step. They depend on the step alone, so resuming and splitting are exact."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

import torch
from torch import Tensor
from torch.utils.data import Dataset

from fidnet.data.noise import add_noise
from fidnet.data.patches import ORIENTATIONS, PatchSet
from fidnet.seeding import create_generator
from fidnet.training.distributed_context import DistributedContext
from fidnet.training.settings import Settings


@lru_cache(2)
def _shuffle_epoch(seed: int, epoch: int, count: int) -> tuple[list[int], list[int]]:
    generator = create_generator("epoch", seed, epoch)
    order = torch.randperm(count, generator=generator)
    return order.tolist(), torch.randint(ORIENTATIONS, (count,), generator=generator).tolist()


class CleanBatches(Dataset[Tensor]):
    """Indexed by step, it gives this process's part of the clean patches, and any noisy ones."""

    def __init__(self, patches: PatchSet, settings: Settings, context: DistributedContext) -> None:
        self._patches, self._settings, self._context = patches, settings, context

    def __getitem__(self, step: int) -> Tensor:
        count, indices, orientations = len(self._patches.patches), [], []
        for sample in self._context.get_sample_range(step, self._settings.batch_size):
            epoch, position = divmod(sample, count)
            order, epoch_orientations = _shuffle_epoch(self._settings.seed, epoch, count)
            indices.append(order[position])
            orientations.append(epoch_orientations[position])
        versions = (False, True) if self._patches.has_pairs else (False,)
        return torch.stack(
            [self._patches.read(indices, orientations, is_noisy) for is_noisy in versions]
        )


def iterate_band_pairs(
    patches: PatchSet, settings: Settings, context: DistributedContext, steps: range
) -> Iterator[tuple[Tensor, Tensor]]:
    """Noisy and clean batches on the training device."""
    batches = context.read(CleanBatches(patches, settings, context), steps)
    for step, (clean, *noisy) in zip(steps, batches, strict=True):
        samples = context.get_sample_range(step, settings.batch_size)
        yield noisy[0] if noisy else add_batch_noise(clean, settings, samples, settings.seed), clean


def add_batch_noise(
    clean: Tensor, settings: Settings, samples: Iterable[int], stream: object
) -> Tensor:
    cases = settings.noise
    return torch.stack(
        [
            add_noise(
                cube,
                cases[sample % len(cases)],
                create_generator(stream, sample, device=clean.device),
            )
            for sample, cube in zip(samples, clean, strict=True)
        ]
    )
