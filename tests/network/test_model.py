import numpy as np
import pytest
import torch

from fidnet import FIDNet, NetworkConfig, TorchBackend
from fidnet_runtime import Denoiser, ModelError
from tests.support import compute_psnr, generate_random_tile, get_shared_file


@pytest.mark.parametrize("case", range(4))
def test_matches_the_authors_code(released, case):
    golden = np.load(get_shared_file("reference/golden.npz"))
    with torch.inference_mode():
        output = released(torch.from_numpy(golden[f"input_{case}"]))
    assert compute_psnr(output, golden[f"output_{case}"]) >= 85


def test_default_configuration_has_the_papers_size():
    assert round(sum(weight.numel() for weight in FIDNet().parameters()) / 1e6, 2) == 0.48


@pytest.mark.parametrize("variant", ["baseline", "baseline+f", "fidnet"])
def test_every_weight_of_every_variant_gets_a_gradient(variant):
    torch.manual_seed(0)
    network = FIDNet(NetworkConfig(8, 4, variant))
    output = network(torch.rand(2, 3, 8, 12))
    output.square().sum().backward()
    assert output.shape == (2, 3, 8, 12)
    assert all(weight.grad.abs().sum() > 0 for weight in network.parameters())


def test_cubes_in_a_batch_are_independent(network):
    cubes = torch.from_numpy(generate_random_tile(2, 3, 8, 16))
    with torch.inference_mode():
        assert compute_psnr(network(cubes)[1], network(cubes[1:])[0]) > 100


def test_band_reach_equals_the_receptive_radius():
    torch.manual_seed(0)
    network = FIDNet(NetworkConfig(4, 8)).double()
    cube = torch.rand(1, 40, 8, 8, dtype=torch.float64, requires_grad=True)
    network(cube)[0, 20].square().sum().backward()
    seen = cube.grad[0].flatten(1).any(dim=1).nonzero().flatten()
    assert (seen - 20).abs().max() == network.info.band_reach


@pytest.mark.parametrize(
    "settings", [{"variant": "large"}, {"spatial_width": 6}, {"spectral_width": 0}]
)
def test_impossible_configurations_are_rejected(settings):
    with pytest.raises(ModelError, match=next(iter(settings))):
        NetworkConfig(**settings)


def test_pytorch_backend_serves_the_denoiser(network, run_pytorch):
    tile = generate_random_tile(5, 16, 24)
    denoised = Denoiser(TorchBackend(network), plain=True)(tile, layout="bhw")
    np.testing.assert_array_equal(denoised, run_pytorch(tile))
