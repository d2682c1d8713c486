import json
import math

import numpy as np
import pytest
import torch

from fidnet import FIDNet, NetworkConfig
from fidnet.training.distributed_context import DistributedContext
from fidnet.training.loop import compute_learning_rate
from fidnet.training.loss import compute_fidnet_loss
from fidnet.training.run import choose_settings
from fidnet.training.settings import Settings, read_config
from fidnet.training.training_step import TrainingStep
from fidnet_runtime import InputError
from tests.support import generate_random_tile


def create_training_step(device="cpu", **changes):
    torch.manual_seed(0)
    network = FIDNet(NetworkConfig(4, 2)).to(device)
    settings = Settings(**{"batch_size": 3, "precision": "fp32", **changes})
    return TrainingStep(network, settings, DistributedContext(torch.device(device))), network


def flatten_gradients(network):
    return torch.cat([weight.grad.flatten() for weight in network.parameters()])


def test_the_default_preset_is_for_components_and_paper_is_the_papers_recipe():
    assert choose_settings(None, {}).domain == "components"
    paper = choose_settings("paper", {})
    assert (paper.batch_size, paper.epochs, paper.beta1, paper.beta2) == (16, 50, 0.9, 0.99)
    assert (paper.fourier_weight, paper.network) == (0.01, NetworkConfig())
    assert [compute_learning_rate(paper, epoch, 50) for epoch in (0, 39, 40, 49)] == [2e-4] * 2 + [
        1e-4
    ] * 2


def test_loss_is_l1_on_pixels_amplitude_and_phase():
    denoised, clean = generate_random_tile(2, 2, 3, 16, 16)
    ours, true = np.fft.rfft2(denoised), np.fft.rfft2(clean)
    fourier = np.abs(abs(ours) - abs(true)).mean() + np.abs(np.angle(ours) - np.angle(true)).mean()
    loss = compute_fidnet_loss(torch.from_numpy(denoised), torch.from_numpy(clean), 0.01)
    assert loss.item() == pytest.approx(np.abs(denoised - clean).mean() + 0.01 * fourier, rel=1e-5)


@pytest.mark.parametrize("level", [0.0, 1e-25, 0.3, 1.0])
@pytest.mark.parametrize("side", [16, 20])
def test_gradients_stay_finite_and_bounded_on_black_and_flat_patches(level, side):
    flat = torch.full((3, 2, side, side), level)
    training_step, network = create_training_step()
    assert math.isfinite(training_step.step(flat, flat, 1e-3))
    assert flatten_gradients(network).norm() < 1e3
    output = (flat + level * 1e-7 * torch.randn(flat.shape)).requires_grad_()
    compute_fidnet_loss(output, flat + 0.1, 0.01).backward()
    assert output.grad.abs().max() < 1


def test_micro_batches_add_up_to_the_batch():
    noisy, clean = torch.from_numpy(generate_random_tile(2, 3, 2, 8, 8))
    results = []
    for micro_batch in (3, 2):
        training_step, network = create_training_step(micro_batch=micro_batch)
        results.append((training_step.step(noisy, clean, 1e-3), flatten_gradients(network)))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mixed_precision_follows_fp32_and_keeps_fp32_weights(device):
    noisy, clean = torch.from_numpy(generate_random_tile(2, 3, 3, 8, 8)).to(device)
    full = create_training_step(device)[0].step(noisy, clean, 1e-3)
    training_step, network = create_training_step(device, precision="bf16")
    mixed = training_step.step(noisy, clean, 1e-3)
    assert mixed != full
    assert mixed == pytest.approx(full, rel=0.03)
    assert flatten_gradients(network).dtype == torch.float32


def test_patches_of_two_bands_get_the_gradients_of_fp32_on_a_cpu():
    noisy, clean = torch.from_numpy(generate_random_tile(2, 3, 2, 8, 8))
    results = []
    for precision in ("fp32", "bf16"):
        training_step, network = create_training_step(precision=precision, patch_bands=2)
        results.append((training_step.step(noisy, clean, 1e-3), flatten_gradients(network)))
    torch.testing.assert_close(*results)


def test_a_non_finite_loss_changes_no_weight():
    training_step, network = create_training_step()
    before = [weight.detach().clone() for weight in network.parameters()]
    cube = torch.full((3, 2, 8, 8), math.inf)
    assert math.isnan(training_step.step(cube, cube, 1e-3))
    assert all(map(torch.equal, before, network.parameters()))


def test_explicit_epochs_override_the_steps_of_a_preset():
    assert choose_settings("quick", {"epochs": 2}).steps == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_files_are_read_as_editors_save_them(tmp_path, encoding):
    content = {"learning-rate": "1e-3", "noise": ["sensor"], "init": None}
    (tmp_path / "config.json").write_text(json.dumps(content), encoding)
    expected = {"learning_rate": 1e-3, "noise": ("sensor",), "init": None}
    assert read_config(tmp_path / "config.json") == expected


@pytest.mark.parametrize(
    "text",
    ["steps: 3", "[]", '{"stpes": 3}', '{"steps": 2.5}', '{"steps": [1]}', '{"noise": ["fog"]}'],
)
def test_bad_config_files_are_rejected(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=r"config\.json"):
        read_config(tmp_path / "config.json")
