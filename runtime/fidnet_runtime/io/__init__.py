"""Cube files. The extension picks the format, whose libraries load only when it is used."""

import errno
import importlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol, cast

from fidnet_runtime.core.arrays import Array, check_layout
from fidnet_runtime.core.atomic import PendingOutputs, is_store, remove_partial_files
from fidnet_runtime.core.errors import FIDNetError, InputError, summarize_error
from fidnet_runtime.io.envi import names as envi_names
from fidnet_runtime.io.losses import list_dropped_metadata
from fidnet_runtime.io.sidecars import read_sidecars
from fidnet_runtime.io.source import Request, Source, Target

__all__ = [
    "Source",
    "Target",
    "check_target",
    "keeps_format",
    "list_output_files",
    "open_cube",
    "translate_read_errors",
    "write_cube",
]

_MODULES = {
    **{".npy": "npy", ".npz": "npz", ".mat": "mat", ".tif": "geotiff", ".tiff": "geotiff"},
    **dict.fromkeys((".h5", ".hdf5", ".he5", ".nc", ".nc4", ".hspy", ".nxs"), "hdf5.cube"),
    ".zarr": "zarr",
    **dict.fromkeys(envi_names.PDS_LABEL_SUFFIXES, "pds"),
    **dict.fromkeys((".hdr", *envi_names.DATA_SUFFIXES), "envi.cube"),
}
_CONTAINERS = ("npz", "mat", "hdf5.cube", "zarr")
_GDAL_SIDECARS = (".aux.xml", ".ovr", ".msk")
_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Format(Protocol):
    def open_source(self, path: Path, request: Request) -> Source: ...

    def check_target(self, target: Target) -> None: ...

    def write_target(self, paths: list[Path], target: Target, blocks: Iterable[Array]) -> None: ...


def _get_format_name(path: Path, may_be_envi: bool) -> str:
    """Return the module for a path's extension. An ENVI data file can have any extension."""
    if name := _MODULES.get(path.suffix.lower(), "envi.cube" if may_be_envi else None):
        return name
    raise InputError(
        f"{path} has an unknown extension; use one of {', '.join(filter(None, _MODULES))}"
    )


def _detect_input_format(path: Path) -> str:
    if path.is_dir():
        return "zarr"
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device; give a file, or use fidnet stream")
    has_header = envi_names.find_header(path) is not None
    may_be_raw = _MODULES.get(path.suffix.lower(), "envi.cube") == "envi.cube"
    if may_be_raw and not has_header and envi_names.find_pds_label(path):
        return "pds"
    return _get_format_name(path, has_header)


def _import_format(name: str) -> _Format:
    return cast(_Format, importlib.import_module(f"{__name__}.{name}"))


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Raise any failure to read `path` as an InputError that names it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (PermissionError, MemoryError, FIDNetError):
        raise
    except Exception as error:  # the libraries fail on corrupt files in too many ways to list
        if isinstance(error, OSError) and error.errno in _DISK_FULL_ERRORS:
            raise
        raise InputError(
            f"{path} is cut off or not a {path.suffix or 'cube'} file "
            f"({summarize_error(error.__cause__ or error)}); copy or save it again"
        ) from error


@contextmanager
def open_cube(
    path: Path,
    variable: str | None = None,
    layout: str | None = None,
    temporary_directory: Path | None = None,
) -> Iterator[Source]:
    """Yield the open file. `layout` is for formats that store a bare array.

    Some formats are unpacked into `temporary_directory` first.
    """
    if path.is_dir() and not is_store(path):
        raise InputError(f"{path} is a directory, and no Zarr store; name the files in it")
    if not path.exists():
        raise InputError(f"there is no file at {path}; check the path")
    if layout is not None:
        check_layout(layout)
    name = _detect_input_format(path)
    with ExitStack() as exit_stack:
        with translate_read_errors(path):
            if variable is not None and name not in _CONTAINERS:
                raise InputError("it holds one unnamed cube; drop `variable`")
            source = _import_format(name).open_source(
                path, Request(variable, layout, temporary_directory, exit_stack)
            )
            source = read_sidecars(source)
        yield source


def _detect_output_format(path: Path, source: Path) -> str:
    return _get_format_name(path, may_be_envi=path.suffix == source.suffix)


def keeps_format(path: Path, source: Source) -> bool:
    """Return whether an output at `path` is a copy of `source`, with another cube."""
    return source.is_copied_to(path, _detect_output_format(path, source.path).removesuffix(".cube"))


def list_output_files(path: Path, source: Path) -> list[Path]:
    """Return the files that writing `path` creates, in the order in which they appear."""
    is_envi = _detect_output_format(path, source) == "envi.cube"
    return envi_names.name_output_files(path, source.suffix) if is_envi else [path]


def check_target(target: Target) -> None:
    """Raise InputError if the target's format cannot hold the result."""
    name = _detect_output_format(target.path, target.source.path)
    _import_format(name).check_target(target)
    target.dropped[:] = list_dropped_metadata(target, name.removesuffix(".cube"))


def write_cube(target: Target, blocks: Iterable[Array], outputs: PendingOutputs) -> None:
    """Write (bands, rows, columns) blocks of the target's type, as one of `outputs`."""
    files = list_output_files(target.path, target.source.path)
    remove_partial_files(target.path.parent, files[0])
    with outputs.stage(files, _GDAL_SIDECARS) as temporary_paths:
        module = _import_format(_detect_output_format(target.path, target.source.path))
        try:
            module.write_target(temporary_paths, target, blocks)
        except (OSError, RuntimeError) as error:  # h5py raises the second on a full disk
            cause = summarize_error(error.__cause__ or error)
            raise OSError(
                f"{target.path} could not be written ({cause}); check the free space"
            ) from error
