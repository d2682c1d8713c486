"""Scoring held-out patches, with noise that is the same in every run."""

import numpy as np

from fidnet.backend import TorchBackend
from fidnet.data.patches import PatchSet
from fidnet.evaluation.metrics import compute_psnr
from fidnet.network import FIDNet
from fidnet.training.batches import add_batch_noise
from fidnet.training.component_batches import create_validation_pairs
from fidnet.training.settings import Settings
from fidnet_runtime.training_api import SIGMAS_PER_UNIT, Array, NonFiniteError

_MIN_ERROR = 1e-3  # of the noise's variance; or a blank tile would outweigh all others


def _compute_noise_reduction(cube: Array, clean: Array) -> float:
    """PSNR over all components, with their noise as the peak."""
    return float(-10 * np.log10(np.mean((cube - clean) ** 2) * SIGMAS_PER_UNIT**2 + _MIN_ERROR))


class Validation:
    def __init__(self, patches: PatchSet, settings: Settings) -> None:
        count, available = settings.validation_patches, len(patches.patches)
        self._psnr = compute_psnr
        if settings.domain == "components":
            noisy, clean = create_validation_pairs(patches, settings)
            self._psnr = _compute_noise_reduction
        else:
            count = min(count, available)
            indices = [n * available // count for n in range(count)]
            clean = patches.read(indices, [0] * count)
            if patches.has_pairs:
                noisy = patches.read(indices, [0] * count, is_noisy=True)
            else:
                noisy = add_batch_noise(clean, settings, range(count), "validation")
        self._noisy, self._clean = noisy.numpy(), clean.numpy()

    def score(self, network: FIDNet, max_patch_count: int | None = None) -> float:
        """Mean PSNR in dB, or NaN for a network whose output is not finite."""
        try:
            outputs = TorchBackend(network).run(self._noisy[:max_patch_count])
        except NonFiniteError:
            return float("nan")
        return float(np.mean(list(map(self._psnr, outputs, self._clean))))
