"""From raw counts to reflectance."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

from fidnet_runtime import Denoiser, InputError, read_cube
from fidnet_runtime.calibration.tables import read_table
from simulated_camera import SimulatedCamera
from tests.support import assert_input_error, compute_psnr, get_shared_file, run_fidnet, save_envi


@pytest.mark.parametrize("peak", [150, 2500])
def test_calibration_is_as_good_as_a_perfect_camera_and_lists_the_bad_pixels(default, clean, peak):
    camera = SimulatedCamera(64, 40, peak)
    result = Denoiser(default.backend, **camera.capture_references()).run(camera.take(clean))
    assert result.cube.dtype == np.float32
    assert (
        compute_psnr(result.cube, clean)
        > compute_psnr(default(camera.capture_ideal(clean)), clean) - 0.5
    )
    assert np.array_equal(result.findings.dead.T, camera.dead | camera.hot)


def test_single_frame_references_work_in_any_layout_and_white_is_optional(default, clean, camera):
    frames = {name: rows.mean(axis=0) for name, rows in camera.capture_references().items()}
    raw = camera.take(clean)
    expected = Denoiser(default.backend, **frames)(raw)
    assert compute_psnr(expected, clean) > compute_psnr(camera.capture_ideal(clean), clean) + 9
    transposed = Denoiser(default.backend, **{name: frame.T for name, frame in frames.items()})
    assert compute_psnr(transposed(raw.swapaxes(1, 2), layout="hbw").swapaxes(1, 2), expected) > 80
    error = Denoiser(default.backend, dark=frames["dark"])(raw) - clean * camera.response
    assert error[:, ~camera.dead].std() < 25


def test_saturated_samples_and_nodata_stay_recognisable(default, clean, camera):
    scene = clean.copy()
    scene[40:44, 20:25] = scene[90, 30] = 4
    raw = camera.take(scene).astype("f4")
    raw[5, 6] = np.nan
    good = ~(camera.dead | camera.hot)
    denoiser = Denoiser(default.backend, **camera.capture_references())
    for result in (denoiser(raw), np.concatenate(list(denoiser.stream([raw], delay=16)))):
        assert np.array_equal(np.isposinf(result)[:, good], (raw == 4095)[:, good])
        assert np.array_equal(np.isnan(result), np.isnan(raw))
        assert compute_psnr(result[100:], scene[100:]) > 44


def test_a_dead_column_is_interpolated_and_an_unlit_margin_is_nodata(default, clean, camera):
    camera.response[30] = camera.response[:6] = 0
    result = Denoiser(default.backend, **camera.capture_references())(camera.take(clean))
    assert np.isnan(result[:, :4]).all()
    assert np.isfinite(result[:, 6:]).all()
    assert compute_psnr(result[:, 30], clean[:, 30]) > 28


@pytest.mark.parametrize("reference_type", ["map", "list"])
def test_listed_bad_pixels_are_filled(default, clean, camera, reference_type, tmp_path):
    marks = np.zeros(camera.dead.shape, bool)
    marks[7, 11] = marks[50, 0] = True
    (tmp_path / "bad.csv").write_text("\ufeff7,11\r\n50,0\r\n", "utf-8")
    reference = marks if reference_type == "map" else tmp_path / "bad.csv"
    raw = camera.take(clean)
    raw[:, marks] = 77
    result = Denoiser(default.backend, bad_pixels=reference, **camera.capture_references()).run(raw)
    assert {(7, 11), (50, 0)} <= set(result.findings.dead_pixels)
    assert compute_psnr(result.cube[:, marks], clean[:, marks]) > 36


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda dark, white: (white, dark), "swapped"),
        (lambda dark, white: (dark, dark), "not brighter"),
        (lambda dark, white: (dark[:, 1:], white), "63 columns x 40 bands"),
        (lambda dark, white: (dark[..., 1:], white[..., 1:]), "64 columns x 39 bands"),
        (lambda dark, white: (dark, np.minimum(4 * white, 4095)), "saturated"),
        (lambda dark, white: (None, white), "needs a dark"),
        (lambda dark, white: (dark[0, 0], None), "one frame"),
    ],
)
def test_invalid_references_raise_input_error(default, clean, camera, change, words):
    dark, white = change(**camera.capture_references())
    with pytest.raises(InputError, match=words):
        Denoiser(default.backend, dark=dark, white=white)(camera.take(clean))


def test_the_command_calibrates_files_and_drops_what_described_the_counts(
    in_tmp_path, clean, camera
):
    for name, rows in camera.capture_references().items():
        save_envi(f"{name}.raw", rows, "bil")
    raw = camera.take(clean)
    raw[3, 4] = 0
    gains = ", ".join(["0.5"] * 40)
    save_envi("in.raw", raw, "bil", more=f"data ignore value = 0\ndata gain values = {{{gains}}}\n")
    with h5py.File("in.h5", "w") as file:
        metadata = {"scale_factor": 0.5, "_FillValue": np.uint16(0), "valid_min": 1, "units": "DN"}
        file.create_dataset("cube", data=raw).attrs.update(metadata)
    arguments = ["--dark", "dark.hdr", "--white", "white.hdr"]
    for source, target in (("in.hdr", "out.hdr"), ("in.h5", "out.h5")):
        printed = json.loads(run_fidnet("denoise", source, target, *arguments, "--json").stdout)
        assert len(printed["dead_pixels"]) == (camera.dead | camera.hot).sum()
        cube = read_cube(target)
        assert (cube.values.dtype, cube.metadata.scales) == (np.float32, None)
        assert cube.values.mask.sum() == cube.values.mask[3, 4].sum() == 40
        assert compute_psnr(cube.values[5:], clean[5:]) > 44
    assert_input_error(
        run_fidnet("denoise", "in.hdr", "dark.hdr", *arguments, "--overwrite"), "an input"
    )
    assert_input_error(
        run_fidnet("denoise", "in.hdr", "x.npy", *arguments, "--dtype", "uint16"), "float"
    )
    assert not Path("x.npy").exists()


@pytest.mark.parametrize(
    "text",
    [
        "column,band\n7,11\n50,0\n",
        "Band;Column\r\n11;7\r\n0;50\r\n;\r\n",
        '"7"\t"11"\n"50"\t"0"\n',
        "# from the maker\n7, 11\n\n50, 0",
        "#column band\n7  11\n50 0\n",
        "# band column\n11 7\n0 50\n",
        "# bad pixels\n7 11\n50 0\n",
    ],
)
def test_a_list_of_bad_pixels_is_read_in_any_dialect(tmp_path, text):
    (tmp_path / "bad.csv").write_text(text)
    assert read_table(tmp_path / "bad.csv").tolist() == [[7, 11], [50, 0]]


@pytest.mark.parametrize(
    ("text", "line_number"),
    [("7,11\n#N/A,3\n8,1\n", 2), ("#N/A,#N/A\n8,1\n", 1), ("a,b\n1,2\n\n3,\n", 4), ("7,5;2\n", 1)],
)
def test_an_invalid_bad_pixel_is_reported_with_its_line(tmp_path, text, line_number):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(InputError, match=f"bad.csv: line {line_number} is"):
        Denoiser(bad_pixels=tmp_path / "bad.csv")


@pytest.mark.parametrize(
    "text",
    ["column,band,note\n7,11,hot\n8,1,\n", "7,11,\n8,1,\n", "sep=;\ncolumn;band\n7;11\n8;1\n"],
)
def test_remarks_and_delimiters_around_a_bad_pixel_list_are_ignored(tmp_path, text):
    (tmp_path / "bad.csv").write_text(text)
    assert read_table(tmp_path / "bad.csv").tolist() == [[7, 11], [8, 1]]


@pytest.mark.parametrize("header", ["row,column", "# row, column", "x,y", "band,channel"])
def test_a_bad_pixel_header_must_name_the_band(tmp_path, header):
    (tmp_path / "bad.csv").write_text(f"{header}\n7,11\n")
    with pytest.raises(InputError, match="which field is the band"):
        Denoiser(bad_pixels=tmp_path / "bad.csv")


def test_integration_times_are_scaled_for_files_arrays_and_camera_files(in_tmp_path, clean, camera):
    references, dim = camera.capture_references(), clean / 3
    save_envi("white.raw", references["white"], more="tint = 3\n")
    save_envi("dark.raw", references["dark"], more="tint = 9.0\n")
    save_envi("long.raw", raw := camera.take(3 * dim), more="tint = 9\n")
    save_envi("short.raw", camera.take(1.5 * dim), more="tint = 4,5\n")
    arguments = ["--dark", "dark.hdr", "--white", "white.hdr"]
    assert "Scaled by 0.3333" in run_fidnet("denoise", "long.hdr", "long.npy", *arguments).output
    assert run_fidnet("fit", "long.hdr", *arguments, "-o", "camera.npz").exit_code == 0
    assert run_fidnet("denoise", "short.hdr", "short.npy", "--camera", "camera.npz").exit_code == 0
    from_array = Denoiser(dark="dark.hdr", white="white.hdr")(raw)
    for result in (np.load("long.npy"), np.load("short.npy"), from_array):
        assert compute_psnr(result, dim) > 47


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_frame_may_be_a_one_band_image(in_tmp_path, default, clean, camera, is_transposed):
    frames = {
        name: rows.mean(axis=0, dtype="f4") for name, rows in camera.capture_references().items()
    }
    for name, frame in frames.items():
        save_envi(f"{name}.raw", (frame if is_transposed else frame.T)[..., None])
    raw = camera.take(clean[:40])
    actual = Denoiser(default.backend, dark="dark.hdr", white="white.hdr")(raw)
    np.testing.assert_allclose(actual, Denoiser(default.backend, **frames)(raw), atol=1e-4)


def test_a_partly_saturated_white_reference_leaves_nodata_in_named_bands(default, clean, camera):
    camera.response[20:44, 18:20] *= 4
    result = Denoiser(default.backend, **camera.capture_references()).run(camera.take(clean / 2))
    expected = np.zeros((64, 40), bool)
    expected[20:44, 18:20] = True
    np.testing.assert_array_equal(np.isnan(result.cube).all(axis=0), expected & ~camera.dead)
    assert compute_psnr(result.cube[:, ~expected], clean[:, ~expected] / 2) > 46
    assert "saturated there: parts of bands 18-19." in " ".join(result.verdict)


@pytest.mark.parametrize("delay", [None, 16])
def test_valid_bands_of_saturated_pixels_are_no_worse_than_calibrated(
    default, clean, camera, delay
):
    scene = clean.copy()
    scene[100:106, 20:26] *= 8
    scene[130, 40] = np.linspace(1, 4, 40)
    raw, denoiser = camera.take(scene), Denoiser(default.backend, **camera.capture_references())
    result = np.concatenate(list(denoiser.stream([raw], delay=delay)))
    is_saturated = (raw == 4095) & ~camera.hot
    is_valid = is_saturated.any(axis=2, keepdims=True) & ~is_saturated & ~(camera.dead | camera.hot)
    assert (
        compute_psnr(result[is_valid], scene[is_valid])
        > compute_psnr(camera.capture_ideal(scene)[is_valid], scene[is_valid]) - 1
    )


def test_a_real_scan_is_matched_with_wider_references_by_its_grid(in_tmp_path):
    scan, dark, white = (
        get_shared_file(f"data/cameras/{name}CORE_XYZ.tif")
        for name in ("", "DARKREF_", "WHITEREF_")
    )
    result = run_fidnet("denoise", scan, "out.tif", "--dark", dark, "--white", white, "--json")
    assert json.loads(result.stdout)["uncalibrated_bands"] == [6, 7]
    black, bright = (read_cube(path).values.mean(axis=0)[88:1287] for path in (dark, white))
    expected = (read_cube(scan).values - black) / (bright - black)
    assert np.std((read_cube("out.tif").values - expected)[..., :6]) < 0.004
