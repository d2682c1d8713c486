"""The packed data file: every scene at every scale, chunked so that a patch is a quick read.

Patches overlap and come in eight orientations, so storing the scenes is several times smaller
than storing the patches, and lets one file serve any patch size.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from fidnet.data.materials import Materials, load_installed_materials
from fidnet.data.scenes import Scene
from fidnet_runtime import InputError
from fidnet_runtime.training_api import Array, Float32Array, write_atomically

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
_VERSION_KEY = "fidnet_pack_version"
_MATERIALS = "materials"
REDUCTIONS = (1, 2, 4)
# Rounding to this many levels leaves 77 dB, far below the faintest training noise, and saves space.
_LEVELS = 2**11 - 1
_CHUNK_SIDE = 32


@dataclass(frozen=True)
class PackedScale:
    """One scene at one scale.

    `key` names its data set, and `nodata_mask` marks the pixels with any no-data sample.
    """

    scene: str
    reduction: int
    key: str
    shape: tuple[int, int, int]
    nodata_mask: Array
    has_noisy: bool


def write_pack(
    path: Path,
    scenes: Iterable[Scene],
    materials: Materials | None = None,
    needs_scenes: bool = True,
) -> None:
    with write_atomically(path) as temporary_path, h5py.File(temporary_path, "w") as file:
        file.attrs[_VERSION_KEY] = FORMAT_VERSION
        for index, scene in enumerate(scenes):
            logger.info("Packing %s: %d bands of %d x %d", scene.name, *scene.cube.shape)
            group = file.create_group(f"{index:06}")
            group.attrs["name"] = scene.name
            # Blanked bands would teach the network that bands are often flat.
            varying = np.nanmax(scene.cube, axis=(1, 2)) > np.nanmin(scene.cube, axis=(1, 2))
            cube = scene.cube[bands := varying if varying.any() else slice(None)]
            if scene.noisy is not None:  # averaging pixels would change its noise
                _write_scale(
                    scale := group.create_group("1"),
                    np.where(np.isnan(scene.noisy[bands]), np.nan, cube),
                )
                scale.create_dataset("noisy", data=scene.noisy[bands], chunks=scale["cube"].chunks)
                continue
            for reduction in REDUCTIONS:
                if min(cube.shape[1:]) >= reduction:
                    _write_scale(
                        group.create_group(str(reduction)), _downsample_cube(cube, reduction)
                    )
        if not len(file) and needs_scenes:
            raise InputError("found no cube to train on; check --data and the files named above")
        if materials:
            group = file.create_group(_MATERIALS)
            group["spectra"] = materials.spectra
            for index, picture in enumerate(materials.photographs):
                group.create_dataset(f"photographs/{index:03}", data=picture, compression="gzip")


def read_materials(path: Path) -> Materials:
    """Return the pack's materials, or the installed ones if it has none."""
    with h5py.File(path) as file:
        if _MATERIALS not in file:
            return load_installed_materials()
        pictures = [picture[()] for picture in file[_MATERIALS]["photographs"].values()]
        return Materials(pictures, file[_MATERIALS]["spectra"][()])


def _downsample_cube(cube: Float32Array, factor: int) -> Float32Array:
    bands, rows, columns = len(cube), cube.shape[1] // factor, cube.shape[2] // factor
    blocks = cube[:, : rows * factor, : columns * factor].reshape(bands, rows, factor, -1, factor)
    means: Float32Array = blocks.mean(axis=(2, 4))
    return means


def _write_scale(group: h5py.Group, cube: Float32Array) -> None:
    levels = np.rint(np.nan_to_num(cube) * _LEVELS).astype(np.uint16)
    chunks = tuple(min(size, _CHUNK_SIDE) for size in cube.shape)
    group.create_dataset("cube", data=levels, chunks=chunks, shuffle=True, compression="gzip")
    group.create_dataset("holes", data=np.isnan(cube).any(axis=0), compression="gzip")


def is_pack(path: Path) -> bool:
    if not (path.is_file() and h5py.is_hdf5(path)):
        return False
    with h5py.File(path) as file:
        return _VERSION_KEY in file.attrs


def list_scales(path: Path) -> list[PackedScale]:
    with h5py.File(path) as file:
        if file.attrs[_VERSION_KEY] > FORMAT_VERSION:
            raise InputError(f"{path} was packed by a later release; upgrade fidnet")
        return [
            PackedScale(
                scene.attrs["name"],
                int(reduction),
                scale["cube"].name,
                scale["cube"].shape,
                scale["holes"][()],
                "noisy" in scale,
            )
            for key, scene in file.items()
            if key != _MATERIALS
            for reduction, scale in scene.items()
        ]


def read_window(file: h5py.File, key: str, window: tuple[slice, ...]) -> Float32Array:
    values: Float32Array = file[key][window].astype(np.float32) / _LEVELS
    return values


def read_noisy_window(file: h5py.File, key: str, window: tuple[slice, ...]) -> Float32Array:
    """Return the real exposure of what `read_window` returns."""
    values: Float32Array = file[key].parent["noisy"][window]
    return values
