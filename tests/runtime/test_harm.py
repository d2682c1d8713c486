"""Ordinary scenes come back no worse, and the verdict says what was left unchanged."""

import numpy as np
import pytest

from fidnet_runtime import read_cube
from fidnet_runtime.estimation.removed import RemovedRows, check_removed, measure_clustering
from harm import MIN_GAIN_DB, SCENES, compute_band_rms, score_scene
from tests.support import add_white_noise, generate_landscape, get_shared_file

# The worst band's excess that these still reach; docs/model-card.md lists them.
KNOWN_EXCESS = {
    "velocity_field": 1.2,
    "cloudy_time_series": 1.5,
    "diffraction_map": 1.1,
    "ground_radar": 1.4,
}


@pytest.mark.parametrize("name", SCENES)
def test_no_band_of_a_scene_gets_worse(default, name):
    score = score_scene(name, 0, default)
    assert score.excess <= KNOWN_EXCESS.get(name, 1)
    assert score.gain_db >= MIN_GAIN_DB.get(name, -np.inf)


@pytest.mark.parametrize("name", ["cloud_mask_band", "sparse_mask_band", "elevation_band"])
def test_a_band_without_noise_passes_through_and_is_named(default, name):
    noisy = SCENES[name](np.random.default_rng(0))[0].astype("f4")
    result = default.run(noisy)
    np.testing.assert_array_equal(result.cube[..., 60], noisy[..., 60])
    assert "no noise was measured: band 60." in " ".join(result.verdict)


@pytest.mark.parametrize("columns", [np.s_[18:25], np.s_[40:]])
def test_an_absorption_along_whole_columns_survives_destriping(default, columns):
    rng = np.random.default_rng(0)
    noisy = add_white_noise(generate_landscape(80, 80, 90), 0.005)
    noisy += rng.normal(0, 0.01, (80, 90)) * (np.arange(90) % 4 == 0)
    feature = np.zeros_like(noisy)
    feature[:, columns] = -0.02 * np.exp(-0.5 * ((np.arange(90) - 62) / 1.3) ** 2)
    contrast = feature - feature.mean(axis=(0, 1))
    change = default(noisy + feature) - default(noisy)
    assert np.vdot(change, contrast) > 0.85 * np.vdot(contrast, contrast)


@pytest.mark.parametrize("angle_degrees", [0, 3, 22, 70])
def test_scan_lines_of_one_spectrometer_lose_most_of_their_size(default, angle_degrees):
    noisy, angle = add_white_noise(generate_landscape(96, 96, 60), 0.004), np.radians(angle_degrees)
    row, column = np.indices((96, 96))
    line_index = np.rint(row * np.cos(angle) - column * np.sin(angle)).astype(int)
    stripes = np.random.default_rng(0).normal(0, 0.015, 300)[line_index, None] * (
        np.arange(60) > 42
    )
    remaining = default((noisy + stripes).astype("f4")) - default(noisy)
    assert np.vdot(remaining, stripes) < 0.2 * np.vdot(stripes, stripes)


def test_the_last_check_fails_the_bands_that_lost_scene():
    rng = np.random.default_rng(0)
    output = generate_landscape(40, 60, 4).swapaxes(1, 2)
    removed, is_outlier = rng.normal(size=output.shape), np.zeros(output.shape, bool)
    removed[:, 1] += 3 * (output[:, 1] - output[:, 1].mean()) / output[:, 1].std()
    is_outlier[10:25, 2, 20:40] = True
    is_outlier[:, 3] = rng.random((40, 60)) < 0.3
    upper, lower = (
        RemovedRows(removed[rows], output[rows], ~is_outlier[rows], is_outlier[rows])
        for rows in (np.s_[:-1], np.s_[1:])
    )
    clustering = measure_clustering(upper.is_outlier, lower.is_outlier, 1)
    assert check_removed(upper, lower, 1, clustering).has_failed.tolist() == [
        False,
        True,
        True,
        False,
    ]


def test_samples_in_overlaps_are_counted_once(default):
    findings = default.run(add_white_noise(generate_landscape(420, 410, 3), 0.02)).findings
    assert findings.samples.tolist() == [420 * 410] * 3


def test_a_real_cube_gets_no_shifted_or_invented_band(default):
    cube = np.ma.getdata(read_cube(get_shared_file("data/formats/hdf5/ex.h5")).values)
    result = default(cube)
    assert result[..., 297].mean() == pytest.approx(cube[..., 297].mean(), rel=0.02)


@pytest.mark.parametrize("seed", [13, 15, 6004, 6028])
def test_wide_bright_tracks_in_one_channel_are_not_detected_as_stripes(default, seed):
    assert score_scene("single_channel_tracks", seed, default).excess <= 1


@pytest.mark.parametrize("seed", [3, 15])
def test_deviations_at_the_extremes_of_a_band_are_not_detected_as_spikes(default, seed):
    assert score_scene("ftir_absorbance", seed, default).excess <= 1


@pytest.mark.parametrize(("name", "seed"), [("quantum_dots", 4), ("partly_saturated", 11)])
def test_a_small_feature_is_not_detected_as_a_partial_stripe(default, name, seed):
    assert score_scene(name, seed, default).excess <= 1


@pytest.mark.parametrize("feature", [np.s_[20:23, 31, 17], np.s_[20, 31:34, 17]])
def test_a_short_line_in_one_band_is_kept_and_a_spike_is_removed(default, feature):
    truth = generate_landscape(64, 64, 40)
    truth[feature] += 0.3
    noisy = add_white_noise(truth, 0.01)
    noisy[45, 12, 17] += 0.3
    error = abs(default(noisy) - truth)
    assert error[feature].max() < 0.08
    assert error[45, 12, 17] < 0.05


@pytest.mark.parametrize("seed", [29, 8401])
def test_unrelated_smooth_bands_are_not_detected_as_resampled_noise(default, seed):
    assert score_scene("polarimetry", seed, default).excess <= 1


@pytest.mark.parametrize(
    ("name", "row_count"),
    [("velocity_field", 44), ("diffraction_map", 44), ("single_channel_tracks", 44)],
    ids=["gradual line", "many components", "tracks across resampled noise"],
)
def test_a_short_section_has_no_false_detections(default, name, row_count):
    noisy, truth = (cube[:row_count] for cube in SCENES[name](np.random.default_rng(1)))
    result = default.run(noisy.astype("f4"))
    before, after = (compute_band_rms(cube - truth) for cube in (noisy, result.cube))
    assert (after < 1.2 * before).all()
    assert not result.findings.oblique
