"""Finding clean scenes and reading them as (bands, rows, columns) in 0 to 1."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fidnet_runtime import InputError
from fidnet_runtime.training_api import (
    DEFAULT_LAYOUT,
    Array,
    Float32Array,
    NodataMasker,
    check_axis_order,
    check_size,
    is_store,
    open_cube,
    require_extra,
    summarize_error,
    to_float_with_nan,
)

logger = logging.getLogger(__name__)

_MIN_BAND_FILE_COUNT = 2
_TIFF_SUFFIXES = (".tif", ".tiff")


@dataclass(frozen=True)
class ReadOptions:
    """How to read every scene. `crop` is the side of the centre square to keep; 0 keeps all.

    `variable` names the clean cube, and also the others unless they have names of their own.
    """

    variable: str | None = None
    layout: str | None = None
    nodata: float | None = None
    crop: int = 0
    noisy_variable: str | None = None
    denoised_variable: str | None = None


@dataclass(frozen=True)
class Scene:
    """No-data samples are NaN.

    `noisy` is a real exposure of `cube`, and `denoised` a tool's output.
    """

    name: str
    cube: Float32Array
    noisy: Float32Array | None = None
    denoised: Float32Array | None = None


def find_sources(path: Path) -> Iterator[tuple[str, Path]]:
    """Yield the name and the path of each candidate scene at or under `path`."""
    if not _has_scenes(path):
        yield path.absolute().name, path
        return
    for source in _iterate_sources(path):
        yield source.relative_to(path).as_posix(), source


def read_scenes(paths: Iterable[Path], reading: ReadOptions) -> Iterator[Scene]:
    """Read every scene at or under `paths`. In a directory, other files are logged and skipped."""
    for path in paths:
        for name, source in find_sources(path):
            try:
                yield Scene(name, read_scene(source, reading))
            except InputError as error:
                if source == path:
                    raise
                logger.warning("Skipped: %s", error)


def read_values(path: Path, reading: ReadOptions) -> Array:
    """Return cropped (bands, rows, columns) floats in the file's unit, with NaN for no data."""
    if _is_lmdb(path):
        raise InputError(
            f"{path} is an LMDB database of patches; give the cubes that it was made of"
        )
    if path.is_dir() and not is_store(path):
        values = _read_bands(path)
    else:
        # A directory may mix bare arrays with files that state their layout.
        layout = None if reading.layout == DEFAULT_LAYOUT else reading.layout
        with open_cube(path, reading.variable, layout) as source:
            check_size(source.shape)
            if not reading.layout:
                check_axis_order(source)
            values = NodataMasker(source, None).read(slice(0, source.shape[1]))
    cube = np.ascontiguousarray(to_float_with_nan(_crop_center(values, reading.crop)))
    if reading.nodata is not None:
        cube[cube == reading.nodata] = np.nan
    return cube


def read_scene(path: Path, reading: ReadOptions) -> Float32Array:
    """Return the scene, cropped and then scaled by one minimum and maximum, as is standard."""
    cube = read_values(path, reading)
    cube = cube[~np.isnan(cube).all(axis=(1, 2))]
    low, high = (np.nanmin(cube), np.nanmax(cube)) if cube.size else (0, 0)
    if low == high:
        raise InputError(f"{path} holds no two different values; use a real scene")
    cube -= low
    cube /= high - low
    return np.asarray(cube, np.float32)


def _crop_center(cube: Array, side: int) -> Array:
    if not side:
        return cube
    top, left = (max(0, size - side) // 2 for size in cube.shape[1:])
    return cube[:, top : top + side, left : left + side]


def _is_lmdb(path: Path) -> bool:
    return (path / "data.mdb").is_file() or path.suffix == ".mdb"


def _has_scenes(path: Path) -> bool:
    return path.is_dir() and not (is_store(path) or _is_lmdb(path) or _list_band_files(path))


def _iterate_sources(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.glob("[!.]*")):
        if _has_scenes(path):
            yield from _iterate_sources(path)
        elif path.suffix.lower() != ".hdr":  # its data file is listed instead
            yield path


def _list_band_files(directory: Path) -> list[Path]:
    """Return the one-band images of a CAVE-style scene, in band order, or an empty list."""
    entries = list(directory.glob("[!.]*"))
    numbered = sorted(
        (match[1], int(match[2]), path)
        for path in entries
        if (match := re.fullmatch(r"(.*?)(\d+)(?:nm)?\.(png|bmp|tiff?)", path.name, re.IGNORECASE))
    )
    # Numbered previews beside cube files do not make the directory a scene.
    is_scene = len(numbered) >= max(_MIN_BAND_FILE_COUNT, len(entries) // 2 + 1)
    one_series = len({prefix for prefix, _, _ in numbered}) == 1
    paths = [path for _, _, path in numbered]
    return paths if is_scene and one_series and _is_band_file(paths[0]) else []


def _is_band_file(path: Path) -> bool:
    """Numbered TIFF files may also be a cube each."""
    if path.suffix.lower() not in _TIFF_SUFFIXES:
        return True
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            return len(file.series[0].shape) == 2
    except (tifffile.TiffFileError, IndexError):  # it is then named as an unreadable cube
        return False


def _read_bands(directory: Path) -> Array:
    require_extra("train", "PIL")
    from PIL import Image

    bands = []
    for path in _list_band_files(directory):
        if path.suffix.lower() in _TIFF_SUFFIXES:
            bands.append(read_values(path, ReadOptions())[0])
            continue
        try:
            with Image.open(path) as image:
                # One CAVE scene stores its grey bands as RGBA.
                bands.append(np.asarray(image.convert("F")))
        except OSError as error:
            raise InputError(
                f"{path} is unreadable ({summarize_error(error)}); copy it again"
            ) from error
    if len({band.shape for band in bands}) > 1:
        raise InputError(f"the bands in {directory} differ in size; keep one scene in a directory")
    return np.stack(bands)
