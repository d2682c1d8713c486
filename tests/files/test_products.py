"""Small files in the layouts of real products, which must open with no options."""

from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import rasterio
import tifffile
from scipy.io import loadmat, savemat

from fidnet_runtime import InputError, read_cube
from fidnet_runtime.report.demo import load_demo_cube
from tests.files.scenes import (
    BANDS_FIRST,
    CLEAN,
    NOISY,
    WAVELENGTHS,
    read_denoised_cube,
    save_netcdf,
)
from tests.support import compute_psnr, get_shared_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GRID = (400000, 30, 0, 5800000, 0, -30)
GOOD = np.arange(24) // 3 != 3


def write_emit():
    with netCDF4.Dataset("in.nc", "w") as file:
        for name, size in {"downtrack": 32, "crosstrack": 40, "bands": 24}.items():
            file.createDimension(name, size)
        cube = file.createVariable("reflectance", "f4", tuple(file.dimensions), fill_value=-9999)
        cube[:] = np.where(GOOD, NOISY, -0.01)
        group = file.createGroup("sensor_band_parameters")
        group.createVariable("wavelengths", "f4", ("bands",))[:] = WAVELENGTHS
        group.createVariable("good_wavelengths", "u1", ("bands",))[:] = GOOD
        file.geotransform, file.spatial_ref = GRID, rasterio.CRS.from_epsg(4326).to_wkt()
    return "in.nc", [9, 10, 11], None


def write_pace_level_2():
    with netCDF4.Dataset("in.nc", "w") as file:
        sizes = {"number_of_lines": 32, "pixels_per_line": 40, "wavelength_3d": 24, "all": 40}
        for name, size in sizes.items():
            file.createDimension(name, size)
        group = file.createGroup("sensor_band_parameters")
        group.createVariable("wavelength", "i4", ("all",))[:] = 300 + np.arange(40)
        group.createVariable("wavelength_3d", "f4", ("wavelength_3d",))[:] = WAVELENGTHS
        group = file.createGroup("geophysical_data")
        for name in ("Rrs", "Rrs_unc"):
            cube = group.createVariable(name, "i2", tuple(sizes)[:3], fill_value=-32767)
            cube.setncatts({"scale_factor": 2e-5, "add_offset": 0.5})
            cube[:] = NOISY
    return "in.nc", [], None


def write_pace_level_1():
    with h5py.File("in.nc", "w") as file:
        for name, part in (("blue", np.s_[:9]), ("red", np.s_[9:20]), ("SWIR", np.s_[20:])):
            file[f"observation_data/rhot_{name}"] = BANDS_FIRST[part]
            file[f"observation_data/qual_{name}"] = np.zeros(BANDS_FIRST[part].shape, "u1")
            file[f"sensor_band_parameters/{name}_wavelength"] = WAVELENGTHS[part]
    return "in.nc", [], None


def write_prisma():
    with h5py.File("in.he5", "w") as file:
        fields = file.create_group("HDFEOS/SWATHS/PRS_L2D_HCO/Data Fields")
        for name, part, top in (("Vnir", np.s_[9::-1], 1.0), ("Swir", np.s_[:9:-1], 2.0)):
            counts = (NOISY[..., part] + 0.1) / (top + 0.1) * 65535 * GOOD[part]
            fields[f"{name.upper()}_Cube"] = counts.swapaxes(1, 2).astype("u2")
            fields[f"{name.upper()}_PIXEL_L2_ERR_MATRIX"] = (0 * counts).astype("u1")
            file.attrs[f"List_Cw_{name}"] = WAVELENGTHS[part]
            file.attrs[f"List_Cw_{name}_Flags"] = GOOD[part].astype("u1")
            file.attrs.update({f"L2Scale{name}Min": -0.1, f"L2Scale{name}Max": top})
        for corner, east, north in (("UL", 400015, 5799985), ("LR", 401185, 5799055)):
            file.attrs[f"Product_{corner}corner_easting"] = np.float32(east)
            file.attrs[f"Product_{corner}corner_northing"] = np.float32(north)
        file.attrs["Epsg_Code"] = 32633
    return "in.he5", [9, 10, 11], GRID


def write_tanager():
    with h5py.File("in.h5", "w") as file:
        fields = file.create_group("HDFEOS/GRIDS/HYP/Data Fields")
        fields["surface_reflectance"] = fields["surface_reflectance_uncertainty"] = BANDS_FIRST
        fields["surface_reflectance"].attrs.update(wavelengths=WAVELENGTHS, good_wavelengths=GOOD)
        fields.parent.attrs["epsg_code"] = 32633
        file["HDFEOS INFORMATION/StructMetadata.0"] = (
            "UpperLeftPointMtrs=(400000.0,5800000.0)\n\t\tLowerRightMtrs=(401200.0,5799040.0)"
        )
    return "in.h5", [9, 10, 11], GRID


def write_enmap():
    grid_options = {"crs": "EPSG:32633", "transform": rasterio.Affine.from_gdal(*GRID)}
    with rasterio.open(
        "L2A-SPECTRAL_IMAGE.TIF", "w", "GTiff", 40, 32, 24, dtype="int16", **grid_options
    ) as file:
        file.write((BANDS_FIRST * 10000).astype("i2"))
    bands = "".join(
        f"<bandID><wavelengthCenterOfBand>{wavelength}</wavelengthCenterOfBand>"
        "<GainOfBand>0.0001</GainOfBand><OffsetOfBand>0</OffsetOfBand></bandID>"
        for wavelength in WAVELENGTHS
    )
    Path("L2A-METADATA.XML").write_text(
        f"<level_X><specific><bandCharacterisation>{bands}</bandCharacterisation></specific></level_X>"
    )
    return "L2A-SPECTRAL_IMAGE.TIF", [], GRID


def write_hyperspy():
    with h5py.File("in.hspy", "w") as file:
        signal = file.create_group("Experiments/map")
        signal["data"] = NOISY
        for axis in range(3):
            metadata = {"navigate": axis < 2, "offset": 420, "scale": 560 / 23, "units": "nm"}
            signal.create_group(f"axis-{axis}").attrs.update(metadata)
    return "in.hspy", [], None


def write_nexus():
    with h5py.File("in.nxs", "w") as file:
        file["entry/instrument/detector/data"] = BANDS_FIRST
        file["entry/instrument/monitor"] = BANDS_FIRST[:3]
        data = file.create_group("entry/data")
        data["counts"], data["energy"] = file["entry/instrument/detector/data"], WAVELENGTHS
        data.attrs.update(signal="counts", axes=["energy", "y", "x"])
        file.attrs["default"], file["entry"].attrs["default"] = "entry", "data"
    return "in.nxs", [], None


@pytest.mark.parametrize("suffix", [".tif", ".hdr", None])
@pytest.mark.parametrize(
    "product",
    [
        write_emit,
        write_pace_level_1,
        write_pace_level_2,
        write_prisma,
        write_tanager,
        write_enmap,
        write_hyperspy,
        write_nexus,
    ],
)
def test_product_metadata_reaches_the_output(denoise, product, suffix):
    source, bad_bands, grid = product()
    target = denoise(source, f"out{suffix or Path(source).suffix}").files[-1]
    cube = read_denoised_cube(target)
    np.testing.assert_allclose(cube.wavelengths, WAVELENGTHS, rtol=1e-6)
    assert (cube.bad_bands, cube.grid.transform) == (bad_bands, grid)
    assert bool(cube.grid.crs) == bool(grid)


@pytest.mark.parametrize("target", ["out.tif", "out.hdr"])
def test_neons_water_bands_scale_and_grid(add_one, target):
    source = Path("in.h5")
    source.write_bytes(get_shared_file("data/formats/hdf5/ex.h5").read_bytes())
    with h5py.File(source, "r+") as file:
        file["SJER/Reflectance"].attrs["Band_Window_1_Nanometers"] = [1340, 1445]
    add_one(source, target)
    cube = read_cube(target)
    assert {1340 <= cube.wavelengths[band] <= 1955 for band in cube.bad_bands} == {True}
    assert cube.grid.crs
    assert cube.metadata.other["reflectance scale factor"].startswith("10000")
    assert (cube.metadata.scales is None) == (target == "out.hdr")


def test_a_tiff_with_a_page_for_each_band(denoise):
    with tifffile.TiffWriter("in.tif") as file:
        file.write((NOISY[..., :3] * 255).astype("u1"), photometric="rgb", metadata=None)
        for band in BANDS_FIRST:
            file.write(band, metadata=None, extratags=[(65000, "f", 1, 2.0, True)])
    assert denoise("in.tif", "out.tif").left_out == ["TIFF tag 65000", "1 of the TIFF's 25 pages"]
    read_denoised_cube("out.tif")


def test_pages_that_are_rows_are_detected(denoise):
    cube = load_demo_cube()[:60, :70, 20:60]
    tifffile.imwrite("in.tif", cube, photometric="minisblack")
    with pytest.raises(InputError, match="`layout='hwb'`"):
        denoise("in.tif", "out.tif")
    denoise("in.tif", "out.tif", layout="hwb")
    assert read_cube("out.tif").values.shape == cube.shape


def test_a_header_beside_a_tiff_describes_it_and_is_never_replaced(denoise):
    tifffile.imwrite("in.tif", BANDS_FIRST, photometric="minisblack", planarconfig="separate")
    listed = ", ".join(map(str, WAVELENGTHS))
    Path("in.hdr").write_text(f"ENVI\nbands = 24\nfile type = TIFF\nwavelength = {{{listed}}}\n")
    denoise("in.tif", "out.tif")
    np.testing.assert_allclose(read_denoised_cube("out.tif").wavelengths, WAVELENGTHS)
    with pytest.raises(InputError, match="also an input"):
        denoise("in.tif", "in.img", overwrite=True)


@pytest.mark.parametrize("variable", [None, "hsi.inner.Data"])
def test_a_cube_in_a_matlab_struct(denoise, variable):
    inner = {"Data": NOISY, "wavelength": WAVELENGTHS, "is_flat": True, "phase": 1 + 2j}
    savemat("in.mat", {"hsi": {"inner": inner, "notes": np.array(["a", 3], object)}, "other": 5})
    denoise("in.mat", "out.mat", variable=variable)
    np.testing.assert_allclose(read_denoised_cube("out.mat").wavelengths, WAVELENGTHS)
    written = loadmat("out.mat", simplify_cells=True)
    assert (list(written["hsi"]["notes"]), written["other"]) == (["a", 3], 5)
    assert written["hsi"]["inner"]["phase"] == 1 + 2j
    assert denoise("in.mat", "out.npz").left_out == ["hsi/notes"]


@pytest.mark.parametrize("suffix", [".nc", ".npy", ".npz", ".mat"])
def test_singleton_axes_are_ignored_and_kept(denoise, suffix):
    values = NOISY[:, :, None]
    save, load = {
        ".nc": (
            lambda: save_netcdf("in.nc", values, ("y", "x", "time", "band")).close(),
            lambda path: netCDF4.Dataset(path)["cube"][:],
        ),
        ".npy": (lambda: np.save("in.npy", values), np.load),
        ".npz": (lambda: np.savez("in.npz", cube=values), lambda path: np.load(path)["cube"]),
        ".mat": (lambda: savemat("in.mat", {"cube": values}), lambda path: loadmat(path)["cube"]),
    }[suffix]
    save()
    denoise(f"in{suffix}", f"out{suffix}")
    assert load(f"out{suffix}").shape == values.shape
    assert compute_psnr(load(f"out{suffix}")[:, :, 0], CLEAN) > 42
