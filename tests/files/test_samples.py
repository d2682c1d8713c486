"""No-data samples, types and axis order."""

import numpy as np
import pytest

from fidnet_runtime import InputError, denoise_file
from tests.support import (
    add_white_noise,
    compute_psnr,
    generate_counts,
    generate_landscape,
    read_back,
    save_envi,
)

CLEAN = generate_landscape(60, 64, 24) * 4000
NOISY = add_white_noise(CLEAN, 60)
NODATA_REGION = np.s_[20:40, 10:30]


@pytest.fixture
def denoised(default, in_tmp_path):
    def run(cube, more="", **options):
        save_envi("in.img", cube, more=more)
        denoise_file("in.img", "out.img", default, overwrite=True, **options)
        return read_back("out.img")

    return run


@pytest.mark.parametrize(
    ("fill", "header", "option"),
    [
        (-9999, "", None),
        (np.inf, "", None),
        (-2.1e9, "", None),
        (0, "", None),
        (1234.5, "data ignore value = 1234.5", None),
        (-0.1, "", -0.1),
        (np.arange(24) - 5000.0, "", None),
    ],
)
def test_any_mark_for_nodata_gives_one_result(denoised, fill, header, option):
    """isofit/isofit #669, ctherien/pysptools #6 and EnSpec/hytools #18."""
    marked, reference = NOISY.copy(), NOISY.copy()
    marked[NODATA_REGION], reference[NODATA_REGION] = fill, np.nan
    result, expected = denoised(marked, header, nodata=option), denoised(reference)
    expected[NODATA_REGION] = marked[NODATA_REGION]
    np.testing.assert_allclose(result, expected, atol=0.01)


def test_pixels_beside_nodata_lose_little(denoised):
    with_nodata = NOISY.copy()
    with_nodata[NODATA_REGION] = np.nan
    is_adjacent = np.zeros(NOISY.shape, bool)
    is_adjacent[12:48, 2:38] = True
    is_adjacent[NODATA_REGION] = False
    whole, result = (
        compute_psnr(denoised(cube)[is_adjacent], CLEAN[is_adjacent])
        for cube in (NOISY, with_nodata)
    )
    assert result > whole - 0.5


def test_flagged_bands_are_unchanged_and_affect_no_other(denoised):
    """spectralpython/spectral #117."""
    header, out_of_range = "bbl = {" + "1," * 23 + "0}", NOISY.copy()
    out_of_range[..., 23] *= 1e20
    nominal, result = denoised(NOISY, header), denoised(out_of_range, header)
    np.testing.assert_array_equal(result[..., :23], nominal[..., :23])
    np.testing.assert_array_equal(result[..., 23], out_of_range[..., 23])


def test_no_valid_sample_becomes_the_no_data_value(denoised):
    dark = (NOISY / 30 - 45).clip(0).round().astype(np.uint16) + 1
    for nodata in (0, 12):
        result = denoised(dark, f"data ignore value = {nodata}")
        np.testing.assert_array_equal(result == nodata, dark == nodata)


def test_integers_are_rounded_and_never_wrap(add_one):
    np.save("in.npy", np.float32([-5, 2.4, 2.6, 300]).reshape(1, 1, 4))
    add_one("in.npy", "out.npy", dtype="uint8")
    assert np.load("out.npy").ravel().tolist() == [0, 3, 4, 255]


def test_nodata_that_a_type_cannot_hold(add_one):
    np.save("in.npy", np.float32([np.nan, 8, -9999]).reshape(1, 1, 3))
    with pytest.raises(InputError, match="`nodata`"):
        add_one("in.npy", "out.tif", dtype="uint16")
    with pytest.raises(InputError, match="cannot hold the no-data value"):
        add_one("in.npy", "out.tif", dtype="uint16", nodata=-1)
    add_one("in.npy", "out.tif", dtype="uint16", nodata=9)
    assert read_back("out.tif").ravel().tolist() == [9, 8, 9]


@pytest.mark.parametrize(("axes", "layout"), [((2, 0, 1), "bhw"), ((0, 2, 1), "hbw")])
def test_bands_on_another_axis_are_detected(add_one, axes, layout):
    np.save("in.npy", NOISY.transpose(axes))
    with pytest.raises(InputError, match=f"`layout='{layout}'`"):
        add_one("in.npy", "out.npy")
    assert add_one("in.npy", "out.npy", layout=layout).shape == NOISY.shape


@pytest.mark.parametrize(
    "cube",
    [
        NOISY,
        NOISY[:9],
        add_white_noise(CLEAN, 2000),
        add_white_noise(0 * CLEAN, 1),
        generate_counts(20, 20, 20),
    ],
    ids=["usual", "short", "very noisy", "only noise", "ramp"],
)
def test_the_default_layout_raises_no_error(add_one, cube):
    np.save("in.npy", cube)
    assert add_one("in.npy", "out.npy").shape == cube.shape
