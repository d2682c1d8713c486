"""Zarr stores, as xarray writes and reads them."""

from pathlib import Path

import numpy as np
import pytest
import xarray

from fidnet_runtime import InputError, read_cube
from tests.files.scenes import BANDS_FIRST, CLEAN, NOISY, WAVELENGTHS, read_denoised_cube
from tests.support import compute_psnr, save_envi

zarr = pytest.importorskip("zarr", reason="Zarr 3 needs Python 3.11")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PACKED = {"dtype": "i2", "scale_factor": 1e-4, "_FillValue": -1}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("encoding", "dtype"), [(PACKED, None), (PACKED, "f4"), ({"_FillValue": -7.0}, None)]
)
def test_zarr_output_is_a_copy_of_the_store(denoise, version, encoding, dtype):
    values = BANDS_FIRST.copy()
    values[2, 3, 4] = np.nan
    original = xarray.Dataset(
        {
            "cube": (("wavelength", "y", "x"), values, {"units": "1"}),
            "height": (("y", "x"), values[0]),
        },
        {"wavelength": WAVELENGTHS},
        {"title": "é"},
    )
    original.to_zarr(
        "in.zarr", zarr_format=version, encoding={"cube": encoding | {"chunks": (5, 7, 9)}}
    )
    denoise("in.zarr", "out.zarr", dtype=dtype)
    read_denoised_cube("out.zarr")
    written = xarray.open_zarr("out.zarr")
    xarray.testing.assert_identical(written.drop_vars("cube"), original.drop_vars("cube"))
    assert written.cube.isnull().sum() == written.cube[2, 3, 4].isnull() == 1
    assert compute_psnr(written.cube[3:], CLEAN.transpose(2, 0, 1)[3:]) > 42
    assert zarr.open("out.zarr").metadata.zarr_format == version


@pytest.mark.parametrize("version", [2, 3])
def test_metadata_pass_through_a_new_store(denoise, version):
    listed = ", ".join(map(str, WAVELENGTHS))
    more = f"wavelength = {{{listed}}}\nfwhm = {{{listed}}}\ndata ignore value = -1\nsensor = é\n"
    save_envi(
        "in.img",
        NOISY,
        more=more + "map info = {UTM, 1, 1, 4e5, 58e5, 30, 30, 33, North, WGS-84}\n",
    )
    with zarr.config.set({"default_zarr_format": version}):
        denoise("in.img", "out.zarr")
    original, written = read_cube("in.img"), read_denoised_cube("out.zarr")
    assert written.grid == original.grid
    assert (written.metadata.nodata, written.metadata.other["sensor"]) == (-1, "é")
    np.testing.assert_allclose(xarray.open_zarr("out.zarr").fwhm.sel(wavelength=420), 420)


def test_a_bare_array_and_safe_writes(denoise):
    zarr.create_array("in.zarr", data=NOISY)
    Path("mine.zarr").mkdir()
    denoise("in.zarr", "out.zarr")
    assert compute_psnr(zarr.open_array("out.zarr")[...], CLEAN) > 42
    for target, options in (
        ("out.zarr", {}),
        ("mine.zarr", {"overwrite": True}),
        ("in.zarr/c/x.npy", {}),
    ):
        with pytest.raises(InputError):
            denoise("in.zarr", target, **options)
    with pytest.raises(ZeroDivisionError):
        denoise("in.zarr", "out.zarr", overwrite=True, progress=lambda *_: 1 / 0)
    read_denoised_cube("out.zarr")
    denoise("in.zarr", "out.zarr", overwrite=True, dtype="f8")
    assert zarr.open_array("out.zarr").dtype == np.float64
    assert sorted(path.name for path in Path().iterdir()) == ["in.zarr", "mine.zarr", "out.zarr"]
