"""What survives from one format to another, as a second library reads it."""

import itertools
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import rasterio
import spectral
from hypothesis import given
from hypothesis import strategies as st
from rasterio import Affine

from fidnet_runtime import Denoiser, InputError, denoise_file, survey_file
from fidnet_runtime.core.arrays import LAYOUTS, to_layout
from fidnet_runtime.io import source as source_module
from tests.support import FunctionBackend, generate_counts, get_shared_file, read_back, save_envi

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CUBE = generate_counts()
SUFFIXES = [".npy", ".npz", ".mat", ".img", ".bil", ".bip", ".tif", ".h5", ".nc", ".TIF"]
GRIDS = {
    "north up": Affine(30, 0, 365055, 0, -30, 5809005),
    "south up": Affine(30, 0, 365055, 0, 30, 5809005),
    "rotated": Affine.translation(365055, 5809005) @ Affine.rotation(22) @ Affine.scale(5, -5),
}


def save_geotiff(path, cube=CUBE, transform=GRIDS["north up"], **options):
    rows, columns, bands = cube.shape
    file = rasterio.open(
        path, "w", "GTiff", columns, rows, bands, "EPSG:32633", transform, cube.dtype, **options
    )
    file.write(cube.transpose(2, 0, 1))
    return file


@given(
    st.tuples(*[st.integers(1, 7)] * 3),
    st.sampled_from(["u1", "<i2", ">u2", "<i4", "<f4", "<f8"]),
    st.sampled_from(LAYOUTS),
    st.sampled_from("CF"),
    st.lists(st.sampled_from(SUFFIXES), min_size=1, max_size=3),
)
def test_round_trips(tmp_path_factory, shape, dtype, layout, order, suffixes):
    directory, cube = tmp_path_factory.mktemp("trip"), (generate_counts(*shape) % 251).astype(dtype)
    np.save(directory / "0.npy", np.array(to_layout(cube.transpose(2, 0, 1), layout), order=order))
    denoiser = Denoiser(FunctionBackend(lambda tile: tile), plain=True)
    paths = [
        directory / f"{step}{suffix}" for step, suffix in enumerate([".npy", *suffixes, ".npy"])
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source_module, "BLOCK_SAMPLES", 10)
        for source, target in itertools.pairwise(paths):
            denoise_file(source, target, denoiser, layout=layout)
    written = read_back(paths[-1], layout=layout)
    np.testing.assert_array_equal(written, cube)
    assert written.dtype.name == cube.dtype.name


@pytest.mark.parametrize("between", [".tif", ".nc", ".h5", ".mat", ".npz"])
def test_envi_keys_survive_another_format(add_one, between):
    """isofit/isofit #763."""
    keys = (
        "wavelength = {0.4, 0.41, 0.42, 0.43, 0.44}\nfwhm = {5, 5, 5, 6, 6.5}\n"
        "wavelength units = Micrometers\nbbl = {1, 1, 0, 1, 1}\nband names = {a, b, c, d, é}\n"
        "data ignore value = 7\ndata gain values = {2, 2, 2, 2, 3}\nvendor_key = {1, two}\n"
        "acquisition time = 2020-01-02T03:04:05\nreflectance scale factor = 10000\n"
    )
    save_envi("in.img", CUBE, more=keys)
    add_one("in.img", f"between{between}")
    add_one(f"between{between}", "out.img")
    before, after = (spectral.open_image(name).metadata for name in ("in.hdr", "out.hdr"))
    assert {key: after[key] for key in before} == before


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("between", [".img", ".nc", ".mat"])
def test_grids_keep_their_corners(add_one, grid, between):
    """OSGeo/gdal #944."""
    save_geotiff("in.tif", transform=GRIDS[grid]).close()
    add_one("in.tif", f"between{between}")
    add_one(f"between{between}", "out.tif")
    for name in ("out.tif", "between.img")[: 1 + (between == ".img")]:
        with rasterio.open(name) as written:
            assert written.transform.almost_equals(GRIDS[grid], 1e-6)
            assert written.crs.to_epsg() == 32633


def test_a_new_netcdf_file_opens_in_netcdf_and_in_gdal(add_one):
    with save_geotiff("in.tif", nodata=300) as file:
        file.scales = [0.5] * 5
        file.update_tags(wavelength="{400, 410, 420, 430, 440}", wavelength_units="nm")
    add_one("in.tif", "out.nc")
    with netCDF4.Dataset("out.nc") as file:
        assert file["cube"].dimensions == ("wavelength", "y", "x")
        assert (file["wavelength"].units, file["cube"][0, 0, 0]) == ("nm", 50.5)
        assert file["cube"][:].mask.sum() == 1
    with rasterio.open('NETCDF:"out.nc":cube') as file:
        assert (file.transform, file.crs.to_epsg()) == (GRIDS["north up"], 32633)
        assert file.read(1)[0, 0] == 101


def test_a_geotiff_keeps_its_tags_storage_and_mask(add_one):
    cube, mask = generate_counts(40, 40, 3), np.tri(40, dtype=bool)
    storage = {"tiled": True, "blockxsize": 16, "blockysize": 16, "compress": "lzw"}
    with save_geotiff("in.tif", cube, **storage) as file:
        file.write_mask(mask)
        file.update_tags(2, "IMAGERY", CENTRAL_WAVELENGTH_UM="0.5")
        file.update_tags(2, STATISTICS_MEAN="3", gain="high")
        file.descriptions, file.offsets = "abc", (1, 2, 3)
    add_one("in.tif", "out.tif")
    with rasterio.open("in.tif") as before, rasterio.open("out.tif") as after:
        assert after.profile == before.profile
        assert (after.descriptions, after.offsets) == (before.descriptions, before.offsets)
        assert after.tags(2, "IMAGERY") == before.tags(2, "IMAGERY")
        assert after.tags(2) == {"gain": "high"}
        np.testing.assert_array_equal(after.read_masks(1) > 0, mask)
        np.testing.assert_array_equal(after.read(), before.read() + mask)


def test_text_from_a_geotiff_cannot_forge_a_header(add_one):
    with save_geotiff("in.tif") as file:
        file.update_tags(note="a}\nlines = 1\n{", Lines="2", data_type="4")
        file.descriptions = ["a, b}", "c", "d", "e", "f"]
    add_one("in.tif", "out.img")
    written = spectral.open_image("out.hdr")
    np.testing.assert_array_equal(written.open_memmap(), CUBE + 1)
    assert len(written.metadata["band names"]) == 5
    assert written.metadata["note"] == "a) lines = 1 ("


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".mat", ".tif", ".h5", ".img"])
@pytest.mark.parametrize("kept", [0, 20, 700, -300])
def test_truncated_files_are_rejected(add_one, suffix, kept):
    np.save("in.npy", CUBE)
    [path, *_] = add_one("in.npy", f"cut{suffix}").files
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="cut off"):
        add_one(path, "out.npy")
    assert not Path("out.npy").exists()


EXPECTED_ERRORS = {
    "byte_envi": "is a TIFF",
    "cfloat32": "complex",
    "header_only": "no data file",
    "esri_not_envi": "ESRI",
    "netcdf-4d": "three axes",
    "trmm": "three axes",
    "vid_explosion": "three axes",
    "Indian_pines_gt": "three axes",
}


def test_every_real_file_works_or_is_rejected_with_its_cause(add_one):
    paths = [path for path in get_shared_file("data/formats").rglob("*") if path.is_file()]
    for index, path in enumerate(path for path in paths if path.suffix != ".xml"):
        target = f"{index}{path.suffix}"
        if cause := next(
            (cause for part, cause in EXPECTED_ERRORS.items() if part in str(path)), None
        ):
            with pytest.raises(InputError, match=cause):
                add_one(path, target)
        else:
            add_one(path, target)
            change = read_back(target).astype(float) - read_back(path)
            assert set(np.nan_to_num(change).round(2).ravel()) <= {0, 1}, path


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("geotiff/enmap_potsdam_tile_96_32.tif", 418.24),
        ("geotiff/enmap.tif", 0.46),
        ("geotiff/gdal_wl_fwhm.tif", 0.4),
        ("geotiff/enmapbox_envidomain_dslevel.tif", 400),
        ("geotiff/enmapbox_envidomain_bandlevel.tif", 400),
        ("envi/isofit/ang20160910t185702_2rdn_img", 376.4),
        ("hdf5/ex.h5", 383),
        ("mat/salton_sea_roi.mat", 0.37),
    ],
)
def test_real_wavelengths_reach_an_envi_header(add_one, name, first):
    add_one(get_shared_file(f"data/formats/{name}"), "between.npz")
    add_one("between.npz", "out.img")
    assert spectral.open_image("out.hdr").bands.centers[0] == pytest.approx(first, rel=0.02)


def test_neons_grid_scale_and_fill(add_one):
    add_one(get_shared_file("data/formats/hdf5/ex.h5"), "out.img")
    with rasterio.open("out.img") as written:
        assert (written.crs.to_epsg(), written.bounds.left, written.nodata) == (32611, 257e3, -9999)
    assert spectral.open_image("out.hdr").scale_factor == 10000
    assert survey_file("out.img").shape == (30, 30, 426)
