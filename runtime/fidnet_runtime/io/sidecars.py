"""Files beside an image that describe it: an ENVI header, a product's XML or GDAL's .aux.xml."""

import re
from dataclasses import fields, replace
from pathlib import Path

from fidnet_runtime.io.envi import cube as envi
from fidnet_runtime.io.envi.header import Header
from fidnet_runtime.io.envi.names import find_header
from fidnet_runtime.io.metadata import Grid, Metadata, parse_band_list
from fidnet_runtime.io.source import Source

# EnMAP and DESIS, which are both DLR's, name their files and their fields almost alike.
_DLR_IMAGE = r"(.*)-SPECTRAL_IMAGE(_VNIR|_SWIR)?(_COG)?"
_DLR_KEYS = {
    "wavelengths": ("wavelengthCenterOfBand",),
    "fwhm": ("FWHMOfBand", "wavelengthWidthOfBand"),
    "scales": ("GainOfBand", "gainOfBand"),
    "offsets": ("OffsetOfBand", "offsetOfBand"),
}


def read_sidecars(source: Source) -> Source:
    """Return the source, with whatever it lacks filled in from the files beside it."""
    header = find_header(source.path) if source.format == "geotiff" else None
    keys = _read_envi_header(header) if header else Header()
    if (
        header
        and "tif" in keys.get("file type").lower()
        and keys.get_integer("bands") == source.shape[0]
    ):
        source = _merge_metadata(source, header, envi.parse_metadata(keys))
    auxiliary = Path(f"{source.path}.aux.xml")
    if source.format not in ("geotiff", "pds") and auxiliary.is_file():  # GDAL has read theirs
        source = _add_auxiliary_file(source, auxiliary)
    if named := re.fullmatch(_DLR_IMAGE, source.path.stem):
        for name in (f"{named[1]}-METADATA.{suffix}" for suffix in ("XML", "xml")):
            if (path := source.path.with_name(name)).is_file():
                return _merge_metadata(
                    source, path, _read_dlr_metadata(path, source.shape[0], named[2])
                )
    return source


def _read_envi_header(path: Path) -> Header:
    """Return the header, or an empty one if the file of that name is in another dialect."""
    with path.open("rb") as file:
        return Header.read(path) if b"ENVI" in file.read(16).upper() else Header()


def _add_auxiliary_file(source: Source, path: Path) -> Source:
    from fidnet_runtime.io.gdal import read_auxiliary_file

    metadata = read_auxiliary_file(path, source.shape[0])
    if source.format == "envi":
        return _merge_metadata(source, path, metadata)
    # GDAL may see the rows of a container reversed, and other axes as its bands.
    source = _merge_metadata(source, path, Metadata(grid=lambda: Grid(None, metadata.grid().crs)))
    always = (*source.dropped.always, f"the rest of {path.name}")
    return replace(source, dropped=replace(source.dropped, always=always))


def _read_dlr_metadata(path: Path, band_count: int, sensor: str | None) -> Metadata:
    """EnMAP's level 1B has an image for each spectrometer, and one list of bands for both."""
    from xml.etree import ElementTree

    root = ElementTree.parse(path).getroot()
    bands = root.findall("specific/bandCharacterisation/*[wavelengthCenterOfBand]")
    bands = {"_VNIR": bands[:band_count], "_SWIR": bands[-band_count:]}.get(sensor or "", bands)
    lists = {
        field: parse_band_list(
            ["".join(band.findtext(key, "") for key in keys) for band in bands], band_count
        )
        for field, keys in _DLR_KEYS.items()
    }
    fill = parse_band_list([root.findtext("*/backgroundValue", "")], 1)
    nodata = None if fill is None else float(fill[0])
    return replace(Metadata(wavelength_units="Nanometers", nodata=nodata), **lists)  # type: ignore[arg-type]


def _merge_metadata(source: Source, path: Path, sidecar: Metadata) -> Source:
    own = source.metadata
    lacking = {
        field.name: getattr(sidecar, field.name)
        for field in fields(own)
        if getattr(own, field.name) is None
    }
    if own.wavelengths is None and sidecar.wavelengths is not None:
        lacking["wavelength_units"] = sidecar.wavelength_units

    def merge_grids() -> Grid:
        first, second = own.grid(), sidecar.grid()
        return Grid(first.transform or second.transform, first.crs or second.crs)

    metadata = replace(own, **lacking, grid=merge_grids, other=sidecar.other | own.other)
    return replace(source, files=(*source.files, path), metadata=metadata, has_sidecar=True)
