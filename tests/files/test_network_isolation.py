"""No input makes a library contact a host. Each case points at a server on the loopback address."""

import socketserver
import threading
from contextlib import ExitStack
from pathlib import Path

import h5py
import numpy as np
import pytest
import rasterio
import zarr

from fidnet_runtime import InputError
from fidnet_runtime.io.gdal_environment import open_dataset
from tests.support import generate_counts, read_back, save_envi

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
CUBE = generate_counts()
REMOTE_NAMES = ["/vsicurl/{}.tif", "/vsicurl_streaming/{}.tif", "{}.tif", 'NETCDF:"{}.nc":cube']
OVERVIEW_PAM = """<PAMDataset><Metadata domain="OVERVIEWS">
<MDI key="OVERVIEW_FILE">{}</MDI></Metadata></PAMDataset>"""
VIRTUAL_RASTER = """<VRTDataset rasterXSize="14" rasterYSize="9">
<Metadata><MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata>
<VRTRasterBand dataType="Byte" band="1">
<SimpleSource><SourceFilename>{}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"""
PDS_LABEL = """PDS_VERSION_ID = PDS3\nRECORD_TYPE = FIXED_LENGTH\nRECORD_BYTES = 28\n^IMAGE = "{}"
OBJECT = IMAGE\nLINES = 9\nLINE_SAMPLES = 14\nBANDS = 5\nSAMPLE_TYPE = LSB_UNSIGNED_INTEGER
SAMPLE_BITS = 16\nBAND_STORAGE_TYPE = BAND_SEQUENTIAL\nEND_OBJECT = IMAGE\nEND\n"""


@pytest.fixture
def url(monkeypatch, in_tmp_path):
    """Yield a URL on a loopback server, and fail if anything has connected to it."""
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "2")
    connections = []
    with socketserver.TCPServer(("127.0.0.1", 0), lambda *args: connections.append(args)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_address[1]}/{in_tmp_path.name}"
        server.shutdown()
    assert not connections


def save_tiff(path, **overview_tags):
    with rasterio.open(path, "w", "GTiff", 14, 9, 5, dtype="uint16") as dataset:
        dataset.write(CUBE.transpose(2, 0, 1))
        dataset.update_tags(ns="OVERVIEWS", **overview_tags)


@pytest.mark.parametrize("template", REMOTE_NAMES)
@pytest.mark.parametrize("location", ["tag", ".aux.xml", ".ovr"])
def test_overviews_of_a_tiff_are_neither_opened_nor_copied(add_one, url, template, location):
    name = template.format(url)
    save_tiff("in.tif", **({"OVERVIEW_FILE": name} if location == "tag" else {}))
    if location != "tag":
        content = OVERVIEW_PAM if location == ".aux.xml" else VIRTUAL_RASTER
        Path(f"in.tif{location}").write_text(content.format(name))
    add_one("in.tif", "out.tif")
    assert np.array_equal(read_back("out.tif"), CUBE + 1)
    assert url.encode() not in Path("out.tif").read_bytes()


@pytest.mark.parametrize("template", REMOTE_NAMES)
def test_a_mask_file_must_be_a_tiff(add_one, url, template):
    save_tiff("in.tif")
    Path("in.tif.msk").write_text(VIRTUAL_RASTER.format(template.format(url)))
    with pytest.raises(InputError, match=r"in\.tif\.msk is not a TIFF"):
        add_one("in.tif", "out.tif")


@pytest.mark.parametrize("is_internal", [False, True])
def test_a_mask_is_still_honoured(add_one, is_internal):
    is_valid = np.eye(9, 14) == 0
    save_tiff("in.tif")
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal),
        rasterio.open("in.tif", "r+") as dataset,
    ):
        dataset.write_mask(is_valid)
    add_one("in.tif", "out.tif")
    assert np.array_equal(read_back("out.tif"), CUBE + is_valid[..., None])


def test_a_tiff_opens_no_file_that_its_metadata_name(add_one, in_tmp_path, caplog):
    (in_tmp_path / "scenes").mkdir()
    save_tiff("outside.tif")
    save_tiff("scenes/in.tif", OVERVIEW_FILE=in_tmp_path / "outside.tif")
    with caplog.at_level("DEBUG", "rasterio"), rasterio.Env(CPL_DEBUG=True):
        add_one("scenes/in.tif", "out.tif")
    assert "scenes/in.tif" in caplog.text
    assert "outside.tif" not in caplog.text


@pytest.mark.parametrize("template", REMOTE_NAMES)
@pytest.mark.parametrize("source", ["in.lbl", "in.img"])
def test_sidecars_of_raw_images_are_not_followed(add_one, url, template, source):
    save_envi("in.img", CUBE)
    Path("in.lbl").write_text(PDS_LABEL.format("in.img"))
    Path(f"{source}.aux.xml").write_text(OVERVIEW_PAM.format(template.format(url)))
    Path(f"{source}.ovr").write_text(VIRTUAL_RASTER.format(template.format(url)))
    add_one(source, "out.tif")
    assert np.array_equal(read_back("out.tif"), CUBE + 1)


def test_a_pds_label_cannot_name_a_remote_image(add_one, url, in_tmp_path):
    parents = "../" * (len(in_tmp_path.parts) - 1)
    Path("in.lbl").write_text(PDS_LABEL.format(f"{parents}vsicurl/{url}.img"))
    with pytest.raises(InputError):
        add_one("in.lbl", "out.tif")


@pytest.mark.parametrize("template", REMOTE_NAMES[:3])
def test_gdal_itself_refuses_to_connect(url, template):
    save_tiff("in.tif", OVERVIEW_FILE=template.format(url))
    with ExitStack() as exit_stack:
        assert not open_dataset(exit_stack, Path("in.tif"), "GTiff").overviews(1)


@pytest.mark.parametrize("kind", ["link", "virtual", "external"])
def test_hdf5_follows_no_url(add_one, url, kind):
    with h5py.File("in.h5", "w") as file:
        if kind == "link":
            file["cube"] = h5py.ExternalLink(url, "cube")
        elif kind == "virtual":
            layout = h5py.VirtualLayout(CUBE.shape, CUBE.dtype)
            layout[:] = h5py.VirtualSource(url, "cube", CUBE.shape)
            file.create_virtual_dataset("cube", layout)
        else:
            file.create_dataset("cube", CUBE.shape, CUBE.dtype, external=[(url, 0, CUBE.nbytes)])
    with pytest.raises(InputError):
        add_one("in.h5", "out.h5")


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_a_grid_mapping_is_not_fetched(add_one, url, suffix):
    with ExitStack() as exit_stack:
        if suffix == ".nc":
            root = exit_stack.enter_context(h5py.File("in.nc", "w"))
        else:
            root = zarr.create_group("in.zarr")
        root["cube"], root["crs"] = CUBE, np.zeros(1)
        root["cube"].attrs["grid_mapping"] = "crs"
        root["crs"].attrs.update(crs_wkt=url, spatial_ref=url)
    add_one(f"in{suffix}", "out.tif", layout="hwb")
    assert np.array_equal(read_back("out.tif"), CUBE + 1)


@pytest.mark.parametrize("suffix", [".tif", ".nc", ".zarr"])
def test_a_local_path_that_looks_like_a_url_stays_local(add_one, url, suffix):
    np.save("in.npy", CUBE)
    Path(url).parent.mkdir(parents=True)
    add_one("in.npy", url + suffix)
    add_one(url + suffix, "out.npy", layout=None)
    assert np.load("out.npy").sum() == (CUBE + 2).sum()
