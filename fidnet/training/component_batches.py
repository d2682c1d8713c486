"""The pairs of each step for a network of components. They depend on the step alone."""

from collections.abc import Iterator

import torch
from numpy.random import RandomState
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.utils.data import Dataset

from fidnet.data.exposures import EXPOSURE_PLANES, create_exposure, measure_error_sigma
from fidnet.data.pack import read_materials
from fidnet.data.pairs import create_pairs, cut_tiles
from fidnet.data.patches import PatchSet
from fidnet.seeding import RandomSource, create_generator
from fidnet.training.distributed_context import DistributedContext
from fidnet.training.settings import Settings

_STEPS_PER_ROUND = 8  # a GPU makes their pairs in hardly more time than one step's
_MIN_EXPOSURE_COUNT = 16
# Larger errors are defects that the pipeline left in, which the network is not allowed to remove.
MAX_ERROR_SIGMA, MAX_ATTEMPT_COUNT = 3.0, 4


class Exposures(Dataset[Tensor]):
    """An endless, numbered run of exposures. Validation's has real scenes, if there are any."""

    def __init__(self, patches: PatchSet, settings: Settings, validating: bool = False) -> None:
        self._patches, self._cases = patches, settings.noise
        self._is_clean = settings.clean_scenes
        self._stream = "validation" if validating else settings.seed
        self._synthetic_fraction = (
            0.0 if validating and patches.patches else settings.synthetic_share
        )
        self._materials = read_materials(patches.pack) if self._synthetic_fraction else None

    def __getitem__(self, number: int) -> Tensor:
        rng = RandomState(create_generator("exposure", self._stream, number).initial_seed() % 2**32)
        materials = self._materials if rng.uniform() < self._synthetic_fraction else None
        for _ in range(MAX_ATTEMPT_COUNT):
            case = self._cases[number % len(self._cases)]
            planes = create_exposure(self._patches, materials, case, rng, self._is_clean)
            if measure_error_sigma(planes) < MAX_ERROR_SIGMA:
                break
        return planes


def create_validation_pairs(patches: PatchSet, settings: Settings) -> tuple[Tensor, Tensor]:
    exposures = Exposures(patches, settings, True)
    rng = RandomSource(create_generator("validation"))
    numbers = torch.arange(settings.validation_patches)
    with threadpool_limits(1):  # the matrices are too small for several threads
        exposed = torch.stack([exposures[number] for number in numbers.tolist()])
    tiles = cut_tiles(exposed, numbers, settings.patch_size, rng)
    return create_pairs(tiles, settings.patch_bands, rng, vary=False)


def iterate_component_pairs(
    patches: PatchSet, settings: Settings, context: DistributedContext, steps: range
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield this process's part of each step.

    The latest exposures are kept in a pool on the device.
    """
    size, pool_size = settings.batch_size, settings.exposures_kept
    rounds = range(steps.start // _STEPS_PER_ROUND, -(-steps.stop // _STEPS_PER_ROUND))

    def get_active_range(round_: int) -> range:
        patch_count = (round_ + 1) * _STEPS_PER_ROUND * size
        exposure_count = (
            max(_MIN_EXPOSURE_COUNT, size) + patch_count // settings.patches_per_exposure
        )
        return range(max(0, exposure_count - pool_size), exposure_count)

    numbers = range(get_active_range(rounds.start).start, get_active_range(rounds.stop - 1).stop)
    exposure_iterator, stored = context.read(Exposures(patches, settings), numbers), numbers.start
    shape = (min(pool_size, numbers.stop), sum(EXPOSURE_PLANES), *patches.shape[1:])
    pool = torch.empty(shape, device=context.device)
    for round_ in rounds:
        window = get_active_range(round_)
        for number in range(stored, window.stop):
            pool[number % pool_size] = next(exposure_iterator)
        stored = window.stop
        rng = RandomSource(create_generator("pairs", settings.seed, round_, device=context.device))
        indices = rng.integers(window.start, window.stop, _STEPS_PER_ROUND * size) % pool_size
        tiles = cut_tiles(pool, indices, settings.patch_size, rng)
        inputs, targets = create_pairs(tiles, settings.patch_bands, rng, vary=True)
        for index in range(_STEPS_PER_ROUND):
            if round_ * _STEPS_PER_ROUND + index in steps:
                samples = context.get_sample_range(index, size)
                yield (
                    inputs[samples.start : samples.stop],
                    targets[samples.start : samples.stop],
                )
