"""Files whose conventions another library defines are read as that library reads them."""

from pathlib import Path

import h5py
import netCDF4
import numcodecs
import numpy as np
import pytest
import rasterio
import xarray
import zarr

from fidnet_runtime import Denoiser, InputError, denoise_file, read_cube
from tests.files.scenes import (
    BANDS_FIRST,
    CLEAN,
    NOISY,
    WAVELENGTHS,
    read_denoised_cube,
    save_netcdf,
)
from tests.files.test_products import write_prisma
from tests.support import assert_input_error, generate_counts, run_fidnet, save_envi

UTM_WKT = rasterio.CRS.from_epsg(32611).to_wkt()
TRANSFORM = (500_000, 30, 0, 4_100_000, 0, -30)
PDS3_LABEL = """PDS_VERSION_ID = PDS3
RECORD_TYPE = FIXED_LENGTH
RECORD_BYTES = 160
INSTRUMENT_ID = CRISM
^IMAGE = "SCENE.IMG"
OBJECT = IMAGE
LINES = 32
LINE_SAMPLES = 40
SAMPLE_TYPE = PC_REAL
SAMPLE_BITS = 32
BANDS = 24
BAND_STORAGE_TYPE = LINE_INTERLEAVED
END_OBJECT = IMAGE
END
"""
pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_an_explicit_layout_overrides_the_dimension_names_of_scans_and_references(default):
    for name, values in (("in", 100 + 1000 * NOISY), ("dark", np.full((9, 40, 24), 100.0))):
        save_netcdf(f"{name}.nc", values, ("sample", "point", "wavelength")).close()
    denoise_file("in.nc", "out.tif", Denoiser(default.backend, dark="dark.nc"), layout="hwb")
    assert abs(read_cube("out.tif").values / 1000 - CLEAN).mean() < 0.01
    assert read_cube("in.nc", layout="bhw").values.shape == (40, 24, 32)


@pytest.mark.parametrize("numbers", [(1, 2, 3), (3, 2, 1), None])
def test_legacy_nexus_axes(denoise, numbers):
    with h5py.File("in.nxs", "w") as file:
        file["entry/counter/data"], file["entry/counter/other"] = BANDS_FIRST, 0 * BANDS_FIRST
        group = file["entry/counter"]
        group["data"].attrs["signal"] = 1
        group["photon_energy"], group["a"], group["b"] = WAVELENGTHS, range(32), range(40)
        for name, number in zip(("photon_energy", "a", "b"), numbers or (), strict=False):
            group[name].attrs["axis"] = number
        if not numbers:
            group["data"].attrs["axes"] = "photon_energy:a:b"
    denoise("in.nxs", "out.tif")
    assert read_denoised_cube("out.tif").wavelengths == pytest.approx(WAVELENGTHS)


def test_a_desis_product_gets_its_wavelengths_and_gains():
    save_envi("DESIS-SPECTRAL_IMAGE.bsq", generate_counts(bands=2))
    bands = "".join(
        f"<band><wavelengthCenterOfBand>{center}</wavelengthCenterOfBand><gainOfBand>0.5"
        "</gainOfBand><wavelengthWidthOfBand>3.5</wavelengthWidthOfBand></band>"
        for center in (402, 405)
    )
    Path("DESIS-METADATA.xml").write_text(
        "<hsi_doc><processing><backgroundValue>100</backgroundValue></processing><specific>"
        f"<bandCharacterisation>{bands}</bandCharacterisation></specific></hsi_doc>"
    )
    metadata = read_cube("DESIS-SPECTRAL_IMAGE.bsq").metadata
    assert [*metadata.wavelengths, *metadata.fwhm, *metadata.scales] == [
        402,
        405,
        3.5,
        3.5,
        0.5,
        0.5,
    ]
    assert metadata.nodata == 100


@pytest.mark.parametrize("name", ["SCENE.LBL", "SCENE.IMG"])
def test_a_pds3_product_is_denoised_alone_and_in_a_batch(denoise, name):
    values = NOISY.astype("<f4")
    values[:, 0] = 65535
    values.transpose(0, 2, 1).tofile("SCENE.IMG")
    Path("SCENE.LBL").write_text(PDS3_LABEL)
    denoise(name, "out.tif")
    assert read_denoised_cube("out.tif").values.mask[:, 0].all()
    assert run_fidnet("denoise", name, "--out-dir", "results").exit_code == 0
    read_denoised_cube("results/SCENE.IMG")
    assert_input_error(run_fidnet("denoise", name, "out.lbl"), "only read")


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_a_pds4_product_is_read():
    with rasterio.open("scene.xml", "w", "PDS4", 40, 32, 24, dtype="float32") as dataset:
        dataset.write(BANDS_FIRST.astype("f4"))
    for name in ("scene.xml", "scene.img"):
        assert np.array_equal(read_cube(name).values, NOISY.astype("f4"))


@pytest.mark.parametrize("model", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA"])
def test_classic_netcdf_keeps_its_other_variables(denoise, model):
    dataset = xarray.Dataset(
        {"cube": (("y", "x", "wavelength"), NOISY), "site": "Cuprite", "gain": ("y", range(32))},
        {"wavelength": WAVELENGTHS},
        {"title": "scan"},
    )
    dataset.to_netcdf("in.nc", format=model, engine="netcdf4", unlimited_dims=["y"])
    denoise("in.nc", "out.nc")
    read_denoised_cube("out.nc")
    assert xarray.load_dataset("out.nc").drop_vars("cube").identical(dataset.drop_vars("cube"))
    Path("in.nc").write_bytes(Path("in.nc").read_bytes()[:50_000])
    with pytest.raises(InputError, match="cut off"):
        read_cube("in.nc")
    assert sorted(path.name for path in Path().iterdir()) == ["in.nc", "out.nc"]


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "f4", "f8"])
def test_unwritten_samples_are_masked_as_by_the_netcdf_library(add_one, dtype):
    with netCDF4.Dataset("in.nc", "w") as file:
        for name in ("y", "x", "band"):
            file.createDimension(name, 6)
        file.createVariable("cube", dtype, ("y", "x", "band"))[:4] = generate_counts(4, 6, 6) % 100
    add_one("in.nc", "out.nc")
    add_one("in.nc", "out.tif")
    with netCDF4.Dataset("out.nc") as file:
        expected = np.ma.getmaskarray(file["cube"][:])
    assert expected[4:].all() or dtype[1] == "1"
    assert not expected[:4].any()
    for name in ("in.nc", "out.tif"):
        assert np.array_equal(np.ma.getmaskarray(read_cube(name).values), expected)


def test_a_packed_variable_is_denoised_through_xarray_as_from_its_file(default, denoise):
    packed = np.round(1e4 * BANDS_FIRST + 2000).astype("i2")
    packed[:, 0, 0], packed[:, 1, 1] = 30_000, -32767
    valid_range = np.array([1000, 20_000], "i2")
    save_netcdf(
        "in.nc", packed, scale_factor=1e-4, add_offset=-0.2, valid_range=valid_range
    ).close()
    denoise("in.nc", "out.nc", dtype="f4")
    default(xarray.load_dataarray("in.nc")).to_netcdf("xarray.nc")
    with netCDF4.Dataset("out.nc") as expected, netCDF4.Dataset("xarray.nc") as actual:
        assert actual["cube"][:].mask.sum() == expected["cube"][:].mask.sum() == 48
        assert abs(actual["cube"][:] - expected["cube"][:]).mean() < 2e-4


@pytest.mark.parametrize(
    ("version", "storage"),
    [
        (2, {"order": "F", "chunk_key_encoding": {"name": "v2", "separator": "/"}}),
        (2, {"filters": [numcodecs.Delta("<u2")]}),
        (3, {"chunk_key_encoding": {"name": "default", "separator": "."}}),
        (3, {"filters": [zarr.codecs.TransposeCodec(order=(2, 1, 0))]}),
    ],
)
def test_a_zarr_array_keeps_its_encoding_and_fill_value(add_one, version, storage):
    array = zarr.create_array(
        "in.zarr", shape=(9, 14, 5), dtype="u2", fill_value=7, zarr_format=version, **storage
    )
    array[:6] = generate_counts()[:6]
    add_one("in.zarr", "out.zarr")
    result = zarr.open_array("out.zarr")
    assert result.metadata.to_dict() | {"attributes": {}} == array.metadata.to_dict()
    assert np.array_equal(result[:6], generate_counts()[:6] + 1)
    assert (result[6:] == 7).all()


@pytest.mark.parametrize("storage", ["variable", "attribute"])
def test_a_crs_that_no_grid_mapping_links_is_read(storage):
    with save_netcdf("in.nc", BANDS_FIRST) as file:
        file.createVariable("x", "f8", ("x",))[:] = 500_015 + 30 * np.arange(40)
        file.createVariable("y", "f8", ("y",))[:] = 4_099_985 - 30 * np.arange(32)
        if storage == "variable":
            file.createVariable("spatial_ref", "i4").crs_wkt = UTM_WKT
        else:
            file["cube"].crs = "EPSG:32611"
    grid = read_cube("in.nc").grid
    assert grid.transform == TRANSFORM
    assert rasterio.CRS.from_wkt(grid.crs).to_epsg() == 32611


@pytest.mark.parametrize("target", ["out.tif", "out.img"])
def test_an_auxiliary_file_describes_an_envi_image(add_one, target):
    save_envi("in.img", generate_counts(bands=1))
    Path("in.img.aux.xml").write_text(
        f"<PAMDataset><SRS>{UTM_WKT}</SRS><GeoTransform>{str(TRANSFORM)[1:-1]}</GeoTransform>"
        '<PAMRasterBand band="1"><NoDataValue>100</NoDataValue></PAMRasterBand></PAMDataset>'
    )
    add_one("in.img", target)
    with rasterio.open(target) as dataset:
        assert (dataset.transform.to_gdal(), dataset.crs.to_epsg()) == (TRANSFORM, 32611)
        assert dataset.read(1, masked=True).mask.sum() == 1


def test_envi_lists_with_decimal_commas_are_read():
    more = (
        "wavelength = {400,5, 410, 420,25}\nfwhm = {1,5; 2,5; 3}\ndata ignore value = 100,0\n"
        "map info = {UTM, 1, 1, 500000,0, 4100000, 30,0, 30, 11, North, WGS-84}\n"
    )
    save_envi("in.img", generate_counts(bands=3), more=more)
    cube = read_cube("in.hdr")
    assert [*cube.wavelengths, *cube.metadata.fwhm] == [400.5, 410, 420.25, 1.5, 2.5, 3]
    assert (cube.metadata.nodata, cube.grid.transform) == (100, TRANSFORM)


@pytest.mark.parametrize(
    "line",
    [
        "wavelength = {400, 410}",
        "fwhm = {1,5,2,5,3,5}",
        "band names = {a, b}",
        "data gain values = {2, 2}",
        "map info = {UTM,1,1,500000,5,4100000,5,30,30,11,North}",
    ],
)
def test_an_unreadable_envi_list_is_named(line):
    save_envi("in.img", generate_counts(bands=3), more=line)
    assert line.partition(" =")[0] in run_fidnet("denoise", "in.hdr", "out.tif").stderr


@pytest.mark.parametrize("target", ["out.nc", "out.zarr"])
def test_xarray_opens_a_converted_prisma_product(denoise, target):
    write_prisma()
    denoise(next(Path().glob("*.he5")), target)
    [cube] = (item for item in xarray.open_dataset(target).values() if item.ndim == 3)
    assert all(index.is_unique for index in cube.indexes.values())
    assert np.array_equal(cube.wavelength, read_cube(target).wavelengths)


def test_a_directory_is_named_as_such():
    Path("cubes").mkdir()
    assert_input_error(run_fidnet("denoise", "cubes", "out.npy"), "is a directory")
