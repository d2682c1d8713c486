"""Long scenes whose materials, noise or stripes change, and small features."""

import numpy as np
import pytest
from scipy import ndimage

import gauntlet
import pushbroom
from pushbroom_scenes import SCENES
from tests.support import add_white_noise, generate_landscape

# docs/camera.md says why a stream loses more than 2 dB on these.
KINDS_THAT_NEED_A_FILE = {"banding", "interference", "resampled_nearest", "resampled_bilinear"}


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("irregular_lanes", "file"),
        ("irregular_lanes", "stream"),
        ("smile_narrow", "file"),
        ("mostly_missing_samples", "file"),
        ("shared_stripes_appear", "file"),
        ("saturated_cloud_first", "file"),
        ("saturated_cloud_first", "stream"),
        ("stripes_vanish", "stream"),
        ("noise_falls", "stream"),
        ("noisy_bands_recover", "stream"),
        ("clipped_water", "stream"),
        ("late_contaminant", "stream"),
    ],
)
def test_a_long_scene_is_not_harmed(default, name, mode):
    _, has_passed, figures = pushbroom.score_scene(name, mode, 0, default)
    assert has_passed, figures


@pytest.mark.parametrize("degrees", [4, 20])
def test_slanted_lanes_are_not_stripes(default, degrees):
    truth = SCENES["irregular_lanes"](np.random.default_rng(0))[1]
    truth = ndimage.rotate(truth, degrees, reshape=False, order=1, mode="reflect")[20:-20, 20:-20]
    assert np.std(default(add_white_noise(truth, 0.005)) - truth, axis=(0, 1)).max() < 0.003


def test_small_features_are_kept_and_covered(default):
    for name, has_passed, figures in pushbroom.check_features(
        generate_landscape(150, 150, 60), 0, default
    ):
        assert has_passed, f"{name}: {figures}"


@pytest.mark.parametrize("kind", sorted(gauntlet.CASES.keys() - KINDS_THAT_NEED_A_FILE))
def test_a_stream_is_within_2_db_of_the_file(default, kind):
    def denoise_stream(cube):
        return np.concatenate(list(default.stream([cube], delay=16)))

    clean = generate_landscape(128, 80, 36).astype(float)
    trial = gauntlet.CASES[kind](clean, np.random.default_rng(0))
    file_psnr, stream_psnr = (
        gauntlet.compute_psnr(denoise(trial.noisy.astype("f4")), trial.truth)
        for denoise in (default, denoise_stream)
    )
    assert stream_psnr > file_psnr - 2


def test_a_line_in_shadow_is_not_detected_as_dead(default):
    _, has_passed, figures = pushbroom.score_scene("shadows", "file", 42, default)
    assert has_passed, figures
