"""CF's conventions and GDAL's grids, checked against the libraries that define them."""

from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import rasterio
from rasterio.control import GroundControlPoint

from fidnet_runtime import read_cube
from tests.files.scenes import BANDS_FIRST, NOISY, read_denoised_cube, save_netcdf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TRANSFORM = rasterio.Affine(30, 0, 400000, 0, -30, 5800000)
COUNTS = (BANDS_FIRST * 10000).astype("i2")


def save_tiff(path, values=BANDS_FIRST, has_alpha=False, **options):
    file = rasterio.open(path, "w", "GTiff", 40, 32, len(values), dtype=values.dtype, **options)
    if has_alpha:
        file.colorinterp = [*file.colorinterp[:-1], rasterio.enums.ColorInterp.alpha]
    file.write(values)
    return file


@pytest.mark.parametrize(("target", "dtype"), [("o.nc", None), ("o.nc", "f4"), ("o.tif", None)])
@pytest.mark.parametrize(
    ("unit", "fill_value", "attributes"),
    [
        (70000, -1, {"_Unsigned": "true"}),
        (70000, -3, {"_Unsigned": "true", "valid_range": np.int16([0, -6])}),
        (10000, -999, {"missing_value": np.int16([-998, -999])}),
        (10000, 31000, {"valid_max": np.int16(30000)}),
    ],
)
def test_samples_and_nodata_are_those_that_netcdf4_decodes(
    denoise, unit, fill_value, attributes, target, dtype
):
    values = (BANDS_FIRST * unit).astype("u2").view("i2")
    values[3, 4:9, 5], values[:, 0] = fill_value, -1
    options = {"fill_value": np.int16(-1)}
    save_netcdf("in.nc", values, options=options, scale_factor=1 / unit, **attributes).close()
    denoise("in.nc", target, dtype=dtype)
    with netCDF4.Dataset("in.nc") as file:
        nodata_mask = file["cube"][:].mask
    assert np.array_equal(read_denoised_cube(target).values.mask.transpose(2, 0, 1), nodata_mask)
    if target == "o.nc":
        with netCDF4.Dataset(target) as file:
            assert np.array_equal(file["cube"][:].mask, nodata_mask)
            assert abs(file["cube"][:] - BANDS_FIRST).mean() < 0.02


@pytest.mark.parametrize("step", [-0.001, 0.001])
def test_plain_latitudes_and_longitudes_give_a_grid(add_one, step):
    with save_netcdf("in.nc", BANDS_FIRST, ("band", "lat", "lon")) as file:
        for name, unit, values in (
            ("lat", "north", 52 + step * np.arange(32)),
            ("lon", "east", 13 + np.arange(40) / 500),
        ):
            file.createVariable(name, "f8", (name,))[:] = values
            file[name].units = f"degrees_{unit}"
    add_one("in.nc", "out.tif")
    with rasterio.open("out.tif") as written:
        assert written.xy(3, 5) == pytest.approx((13.01, 52 + 3 * step))


def test_a_grid_mapping_needs_no_wkt_and_is_written_in_full(add_one):
    with save_netcdf("in.nc", BANDS_FIRST, grid_mapping="lambert") as file:
        file.createVariable("lambert", "i4").setncatts(
            {
                "grid_mapping_name": "lambert_azimuthal_equal_area",
                "longitude_of_projection_origin": 10.0,
                "latitude_of_projection_origin": 52.0,
            }
        )
        for name, values in (("x", 30.0 * np.arange(40)), ("y", -30.0 * np.arange(32))):
            file.createVariable(name, "f8", (name,))[:] = values
            file[name].setncatts({"units": "m", "standard_name": f"projection_{name}_coordinate"})
    add_one("in.nc", "out.tif")
    add_one("out.tif", "out.nc")
    with rasterio.open("in.nc") as original, rasterio.open("out.tif") as written:
        assert (written.crs.to_dict(), written.transform) == (
            original.crs.to_dict(),
            original.transform,
        )
    with netCDF4.Dataset("out.nc") as file:
        assert file["crs"].grid_mapping_name == "lambert_azimuthal_equal_area"


def test_a_netcdf_without_a_grid_is_upright_in_gdal_and_gains_none(add_one):
    np.save("in.npy", NOISY)
    add_one("in.npy", "out.nc")
    with rasterio.open("netcdf:out.nc:cube") as written:
        np.testing.assert_allclose(written.read(), BANDS_FIRST + 1, atol=1e-6)
    assert read_cube("out.nc").grid.transform is None


def test_gdals_sidecar_moves_with_the_file(add_one):
    crs = rasterio.CRS.from_proj4("+proj=ob_tran +o_proj=longlat +o_lat_p=40 +lon_0=10 +R=6371000")
    save_tiff("in.tif", crs=crs, transform=TRANSFORM).close()
    add_one("in.tif", "out.tif")
    with rasterio.open("in.tif") as original, rasterio.open("out.tif") as written:
        assert written.crs == original.crs
    assert not list(Path().glob(".*"))


def test_control_points_need_no_crs_and_are_named_where_they_cannot_go(add_one):
    with save_tiff("in.tif") as file:
        file.gcps = [GroundControlPoint(row, row % 2, row, 2) for row in range(3)], rasterio.CRS()
    assert add_one("in.tif", "out.tif").left_out == []
    with rasterio.open("out.tif") as written:
        assert len(written.gcps[0]) == 3
    assert add_one("in.tif", "out.hdr").left_out == ["the control points"]


def test_transparent_pixels_are_nodata_among_many_bands(denoise):
    values = np.concatenate([COUNTS, np.full((1, 32, 40), 255, "i2")])
    values[:24, 4:9, 5:7], values[24, 4:9, 5:7] = 30000, 0
    save_tiff("in.tif", values, has_alpha=True, photometric="minisblack").close()
    denoise("in.tif", "out.tif")
    written = read_cube("out.tif").values
    assert written.mask[..., 0].sum() == 10
    assert (written.data[4:9, 5:7, :24] == 30000).all()


def test_a_missing_compression_filter_is_loaded_or_named(in_tmp_path, denoise):
    save_netcdf("in.nc", COUNTS, options={"compression": "zstd"}).close()
    denoise("in.nc", "out.nc", dtype="f4")
    read_denoised_cube("out.nc", 10000)
    with h5py.File("odd.h5", "w") as file:
        file.create_dataset("cube", NOISY.shape, "f4", compression=399, allow_unknown_filter=True)
    with pytest.raises(ValueError, match="filter 399"):
        denoise("odd.h5", "out.h5")
