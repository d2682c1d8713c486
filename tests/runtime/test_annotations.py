"""The standard errors and the quality mask, through arrays, xarray, streams, files and reports."""

import json

import numpy as np
import pytest
import rasterio
import xarray
from scipy import ndimage

from fidnet_runtime import Denoiser, InputError, QualityFlag, read_cube
from simulated_camera import SimulatedCamera
from tests.support import (
    FunctionBackend,
    add_white_noise,
    assert_input_error,
    generate_landscape,
    read_back,
    run_fidnet,
    save_envi,
)

BOTH = {"uncertainty": True, "quality_mask": True}


def has_flag(mask, flag):
    return mask & int(flag) > 0


def measure_coverage(result, truth):
    return np.mean(abs(result.cube - truth) <= 1.96 * result.uncertainty)


def add_gaussian_noise(truth, rng):
    return rng.normal(truth, 0.03)


def add_shot_noise(truth, rng):
    return rng.poisson(200 * truth) / 200


def add_mixture_noise(truth, rng):
    noisy = rng.normal(truth, rng.choice([0.02, 0.05, 0.1], truth.shape[2]))
    is_impulse = rng.random(truth.shape) < 0.2 * (np.arange(truth.shape[2]) % 5 == 0)
    noisy[:, ::9, 1::5] += 0.2
    return np.where(is_impulse, rng.integers(0, 2, truth.shape), noisy)


@pytest.mark.parametrize("add_noise", [add_gaussian_noise, add_shot_noise, add_mixture_noise])
@pytest.mark.parametrize(("band_count", "unit"), [(30, 1), (120, 9000)])
def test_a_95_percent_interval_covers_the_truth(default, add_noise, band_count, unit):
    truth = generate_landscape(80, 72, band_count)
    noisy = (unit * add_noise(truth, np.random.default_rng(0))).astype("f4")
    assert 0.9 < measure_coverage(default.run(noisy, uncertainty=True), unit * truth) < 0.99


def test_a_band_that_may_be_a_mask_or_faint_counts_gets_their_error(default):
    truth = 200 * generate_landscape(64, 64, 40)
    truth[..., 20] = 0.3
    result = default.run(np.random.default_rng(0).poisson(truth).astype("f4"), uncertainty=True)
    assert np.mean(abs(result.cube - truth)[..., 20] <= 1.96 * result.uncertainty[..., 20]) > 0.9


def test_annotations_are_absent_unless_requested_and_change_no_sample(default):
    noisy = add_white_noise(generate_landscape(300, 290, 12), 0.03)
    plain, annotated = default.run(noisy), default.run(noisy, **BOTH)
    assert plain.uncertainty is plain.quality_mask is None
    np.testing.assert_array_equal(plain.cube, annotated.cube)
    assert (annotated.uncertainty.dtype, annotated.quality_mask.dtype) == ("f4", "u1")
    assert annotated.uncertainty.min() > 0


def test_each_flag_marks_its_samples(default):
    noisy = add_white_noise(generate_landscape(64, 60, 30), 0.01)
    noisy[5, 6, 7], noisy[20, 21, 22], noisy[:, 30, 3] = np.nan, -3, 0
    noisy[:, 40, 12] += 0.2
    noisy[50:56, 4:10, 15:20] = 1.5
    noisy[..., 29] = 7
    result = default.run(noisy, **BOTH)
    mask = result.quality_mask
    assert np.argwhere(has_flag(mask, QualityFlag.NO_DATA)).tolist() == [[5, 6, 7]]
    assert has_flag(mask[20, 21, 22], QualityFlag.REPLACED)
    assert has_flag(mask[:, 30, 3], QualityFlag.FILLED).all()
    assert has_flag(mask[:, 40, 12], QualityFlag.DESTRIPED).all()
    np.testing.assert_array_equal(
        has_flag(mask, QualityFlag.SATURATED)[..., :29], noisy[..., :29] == 1.5
    )
    np.testing.assert_array_equal(has_flag(mask, QualityFlag.UNCHANGED), result.cube == noisy)
    assert np.mean(mask[..., :29] == 0) > 0.98
    assert np.isnan(result.uncertainty[5, 6, 7])
    assert result.uncertainty[..., 29].max() < 1e-6


def test_a_cube_too_small_to_measure_gets_a_bound_on_its_noise(default):
    result = default.run(add_white_noise(generate_landscape(2, 2, 9), 0.01), **BOTH)
    assert result.uncertainty.min() > 0.001
    assert (result.quality_mask == QualityFlag.UNCHANGED).all()


def test_annotations_follow_the_layout_and_the_labels(default):
    noisy = add_white_noise(generate_landscape(40, 36, 12), 0.03)
    expected = default.run(noisy, **BOTH)
    labelled = xarray.DataArray(
        noisy, {"band": np.arange(12) + 400}, ("y", "x", "band"), attrs={"units": "W", "note": "a"}
    ).transpose("band", "x", "y")
    result = default.run(labelled, **BOTH)
    assert result.uncertainty.dims == result.quality_mask.dims == labelled.dims
    assert (result.uncertainty.attrs, result.quality_mask.attrs) == ({"units": "W"}, {})
    np.testing.assert_allclose(result.uncertainty.values.T, expected.uncertainty, 1e-3)
    np.testing.assert_array_equal(result.quality_mask.band, labelled.band)


@pytest.mark.parametrize("delay", [None, 16])
def test_a_stream_yields_annotated_results(default, delay):
    truth = generate_landscape(150, 48, 20)
    results = list(default.stream(add_white_noise(truth, 0.03)[:, None], delay=delay, **BOTH))
    cube, errors, mask = (
        np.concatenate([getattr(result, name) for result in results]) for name in ("cube", *BOTH)
    )
    assert mask.shape == truth.shape
    assert 0.88 < np.mean(abs(cube - truth) <= 1.96 * errors) < 0.99


def test_calibration_flags_bad_pixels_and_saturation():
    camera = SimulatedCamera(32, 16, 1500)
    counts = camera.take(generate_landscape(64, 32, 16))
    counts[9, 10, 11] = 4095
    denoiser = Denoiser(**camera.capture_references(), bad_pixels=[(3, 4)], saturation=4095)
    mask = denoiser.run(counts, quality_mask=True).quality_mask
    assert (mask[:, 3, 4] == QualityFlag.FILLED).all()
    assert mask[9, 10, 11] == QualityFlag.SATURATED


def test_a_model_of_bands_has_no_annotations():
    with pytest.raises(InputError, match="model of components"):
        Denoiser(FunctionBackend(np.copy)).run(generate_landscape(16, 16, 4), uncertainty=True)


@pytest.mark.parametrize("suffix", [".hdr", ".tif", ".h5", ".nc", ".zarr", ".mat", ".npy", ".npz"])
def test_files_hold_what_the_array_call_returns(default, in_tmp_path, suffix):
    noisy = add_white_noise(1000 * generate_landscape(40, 36, 12), 20).round().astype("i2")
    noisy[3, 4] = -9999
    save_envi("in.img", noisy, more="data ignore value = -9999\n")
    outputs = ("--uncertainty", f"errors{suffix}", "--quality-mask", f"mask{suffix}")
    result = run_fidnet("denoise", "in.hdr", f"out{suffix}", *outputs, "--json")
    assert result.exit_code == 0, result.output
    assert {f"errors{suffix}", f"mask{suffix}"} <= {*json.loads(result.stdout)["files"]}
    expected = default.run(np.ma.masked_equal(noisy, -9999), **BOTH)
    np.testing.assert_allclose(read_back(f"errors{suffix}"), expected.uncertainty, 1e-3)
    mask = read_back(f"mask{suffix}")
    assert mask.dtype == "u1"
    assert has_flag(mask[3, 4], QualityFlag.NO_DATA).all()
    np.testing.assert_array_equal(mask, expected.quality_mask)


def test_errors_keep_the_grid_and_the_scale_and_lose_the_offset(default, in_tmp_path):
    noisy = add_white_noise(1000 * generate_landscape(40, 36, 6), 20).round().astype("i2")
    grid = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)}
    with rasterio.open("in.tif", "w", width=36, height=40, count=6, dtype="int16", **grid) as file:
        file.write(noisy.transpose(2, 0, 1))
        file.scales, file.offsets = [1e-4] * 6, [0.5] * 6
    arguments = ("in.tif", "out.tif", "--uncertainty", "errors.tif", "--keep-noise", 0.25)
    assert run_fidnet("denoise", *arguments).exit_code == 0
    expected = Denoiser(default.backend, keep_noise=0.25).run(noisy, uncertainty=True).uncertainty
    with rasterio.open("errors.tif") as file:
        assert (file.crs, file.transform) == tuple(grid.values())
        assert (file.scales, file.offsets) == ((1e-4,) * 6, (0,) * 6)
        assert "keep_noise=0.25" in file.tags()["fidnet_options"]
    np.testing.assert_allclose(read_cube("errors.tif").values, expected, 1e-3)


@pytest.mark.parametrize("suffix", [".hdr", ".tif"])
def test_only_the_errors_keep_a_reflectance_scale_factor(in_tmp_path, suffix):
    noisy = add_white_noise(1000 * generate_landscape(40, 36, 6), 20).round().astype("i2")
    save_envi("in.img", noisy, more="reflectance scale factor = 10000\n")
    outputs = ("--uncertainty", f"errors{suffix}", "--quality-mask", f"mask{suffix}")
    assert run_fidnet("denoise", "in.hdr", f"out{suffix}", *outputs).exit_code == 0
    factors = [
        read_cube(f"{name}{suffix}").metadata.other.get("reflectance scale factor")
        for name in ("out", "errors", "mask")
    ]
    assert factors == ["10000", "10000", None]


@pytest.mark.parametrize("window", [(1, 1, 30), (8, 8, 1), (8, 8, 30)])
def test_the_sum_of_standard_errors_bounds_the_error_of_a_sum(default, window):
    truth = generate_landscape(80, 72, 60)
    result = default.run(add_white_noise(truth, 0.03), uncertainty=True)
    error, bound = (
        ndimage.uniform_filter(cube, window) for cube in (result.cube - truth, result.uncertainty)
    )
    assert np.mean(abs(error) <= 1.96 * bound) > 0.94


def test_conflicting_annotation_paths_are_rejected_before_any_write(in_tmp_path):
    np.save("in.npy", add_white_noise(generate_landscape(20, 20, 6), 0.02))
    for path, message in (("out.npy", "one file"), ("in.npy", "in.npy"), ("errors.xyz", "xyz")):
        assert_input_error(
            run_fidnet("denoise", "in.npy", "out.npy", "--uncertainty", path), message
        )
    assert [path.name for path in in_tmp_path.iterdir()] == ["in.npy"]


def test_the_report_shows_errors_flags_and_options(in_tmp_path):
    np.save("in.npy", add_white_noise(generate_landscape(30, 30, 8), 0.02))
    assert run_fidnet("denoise", "in.npy", "out.npy", "--report", "page.html").exit_code == 0
    page = (in_tmp_path / "page.html").read_text()
    for text in ("standard error", " flags", "95% interval", "destripe=True"):
        assert text in page
