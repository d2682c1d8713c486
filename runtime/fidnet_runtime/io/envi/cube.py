"""ENVI files. A result from an ENVI source keeps its header, interleave and byte order."""

import gzip
import logging
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from fidnet_runtime.core.arrays import Array, check_cube
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.io.envi import names as envi_names
from fidnet_runtime.io.envi.header import Header, normalize_key
from fidnet_runtime.io.envi.names import INTERLEAVES
from fidnet_runtime.io.envi.numbers import normalize_map_info, parse_numbers
from fidnet_runtime.io.metadata import (
    DIVISOR_KEY,
    Grid,
    Metadata,
    parse_band_list,
    sanitize_text,
    split_list,
)
from fidnet_runtime.io.raw import RawArray
from fidnet_runtime.io.source import Request, Source, Target, write_blocks

logger = logging.getLogger(__name__)

_DTYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 6: "c8", 9: "c16", 12: "u2", 13: "u4"}
_DTYPES |= {14: "i8", 15: "u8"}
_TYPE_CODES = {np.dtype(dtype).name: code for code, dtype in _DTYPES.items()}
_SIZES = {"b": "bands", "h": "lines", "w": "samples"}
_FRAME_OFFSETS = ("major frame offsets", "minor frame offsets")
_STRUCTURE = (
    *_SIZES.values(),
    *_FRAME_OFFSETS,
    "header offset",
    "file type",
    "file compression",
    "data type",
    "interleave",
    "byte order",
)
_GRID_KEYS = ("map info", "projection info", "coordinate system string")
_PER_BAND = {
    "wavelength": "wavelengths",
    "fwhm": "fwhm",
    "bbl": "good_bands",
    "data gain values": "scales",
    "data offset values": "offsets",
}
_NODATA = "data ignore value"
_OFFSET_KEYS, _SCALE_KEYS = (_NODATA, "data offset values"), ("data gain values", DIVISOR_KEY)
_NAMED_WAVELENGTH = r"([0-9.]+(?:e[-+]?[0-9]+)?) *(nanometers|micrometers|nm|um)\b"


def open_source(path: Path, request: Request) -> Source:
    header_path = path if envi_names.is_header(path) else envi_names.find_header(path)
    if header_path is None:
        raise InputError(f"there is no ENVI header beside it; copy {path.stem}.hdr there")
    header = Header.read(header_path)
    data = envi_names.find_data_file(path) if path == header_path else path
    if "tif" in header.get("file type").lower():
        raise InputError(f"the header says that {data.name} is a TIFF; give it the extension .tif")
    if "library" in header.get("file type").lower():
        raise InputError("it is a spectral library, not an image; give a cube")
    if any(re.search("[1-9]", header.get(key)) for key in _FRAME_OFFSETS):
        raise InputError("its frames have offsets between them; convert it with gdal_translate")
    interleave = header.get("interleave", "bsq" if header.get_integer("bands") == 1 else "missing")
    layout = INTERLEAVES.get(interleave.partition(";")[0].strip("{} ").lower())
    if layout is None:
        raise InputError(f"the header's interleave is {interleave}; set it to bsq, bil or bip")
    shape, dtype = tuple(header.get_integer(_SIZES[axis]) for axis in layout), _parse_dtype(header)
    check_cube(shape, dtype)
    samples = RawArray(
        _open_data_file(data, header, request),
        header.get_integer("header offset", "0"),
        shape,
        dtype,
    )
    if samples.count_surplus_bytes() >= (samples.end - samples.offset) // header.get_integer(
        "lines"
    ):
        raise InputError(
            f"{data.name} has {samples.count_surplus_bytes():,} more bytes than the header "
            "describes; "
            "check its lines, samples, bands and data type"
        )
    return Source("envi", (data, header_path), samples, layout, parse_metadata(header))


def _parse_dtype(header: Header) -> np.dtype[Any]:
    code, order = header.get_integer("data type"), header.get_integer("byte order", "0")
    if code not in _DTYPES or order > 1:
        raise InputError(f"ENVI has no data type {code} of byte order {order}; check the header")
    return np.dtype(_DTYPES[code]).newbyteorder(">" if order else "<")


def _open_data_file(data: Path, header: Header, request: Request) -> IO[bytes]:
    if not header.get_integer("file compression", "0"):
        return request.exit_stack.enter_context(data.open("rb"))
    unpacked = request.exit_stack.enter_context(TemporaryFile(dir=request.temporary_directory))  # noqa: SIM115
    with gzip.open(data) as file:
        shutil.copyfileobj(file, unpacked)
    return unpacked


def parse_wavelengths(names: Iterable[str]) -> tuple[list[str], str | None]:
    """GDAL writes them into band names, as in "band 1 (418.24 Nanometers)"."""
    matches = [
        match for name in names if (match := re.search(_NAMED_WAVELENGTH, name, re.IGNORECASE))
    ]
    return [match[1] for match in matches], matches[0][2] if matches else None


def parse_metadata(header: Header) -> Metadata:
    header.check_braces((*_PER_BAND, *_GRID_KEYS, "band names"))
    bands = header.get_integer("bands")
    lists = {key: parse_numbers(header.get(key), bands) for key in _PER_BAND}
    for key, values in lists.items():
        if values is None and header.get(key).strip("{} \n"):
            message = f"the header's {key} is not a list of {bands} numbers"
            if key not in ("wavelength", "fwhm"):  # the others say what the samples mean
                raise InputError(f"{message}; correct it")
            logger.warning("Ignored: %s", message)
    parsed_keys = {*_STRUCTURE, *_GRID_KEYS, "wavelength units", _NODATA}
    parsed_keys |= {key for key, values in lists.items() if values is not None}
    names = split_list(sanitize_text(header.get("band names")))
    units = header.get("wavelength units")
    if has_names := len(names) == bands and any(names):
        parsed_keys.add("band names")
    elif any(names):
        logger.warning("Ignored: the header's band names are not a list of %d", bands)
    if lists["wavelength"] is None:
        named, named_units = parse_wavelengths(names)
        lists["wavelength"], units = parse_band_list(named, bands), units or named_units or ""
    nodata = parse_numbers(header.get(_NODATA).partition(";")[0], 1)
    if nodata is None and header.get(_NODATA).strip("{} ").lower() not in ("", "none"):
        raise InputError(f"the header's {_NODATA} is not one number; correct it")

    keys = {key: header.get(key) for key in _GRID_KEYS if header.get(key)}
    if "map info" in keys:
        keys["map info"] = normalize_map_info(keys["map info"])

    def load_grid() -> Grid:
        if not keys:
            return Grid()
        from fidnet_runtime.io.envi.grid import parse_grid_keys

        return parse_grid_keys(keys)

    return Metadata(
        **{field: lists[key] for key, field in _PER_BAND.items()},  # type: ignore[arg-type]
        wavelength_units=sanitize_text(units) or None,
        band_names=names if has_names else None,
        nodata=None if nodata is None else float(nodata[0]),
        grid=load_grid,
        other={
            sanitize_text(written): sanitize_text(value)
            for key, (written, value) in header.entries.items()
            if key not in parsed_keys
        },
    )


def check_target(target: Target) -> None:
    envi_names.check_header_is_free(
        *envi_names.name_output_files(target.path, target.source.path.suffix)
    )
    if target.dtype.name not in _TYPE_CODES:
        raise InputError(f"ENVI cannot hold {target.dtype.name}; choose another `dtype`")


def write_target(paths: list[Path], target: Target, blocks: Iterable[Array]) -> None:
    source = target.source
    original = source.samples if source.format == "envi" else None
    named = [
        suffix[1:] for suffix in target.path.suffixes[-2:] if suffix[1:].lower() in INTERLEAVES
    ]
    # An extension that merely repeats the source's says nothing about the interleave.
    if original is not None and (not named or f".{named[0]}" == source.path.suffix):
        interleave = next(name for name, layout in INTERLEAVES.items() if layout == source.layout)
    else:
        interleave = named[0].lower() if named else "bsq"
    is_big_endian = original is not None and original.dtype.str[0] == ">"
    dtype = target.dtype.newbyteorder(">" if is_big_endian else "<")
    layout = INTERLEAVES[interleave]
    with paths[0].open("wb") as file:
        if isinstance(original, RawArray):  # a header inside the data file
            original.file.seek(0)
            file.write(original.file.read(original.offset))
        offset = file.tell()
        write_blocks(RawArray(file, offset, target.get_shape(layout), dtype), layout, blocks)

    structure = {
        **dict(zip(_SIZES.values(), source.shape, strict=True)),
        "header offset": offset,
        "data type": _TYPE_CODES[dtype.name],
        "interleave": interleave,
        "byte order": int(is_big_endian),
        "file compression": None,
    }
    header = (
        Header().replace_keys(structure | _build_header_keys(target))
        if original is None
        else Header.read(source.files[1]).replace_keys(structure)
    )
    if source.has_sidecar:
        header = header.replace_keys(
            {key: text for key, text in _build_header_keys(target).items() if not header.get(key)}
        )
    if source.is_calibrated:
        header = header.replace_keys(
            dict.fromkeys(_OFFSET_KEYS + _SCALE_KEYS * (not source.keeps_scale))
        )
    if target.metadata.nodata is not None and not header.get(_NODATA):
        header = header.replace_keys({_NODATA: _format_number(target.metadata.nodata)})
    header.replace_keys(target.provenance).write(paths[1])


def _format_number(value: float) -> str:
    return repr(float(value)).removesuffix(".0")


def _build_header_keys(target: Target) -> dict[str, object]:
    metadata = target.metadata
    keys: dict[str, object] = {
        "file type": "ENVI Standard",
        "wavelength units": metadata.wavelength_units,
    }
    if (grid := metadata.grid()) != Grid():
        from fidnet_runtime.io.envi.grid import format_grid_keys

        keys |= format_grid_keys(grid, _GRID_KEYS)
        if grid.transform and "map info" not in keys:
            target.dropped.append("the sheared grid, which a GeoTIFF would keep")
    for key, field in _PER_BAND.items():
        if (values := getattr(metadata, field)) is not None:
            keys[key] = "{" + ", ".join(map(_format_number, values)) + "}"
    divisor = parse_band_list([metadata.other.get(DIVISOR_KEY, "")], 1)
    if (
        divisor is not None
        and metadata.scales is not None
        and np.allclose(metadata.scales * divisor, 1)
    ):
        del keys["data gain values"]  # or a reader would scale twice
    if metadata.band_names:
        keys["band names"] = (
            "{" + ", ".join(name.replace(",", " ") for name in metadata.band_names) + "}"
        )
    reserved_keys = {*_STRUCTURE, *keys, _NODATA}
    normalized_keys = {key: normalize_key(re.sub(r"[_=;{}]", " ", key)) for key in metadata.other}
    return keys | {
        key: value
        for key, value in metadata.other.items()
        if normalized_keys[key] not in reserved_keys
    }
