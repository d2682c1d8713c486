"""Real noisy and clean pairs, in training and in evaluation."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from fidnet.data.patches import list_patches
from fidnet.data.real_pairs import fit_exposure
from fidnet.evaluation.command import main as evaluate
from fidnet.training.command import main as train_command
from fidnet.training.run import train
from tests.support import add_white_noise, assert_input_error, generate_landscape

SIGMA = 0.03
SMALL = {"patch_size": 16, "batch_size": 4, "validation_patches": 4}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Long exposures, and exposures a tenth as long with a dark level of 100 counts."""
    root = tmp_path_factory.mktemp("pairs")
    for name in ("clean", "noisy", "halved"):
        (root / name).mkdir()
    for seed in range(2):
        clean = generate_landscape(40, 40, 12, seed)
        clean = (clean - clean.min()) / np.ptp(clean)
        np.save(root / f"clean/{seed}.npy", 4000 * clean)
        for name, sigma in (("noisy", SIGMA), ("halved", SIGMA / 2)):
            np.save(root / f"{name}/{seed}.npy", 100 + 400 * add_white_noise(clean, sigma, seed))
    return root


def invoke(command, *arguments):
    return CliRunner().invoke(command, list(map(str, arguments)))


def get_mean_psnrs(*arguments):
    [mean] = json.loads(invoke(evaluate, *arguments, "--json").stdout)["means"]
    return mean["noisy"]["psnr"], mean["denoised"]["psnr"]


def test_a_short_exposure_is_scored_in_the_unit_of_the_long_one(pairs):
    before, after = get_mean_psnrs(pairs / "clean", "--noisy", pairs / "noisy")
    assert before == pytest.approx(-20 * np.log10(SIGMA), abs=0.1)
    assert after > before + 5


def test_the_output_of_another_tool_is_scored(pairs):
    arguments = ("--noisy", pairs / "noisy", "--denoised", pairs / "halved")
    before, after = get_mean_psnrs(pairs / "clean", *arguments)
    assert after - before == pytest.approx(6.02, abs=0.05)


def test_impulses_do_not_change_the_unit_of_an_equal_exposure():
    clean = generate_landscape(40, 40, 12)
    noisy = add_white_noise(clean, 0.01)
    noisy[np.random.default_rng(0).random(clean.shape) < 0.2] = 0
    assert fit_exposure(noisy, clean, "scene") == (1, 0)


@pytest.mark.parametrize(
    ("partner", "message"),
    [
        (np.ones((40, 39, 12)), "aligned"),
        (np.random.default_rng(0).random((40, 40, 12)), "do not correlate"),
    ],
)
def test_a_partner_of_another_scene_is_rejected(pairs, tmp_path, partner, message):
    np.save(tmp_path / "0.npy", partner)
    assert_input_error(invoke(evaluate, pairs / "clean/0.npy", "--noisy", tmp_path), message)


def test_a_missing_partner_is_named(pairs, tmp_path):
    arguments = ("--data", pairs / "clean", "--noisy", tmp_path, "--out", tmp_path / "run")
    assert_input_error(invoke(train_command, *arguments), "0 cubes named 0")


def test_noisy_patches_align_with_the_clean_ones_in_every_orientation(pairs, tmp_path):
    train(pairs / "clean", tmp_path, "quick", noisy=pairs / "noisy", steps=1, **SMALL)
    patches = list_patches(tmp_path / "data.h5", 16, 8)
    clean, noisy = (patches.read([0] * 8, range(8), is_noisy) for is_noisy in (False, True))
    assert (noisy - clean).std(dim=(1, 2, 3)).numpy() == pytest.approx([SIGMA] * 8, rel=0.1)


def test_the_bundled_network_is_fine_tuned_on_pairs_alone(pairs, tmp_path, caplog):
    caplog.set_level("INFO")
    trainer = train(
        pairs / "clean", tmp_path, noisy=pairs / "noisy", init="default", steps=1, **SMALL
    )
    assert trainer.progress.history[0]["validation_psnr"] > 1
    assert "steps on 1 pair (" in caplog.text
    assert "nan" not in caplog.text


def test_synthetic_scenes_need_no_data(tmp_path):
    assert_input_error(
        invoke(train_command, "--init=default", "--out", tmp_path / "refused"), "--data"
    )
    trainer = train(None, tmp_path / "run", synthetic_share=1, steps=1, **SMALL)
    assert np.isfinite(trainer.progress.history[-1]["validation_psnr"])


def test_the_help_lists_every_option_in_a_group():
    text = invoke(train_command, "--help").stdout
    assert "Reading the cubes:" in text
    assert all(f"  {parameter.opts[0]}" in text for parameter in train_command.params)
