"""Checkpoints as other trainers save them."""

import re
from argparse import Namespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fidnet import FIDNet, NetworkConfig, load_checkpoint
from fidnet_runtime import ModelError
from tests.network.author_names import to_author_names

CONFIG = NetworkConfig(spatial_width=8, spectral_width=6)


def add_prefix(weights, prefix):
    return {prefix + name: weight for name, weight in weights.items()}


def scale_weights(weights):
    return {name: 2 * weight for name, weight in weights.items()}


WRAPPERS = {
    "bare": lambda weights: weights,
    "authors": lambda weights: {"net": weights, "optimizer": {"state": {}}, "epoch": 50},
    "data parallel": lambda weights: add_prefix(weights, "module."),
    "compiled": lambda weights: {"model": add_prefix(weights, "_orig_mod.module.")},
    "lightning": lambda weights: {
        "state_dict": add_prefix(weights, "model.") | {"loss.weight": torch.ones(1)}
    },
    "moving average": lambda weights: {"params": scale_weights(weights), "params_ema": weights},
    "arguments and scores": lambda weights: {
        "model_state_dict": weights,
        "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}},
        "args": Namespace(rate=1e-4),
        "psnr": np.float64(40),
    },
    "profiled": lambda weights: weights | {"total_ops": torch.ones(1)},
}


def assert_same_network(actual, expected):
    assert actual.config == expected.config
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("rename", [dict, to_author_names], ids=["our names", "authors' names"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_weights_are_found_in_any_wrapper(tmp_path, wrapper, rename):
    network = FIDNet(CONFIG)
    torch.save(WRAPPERS[wrapper](rename(network.state_dict())), tmp_path / "model.pth")
    assert_same_network(load_checkpoint(tmp_path / "model.pth"), network)


@pytest.mark.parametrize(
    "config",
    [
        NetworkConfig(),
        NetworkConfig(16, 16),
        NetworkConfig(6, 4, "baseline"),
        NetworkConfig(6, 4, "baseline+f", norm=False),
        NetworkConfig(8, 12, "fidnet", 48, 6, False, domain="components", folded=True, depth=2),
    ],
    ids=str,
)
def test_the_configuration_is_read_from_the_shapes_in_safetensors(tmp_path, config):
    network = FIDNet(config)
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    assert_same_network(load_checkpoint(tmp_path / "model.safetensors"), network)


def test_another_network_is_refused_with_its_first_key(tmp_path):
    torch.save(
        {"net": torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3)).state_dict()}, tmp_path / "a.pt"
    )
    with pytest.raises(ModelError, match=re.escape("'0.weight' is not part")):
        load_checkpoint(tmp_path / "a.pt")
