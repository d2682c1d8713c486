"""Matches headers with data files. Extensions match in any case."""

import re
from pathlib import Path

from fidnet_runtime.core.errors import InputError

INTERLEAVES = {"bsq": "bhw", "bil": "hbw", "bip": "hwb"}
PDS_LABEL_SUFFIXES = (".lbl", ".xml")
DATA_SUFFIXES = (
    "",
    ".img",
    ".dat",
    ".raw",
    ".bin",
    ".hyspex",
    *(f".{name}" for name in INTERLEAVES),
)


def is_header(path: Path) -> bool:
    return path.suffix.lower() == ".hdr"


def _find_siblings(path: Path, stem: str, suffixes: tuple[str, ...]) -> list[Path]:
    names = (stem + spelling for suffix in suffixes for spelling in (suffix, suffix.upper()))
    matches: list[Path] = []
    for candidate in map(path.with_name, names):
        if candidate.is_file() and not any(map(candidate.samefile, matches)):
            matches.append(candidate)
    return matches


def find_header(data: Path) -> Path | None:
    """Return a data file's header, trying scene.img.hdr and then scene.hdr, as GDAL does."""
    return next(
        iter(
            _find_siblings(data, data.name, (".hdr",)) + _find_siblings(data, data.stem, (".hdr",))
        ),
        None,
    )


def list_descriptions(data: Path) -> list[Path]:
    """Return the headers, labels and auxiliary files that describe `data`."""
    suffixes = (".hdr", ".aux.xml", *PDS_LABEL_SUFFIXES)
    return [
        path for stem in (data.name, data.stem) for path in _find_siblings(data, stem, suffixes)
    ]


def find_pds_label(path: Path) -> Path | None:
    """Return the PDS label that describes `path`. It may be `path` itself."""
    for candidate in (*_find_siblings(path, path.stem, PDS_LABEL_SUFFIXES), path):
        with candidate.open("rb") as file:
            if re.search(rb"PDS_VERSION_ID|ODL_VERSION_ID|pds\.nasa\.gov/pds4", file.read(1024)):
                return candidate
    return None


def find_data_file(header: Path) -> Path:
    matches = [
        path
        for path in _find_siblings(header, header.stem, DATA_SUFFIXES)
        if header.samefile((find_header(path) if is_header(header) else header) or path)
    ]
    if not matches:
        raise InputError("there is no data file beside this header; copy it there, or name it")
    if len(matches) > 1:
        raise InputError(
            f"it could describe {' or '.join(path.name for path in matches)}; name one"
        )
    return matches[0]


def check_header_is_free(data: Path, header: Path) -> None:
    """Raise InputError if `header` belongs to a data file other than `data`."""
    for other in _find_siblings(header, header.stem, DATA_SUFFIXES) if header.exists() else ():
        if not (data.exists() and other.samefile(data)):
            raise InputError(f"{header} belongs to {other.name}; choose another name")


def name_output_files(path: Path, source_suffix: str) -> list[Path]:
    """Return the data file and the header for an output of either name."""
    if not is_header(path):
        # A dot in a name without an extension must not cut the name short.
        has_data_suffix = path.suffix.lower() in DATA_SUFFIXES
        header = path.with_name((path.stem if has_data_suffix else path.name) + ".hdr")
        return [path, (find_header(path) if has_data_suffix else None) or header]
    if existing := _find_siblings(path, path.stem, DATA_SUFFIXES):
        return [existing[0], path]
    has_suffix = Path(path.stem).suffix.lower() in DATA_SUFFIXES[1:]
    suffix = source_suffix if source_suffix.lower() in DATA_SUFFIXES else ".img"
    return [path.with_name(path.stem + ("" if has_suffix else suffix)), path]
