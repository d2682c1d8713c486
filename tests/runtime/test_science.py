"""What the default model must not take away."""

import numpy as np
import pytest

from fidnet_runtime import Denoiser
from fidnet_runtime.io import open_cube
from tests.support import add_white_noise, generate_landscape, get_shared_file

SIGMA = 0.02
CLEAN = generate_landscape(72, 80, 96)
NOISY = add_white_noise(CLEAN, SIGMA)


@pytest.fixture(scope="module")
def denoised(default):
    return default(NOISY)


@pytest.fixture(scope="module")
def baselines(default):
    """Noisy cubes and their results. One draw's depth scatters by 0.15, so ten are averaged."""
    return [(noisy := add_white_noise(CLEAN, SIGMA, seed), default(noisy)) for seed in range(10)]


@pytest.mark.parametrize(
    ("index", "sigmas", "min_depth"),
    [
        (np.s_[31:35, 41:45, 50:53], -4, 0.8),
        (np.s_[:, 17, 50:53], -4, 0.8),
        (np.s_[25:45, 13:33, 30:50], -0.5, 0.8),
        (np.s_[40, :, :], 5, 0.95),
        (np.s_[:, 22, :], -3, 0.95),
        (np.s_[:, 50:, :], 2, 0.95),
        (np.s_[9, 60, 70:90], 5, 0.8),
    ],
    ids=["absorption", "down a column", "plume", "row road", "column road", "field", "one pixel"],
)
def test_features_keep_their_depth(default, baselines, index, sigmas, min_depth):
    feature = np.zeros_like(CLEAN)
    feature[index] = sigmas * SIGMA
    changes = [(default(noisy + feature) - result)[index].mean() for noisy, result in baselines]
    assert np.mean(changes) / (sigmas * SIGMA) > min_depth


def test_saturated_samples_are_unchanged(default):
    top = np.float32(np.quantile(CLEAN, 0.97))
    assert (default(np.minimum(NOISY, top))[top <= NOISY] == top).all()


def test_values_clipped_at_zero_are_not_dead(default):
    clipped = np.maximum(NOISY - np.float32(np.quantile(CLEAN, 0.3)), 0)
    result = default.run(clipped)
    assert np.abs((result.cube - clipped).mean(axis=(0, 1))).max() < 0.1 * SIGMA
    assert (result.findings.replaced < 0.01 * result.findings.samples).all()


def test_some_noise_can_be_kept_for_detectors_that_invert_the_covariance(default):
    without_floor, kept = (
        Denoiser(default.backend, keep_noise=fraction)(NOISY) for fraction in (0, 0.2)
    )
    assert (kept - without_floor).std() == pytest.approx(
        0.2 * (NOISY - without_floor).std(), rel=0.01
    )


def test_band_means_are_preserved(denoised):
    assert np.abs((denoised - NOISY).mean(axis=(0, 1))).max() < 0.1 * SIGMA


def test_a_second_pass_changes_little(default, denoised):
    assert (default(denoised) - denoised).std() < 0.1 * (denoised - NOISY).std()


def test_rows_of_crops_are_not_scan_lines(default):
    row, column = np.indices(CLEAN.shape[:2])
    crops = np.sin(1.6 * (row * np.cos(0.6) + column * np.sin(0.6)))[..., None]
    # Strong in a third of the bands, and under the noise in each of the others.
    crops = crops * np.where(np.arange(96) < 32, 3, 0.25) * SIGMA
    assert not default.run(NOISY + crops.astype(np.float32)).findings.oblique


def test_a_fault_in_part_of_a_column_draws_no_stripe_in_the_rest(default, denoised):
    noisy = NOISY.copy()
    noisy[:15, 30, 40] += 20 * SIGMA
    assert abs((default(noisy) - denoised)[25:, 30, 40].mean()) < 0.5 * SIGMA


@pytest.mark.parametrize("name", ["SalinasA.mat", "HYDICE-urban.mat", "abu-urban-1.mat"])
def test_real_cubes_keep_their_means_and_lose_only_real_scan_lines(default, name):
    with open_cube(get_shared_file(f"data/noisy/{name}")) as source:
        cube = source.read()
    result = default.run(cube, layout="bhw")
    removed = cube - result.cube
    assert (np.abs(removed.mean(axis=(1, 2))) <= 0.3 * removed.std(axis=(1, 2))).all()
    assert bool(result.findings.oblique) == ("abu" in name)
    if "abu" in name:
        for striped in (np.s_[140:150], np.s_[201:]):
            assert result.cube[striped].std() < 0.2 * cube[striped].std()


def test_a_smooth_target_keeps_its_value_in_a_dark_band_at_the_end(default):
    truth = generate_landscape(96, 96, 31) * np.r_[0.1, np.ones(30)]
    truth[40, 50] = 0.6 + 0.1 * np.cos(np.arange(31) / 5)
    assert abs(default(add_white_noise(truth, 0.004)) - truth)[40, 50].max() < 0.03


def test_no_spike_is_invented_in_a_rare_pixel(default):
    with open_cube(get_shared_file("data/noisy/SalinasA.mat")) as source:
        cube = source.read()
    result = default.run(cube, layout="bhw")
    assert (abs(result.cube - cube)[:, 12, 14] < 8 * result.findings.noise).all()


def test_a_road_that_shows_in_only_some_bands_is_no_scan_line(default):
    noisy = NOISY.copy()
    noisy[[5, 15, 25, 60]] += 2 * SIGMA * (np.arange(96) < 60)
    road = np.where(np.arange(96) < 60, 7 * SIGMA, 0).astype(np.float32)
    paved = noisy.copy()
    paved[40] += road
    assert (default(paved) - default(noisy))[40].mean() > 0.95 * road.mean()


def test_runways_are_no_scan_lines(default):
    with open_cube(get_shared_file("data/test/abu-airport-4.mat")) as source:
        clean = source.read()
    for seed in range(4):
        assert not default.run(add_white_noise(clean, 40, seed), layout="bhw").findings.oblique
