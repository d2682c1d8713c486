import math

import pytest
import torch

from fidnet import FIDNet
from fidnet.network.fourier import ToPolar
from fidnet_export.probe import create_probe
from fidnet_export.rewrites import rewrite


@pytest.mark.parametrize("seed", range(3))  # with 0, the first draw has a phase within 1e-6 of pi
def test_no_phase_lies_where_rounding_could_flip_it(seed):
    torch.manual_seed(seed)
    network, phases = FIDNet().eval(), []
    probe = create_probe(network)
    noisy = torch.from_numpy(probe.noisy)[None]
    assert probe.measure_parity(rewrite(network)(noisy)[0].numpy()) > 110

    for layer in network.modules():
        if isinstance(layer, ToPolar):
            layer.register_forward_hook(lambda _, __, polar: phases.append(polar[1]))
    with torch.inference_mode():
        network(noisy)
    gaps = math.pi - torch.stack(phases).abs()
    assert gaps[gaps > 0].min() > 2e-5  # the purely real bins have none
