"""Training a network of components, and the bundled one."""

import numpy as np
import pytest
import torch

import fidnet
from fidnet.checkpoint import DEFAULT_CHECKPOINT
from fidnet.data.materials import load_installed_materials
from fidnet.data.pack import write_pack
from fidnet.data.patches import list_patches
from fidnet.data.scenes import ReadOptions, read_scenes
from fidnet.data.synthetic import generate_synthetic_scene
from fidnet.training.component_batches import create_validation_pairs
from fidnet.training.muon import Muon
from fidnet.training.run import choose_settings, train
from fidnet_runtime.model.file import DEFAULT_MODEL, ModelFile
from tests.support import add_white_noise, generate_landscape

pytest.importorskip("earthlib", reason="earthlib needs Python 3.11")

SMALL = {"patch_size": 16, "batch_size": 8, "validation_patches": 8, "patches_per_exposure": 8}


@pytest.fixture(scope="module")
def cubes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("landscapes")
    for seed in range(3):
        np.save(directory / f"scene_{seed}.npy", generate_landscape(40, 40, 20, seed))
    return directory


def load_weights(path):
    return torch.cat([w.flatten() for w in fidnet.load_checkpoint(path).state_dict().values()])


def test_the_default_preset_learns_and_resumes_exactly(cubes, tmp_path):
    whole = train(cubes, tmp_path / "whole", steps=24, validate_every=2, **SMALL)
    scores = [row["validation_psnr"] for row in whole.progress.history]
    assert scores[-1] > scores[0] + 0.3
    assert fidnet.load_checkpoint(tmp_path / "whole/best.pt").info.domain == "components"

    train(cubes, tmp_path / "cut", steps=24, time_limit=1e-9, **SMALL)
    train(cubes, tmp_path / "cut", resume=True)
    assert torch.equal(
        load_weights(tmp_path / "cut/last.pt"), load_weights(tmp_path / "whole/last.pt")
    )


def test_the_bundled_checkpoint_can_be_fine_tuned(cubes, tmp_path):
    tuned = train(cubes, tmp_path, init="default", steps=1, learning_rate=1e-4, **SMALL)
    assert tuned.progress.history[0]["validation_psnr"] > 3
    assert 0 < (load_weights(tmp_path / "last.pt") - load_weights("default")).abs().max() < 1e-3


def test_on_noisy_cubes_validation_does_not_reward_keeping_their_noise(tmp_path):
    np.save(tmp_path / "noisy.npy", add_white_noise(generate_landscape(110, 110, 30), 0.05))
    write_pack(tmp_path / "data.h5", read_scenes([tmp_path / "noisy.npy"], ReadOptions()))
    patches = list_patches(tmp_path / "data.h5", 108, 30)
    network = fidnet.load_checkpoint("default")

    def is_network_preferred(clean_scenes):
        changes = {"clean_scenes": clean_scenes, "noise": "sensor", "validation_patches": 8}
        inputs, targets = create_validation_pairs(patches, choose_settings(None, changes))
        with torch.inference_mode():
            denoised = network(inputs)
        partly_denoised = denoised.lerp(inputs, 0.3)
        return (denoised - targets).square().mean() < (partly_denoised - targets).square().mean()

    assert is_network_preferred(clean_scenes=False)
    assert not is_network_preferred(clean_scenes=True)


def test_the_bundled_model_file_is_the_bundled_checkpoint():
    model, network = ModelFile.read(DEFAULT_MODEL), fidnet.load_checkpoint("default")
    with torch.inference_mode():
        assert (
            model.probe.measure_parity(
                network(torch.from_numpy(model.probe.noisy)[None])[0].numpy()
            )
            > 80
        )
    assert (network.config.variant, model.info.domain) == ("fidnet", "components")
    assert DEFAULT_MODEL.stat().st_size + DEFAULT_CHECKPOINT.stat().st_size < 5e6


def test_synthetic_scenes_are_seeded_varied_and_in_range():
    materials = load_installed_materials()
    scenes = [
        generate_synthetic_scene(materials, 20, 40, np.random.RandomState(n % 12))
        for n in range(13)
    ]
    np.testing.assert_array_equal(scenes[0], scenes[12])
    assert len({scene.tobytes() for scene in scenes}) == 12
    assert all(scene.min() >= 0 and scene.max() == 1 for scene in scenes)


def test_muon_steps_equally_far_in_every_direction():
    kernel = torch.nn.Parameter(torch.zeros(4, 4, 3, 3))
    directions = torch.randn(4, 36, generator=torch.Generator().manual_seed(0))
    kernel.grad = (directions * torch.logspace(0, -2, 4)[:, None]).reshape(kernel.shape)
    Muon([kernel], (0.9, 0.99)).step()
    sizes = torch.linalg.svdvals(kernel.detach().flatten(1))
    assert sizes.max() < 2 * sizes.min()
