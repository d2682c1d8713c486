"""Images of NASA's Planetary Data System, versions 3 and 4, which GDAL reads."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.io.envi.names import find_pds_label
from fidnet_runtime.io.gdal import RasterBands, read_metadata
from fidnet_runtime.io.gdal_environment import open_dataset
from fidnet_runtime.io.source import Request, Source, Target

CRISM_NODATA = 65535.0  # its labels do not declare it
MAX_LABEL_BYTES = 10_000_000


def open_source(path: Path, request: Request) -> Source:
    if (label := find_pds_label(path)) is None:
        raise InputError("it is not a PDS label; give the label or the image of a cube")
    with label.open("rb") as file:
        label_text = file.read(MAX_LABEL_BYTES).upper()
    # GDAL would open the named file with any driver, even one that contacts other hosts.
    if b"COMPRESSED_FILE" in label_text:
        raise InputError("it is a compressed PDS product; convert it with gdal_translate")
    driver = "PDS4" if label.suffix.lower() == ".xml" else "PDS"
    dataset = open_dataset(request.exit_stack, label, driver)
    metadata = read_metadata(dataset)
    if "CRISM" in metadata.other.get("INSTRUMENT_ID", ""):
        metadata = replace(metadata, nodata=CRISM_NODATA)
    named_files = (
        file for file in label.parent.iterdir() if os.fsencode(file.name).upper() in label_text
    )
    other_files = sorted(
        {label, *filter(Path.is_file, [*named_files, Path(f"{label}.aux.xml")])} - {path}
    )
    return Source("pds", (path, *other_files), RasterBands(dataset), "bhw", metadata)


def check_target(target: Target) -> None:
    raise InputError("PDS products are only read; write .hdr or .tif")


def write_target(paths: list[Path], target: Target, blocks: Iterable[Array]) -> None:
    check_target(target)
