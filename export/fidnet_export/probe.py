"""The tile on which engines are compared with PyTorch."""

import math

import numpy as np
import torch
from torch import Tensor

from fidnet.network import FIDNet
from fidnet.network.fourier import ToPolar
from fidnet_runtime.export_api import Probe

_NOISE_SIGMA = 30 / 255
_DRAW_COUNT = 8


def create_probe(network: FIDNet) -> Probe:
    """Return the probe, of several noise draws, in which rounding is least likely to flip a phase.

    A flip between -pi and pi is harmless, but would fail a sound graph or backend.
    """
    return max(
        (_draw_probe(network, seed) for seed in range(_DRAW_COUNT)), key=lambda pair: pair[0]
    )[1]


def _draw_probe(network: FIDNet, seed: int) -> tuple[float, Probe]:
    """Return a probe's smallest clearance in any of the network's spectra, and the probe."""
    band, row, column = np.indices(network.info.probe_shape)
    scene = 0.4 + 0.2 * np.sin(band / 3 + row / 4) + 0.25 * np.sign(row + 7.5 - column)
    if network.info.folded:  # its inputs have no mean, and a compressed range
        scene = (scene - scene.mean()) / 2
    # Unlike default_rng, RandomState promises the same stream in every NumPy release.
    noisy = np.random.RandomState(seed).normal(scene, _NOISE_SIGMA).astype(np.float32)
    clearances = [math.inf]
    hooks = [
        layer.register_forward_hook(
            lambda _, __, polar: clearances.append(_measure_clearance(*polar))
        )
        for layer in network.modules()
        if isinstance(layer, ToPolar)
    ]
    with torch.inference_mode():
        expected_output = network(torch.from_numpy(noisy)[None])[0].numpy()
    for hook in hooks:
        hook.remove()
    return min(clearances), Probe(noisy, expected_output)


def _measure_clearance(amplitude: Tensor, phase: Tensor) -> float:
    """Return how near a bin comes to the negative real axis, over the mean amplitude."""
    distance = (amplitude * phase.sin()).abs() / amplitude.mean()
    may_flip = amplitude * phase.cos() < 0
    rows, frequencies = phase.shape[-2:]
    may_flip[..., :: rows // 2, :: frequencies - 1] = False  # these are exactly real everywhere
    return float(distance.where(may_flip, math.inf).min())
