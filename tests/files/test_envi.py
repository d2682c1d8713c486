import gzip
import itertools
from pathlib import Path

import numpy as np
import pytest
import rasterio
import spectral

from fidnet_runtime import InputError, survey_file
from fidnet_runtime.io import open_cube
from tests.support import generate_counts, read_back, save_envi

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CUBE = generate_counts()
KEYS = (
    "description = {Forêt, 5 µm = edge}\n; gain = {unclosed\nVendor Key_2 = a=b\n"
    "wavelength = {\n400, 410,\n420.5,\n430, 440}\nfwhm = {5,5,5,6,6}\nwavelength units = nm\n"
    "acquisition time = 2020-01-02T03:04:05\nreflectance scale factor = 10000\n"
)


@pytest.mark.parametrize(
    ("interleave", "order"), list(itertools.product(["bsq", "bil", "bip"], "<>"))
)
def test_any_interleave_byte_order_and_offset(add_one, interleave, order):
    """danforthcenter/plantcv #780 and #1173."""
    save_envi("in.raw", CUBE, interleave, order, offset=7)
    add_one("in.hdr", "out.raw")
    written = spectral.open_image("out.hdr")
    np.testing.assert_array_equal(written.open_memmap(), CUBE + 1)
    assert (written.metadata["interleave"], written.byte_order) == (interleave, order == ">")
    assert Path("out.raw").read_bytes()[:7] == b"xxxxxxx"


@pytest.mark.parametrize(
    ("name", "files", "interleave"),
    [
        ("out.hdr", "out.dat out.hdr", "bil"),
        ("out", "out out.hdr", "bil"),
        ("out.bip", "out.bip out.hdr", "bip"),
        ("v1.2.img.hdr", "v1.2.img v1.2.img.hdr", "bil"),
    ],
)
def test_either_name_of_an_output_gives_both_files(add_one, name, files, interleave):
    save_envi("in.dat", CUBE, "bil")
    assert list(map(str, add_one("in.dat", name).files)) == files.split()
    with rasterio.open(files.split()[0]) as written:
        np.testing.assert_array_equal(written.read().transpose(1, 2, 0), CUBE + 1)
        assert written.tags(ns="ENVI")["interleave"] == interleave


def test_every_line_of_the_header_survives(add_one):
    """corteva/rioxarray #635."""
    save_envi("in.img", CUBE, more=KEYS)
    add_one("in.img", "out.img")
    before, after = (Path(name).read_text("utf-8") for name in ("in.hdr", "out.hdr"))
    assert after.startswith(before)
    assert spectral.open_image("out.hdr").metadata["fidnet_model"] == "a test function"


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").rstrip().encode("latin-1"),
        lambda text: text.upper().replace(" = ", "\t=").encode(),
    ],
)
def test_headers_as_other_editors_save_them(add_one, saved):
    save_envi("in.img", CUBE, "bil", ">", more=KEYS)
    Path("in.hdr").rename("in.HDR")
    Path("in.HDR").write_bytes(saved(Path("in.HDR").read_text("utf-8")))
    for target in ("out.img", "out.tif", "out.nc", "out.mat"):
        add_one("in.img", target)
        np.testing.assert_array_equal(read_back(target), CUBE + 1)
        assert survey_file(target).metadata.wavelengths[2] == 420.5
    with rasterio.open("out.img") as written:
        np.testing.assert_array_equal(written.read(2), CUBE[..., 1] + 1)
    assert (b"\xeat" in Path("in.HDR").read_bytes()) == (b"\xeat" in Path("out.hdr").read_bytes())


def test_gzipped_input_gives_uncompressed_output(add_one):
    save_envi("in.img", CUBE, more="file compression = 1\n")
    Path("in.img").write_bytes(gzip.compress(Path("in.img").read_bytes()))
    add_one("in.img", "out.img")
    np.testing.assert_array_equal(spectral.open_image("out.hdr").open_memmap(), CUBE + 1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("lines = 9", "lines = 10", "cut off"),
        ("lines = 9", "lines = 7", "more bytes"),
        ("lines = 9", "lines = -9", "whole number"),
        ("samples = 14\n", "", "'samples' is missing"),
        ("= bsq", "= bxq", "interleave"),
        ("type = 12", "type = 7", "no data type 7"),
        ("ENVI", "NROWS 9", "ESRI"),
        ("ENVI", "ENVI\nbbl = {1, 0}", "bbl"),
    ],
)
def test_a_header_that_does_not_fit_names_the_cause(add_one, old, new, cause):
    """danforthcenter/plantcv #915. GDAL would read the missing rows as zeros."""
    save_envi("in.img", CUBE)
    Path("in.hdr").write_text(Path("in.hdr").read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        add_one("in.hdr", "out.img")
    assert not list(Path().glob("*out*"))


def test_an_output_never_overwrites_the_input_header(add_one):
    save_envi("in.bsq", CUBE)
    for source, target in (("in.bsq", "in.bil"), ("in.hdr", "in.bsq"), ("in.bsq", "in.hdr")):
        with pytest.raises(InputError, match="also an input"):
            add_one(source, target, overwrite=True)


def test_an_output_never_overwrites_the_header_of_another_data_file(add_one):
    save_envi("in.bsq", CUBE)
    save_envi("out.bip", CUBE, "bip")
    with pytest.raises(InputError, match=r"out\.bip"):
        add_one("in.bsq", "out.bil", overwrite=True)


def test_the_end_of_a_sparse_file_over_4_gb(in_tmp_path):
    """OSGeo/gdal #3213."""
    last = generate_counts(2, 20, 300)
    save_envi("in.bip", last, "bip")
    Path("in.hdr").write_text(Path("in.hdr").read_text().replace("lines = 2", "lines = 400000"))
    with Path("in.bip").open("wb") as file:
        file.seek(399_998 * 20 * 300 * 2)
        file.write(last.tobytes())
    with open_cube(Path("in.bip")) as source:
        np.testing.assert_array_equal(source.read(slice(399_998, None)).transpose(1, 2, 0), last)
