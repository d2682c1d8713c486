"""Files of each released format version must open for ever. Never regenerate tests/stored.

Version 1 is a tiny network, trained for three steps on two synthetic scenes. Versions 2 and 3
are the models that releases 0.2.0 and 0.4.0 bundled.
"""

import shutil

import numpy as np
import pytest

import fidnet
from fidnet.data.patches import list_patches
from fidnet.training.run import train
from fidnet_runtime import Denoiser
from fidnet_runtime.model.file import ModelFile
from simulated_camera import SimulatedCamera
from tests.support import ROOT, add_white_noise, compute_psnr, generate_landscape, generate_scene

STORED = ROOT / "tests/stored"


def test_version_1_checkpoint_and_model_give_their_stored_output():
    probe = ModelFile.read(STORED / "model_v1.onnx").probe
    network = fidnet.load_checkpoint(STORED / "checkpoint_v1.pt")
    for denoiser, parity in (
        (Denoiser(fidnet.TorchBackend(network), tile=32, plain=True), 80),
        (Denoiser(STORED / "model_v1.onnx", backend="onnxruntime", tile=32, plain=True), 50),
    ):
        assert probe.measure_parity(denoiser(probe.noisy, layout="bhw")) > parity


def test_version_1_run_still_resumes(tmp_path):
    for directory in ("cubes", "run"):
        (tmp_path / directory).mkdir()
    for seed in range(2):
        np.save(tmp_path / f"cubes/s{seed}.npy", generate_scene(16, 16, 4, seed))
    shutil.copy(STORED / "checkpoint_v1.pt", tmp_path / "run/last.pt")
    trainer = train(tmp_path / "cubes", tmp_path / "run", resume=True, steps=4)
    assert [row["step"] for row in trainer.progress.history] == [3, 4]


@pytest.mark.parametrize("version", [2, 3])
def test_later_checkpoints_and_models_still_suit_the_spectral_stage(version):
    clean = generate_landscape(64, 64, 24)
    network = fidnet.load_checkpoint(STORED / f"checkpoint_v{version}.pt")
    for model in (fidnet.TorchBackend(network), STORED / f"model_v{version}.onnx"):
        assert compute_psnr(Denoiser(model)(add_white_noise(clean, 0.1)), clean) > 35.3


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_camera_file_still_calibrates_and_denoises(version):
    camera, clean = SimulatedCamera(16, 12, 1500), generate_landscape(64, 16, 12)
    result = Denoiser(camera=STORED / f"camera_v{version}.npz")(camera.take(clean))
    assert compute_psnr(result, clean) > compute_psnr(camera.capture_ideal(clean), clean) + 4


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_pack_opens(version):
    patches = list_patches(STORED / f"pack_v{version}.h5", 8, 3)
    expected = np.linspace(0, 1, 3 * 8 * 8).reshape(1, 3, 8, 8)
    np.testing.assert_allclose(patches.read([0], [0]), expected, atol=1e-3)
    assert not patches.has_pairs
