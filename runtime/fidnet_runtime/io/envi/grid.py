"""ENVI's georeferencing keys, translated by GDAL through a file of one pixel."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import rasterio

from fidnet_runtime.io.envi.header import Header
from fidnet_runtime.io.gdal_environment import open_dataset
from fidnet_runtime.io.metadata import Grid

_ONE_PIXEL = {"samples": 1, "lines": 1, "bands": 1, "data type": 1, "interleave": "bsq"}


def read_dataset_grid(dataset: rasterio.DatasetReader) -> Grid:
    transform = None if dataset.transform.is_identity else dataset.transform.to_gdal()
    return Grid(transform, dataset.crs.to_wkt() if dataset.crs else None)


def as_options(grid: Grid) -> dict[str, object]:
    """Return the grid as keyword arguments of `rasterio.open`."""
    transform = rasterio.Affine.from_gdal(*grid.transform) if grid.transform else None
    return {"transform": transform, "crs": grid.crs}


def parse_grid_keys(keys: Mapping[str, str], epsg: str | None = None) -> Grid:
    with TemporaryDirectory() as directory, ExitStack() as exit_stack:
        Header().replace_keys({**_ONE_PIXEL, **keys}).write(Path(directory, "pixel.hdr"))
        Path(directory, "pixel.img").write_bytes(bytes(2))
        grid = read_dataset_grid(open_dataset(exit_stack, Path(directory, "pixel.img"), "ENVI"))
    return Grid(grid.transform, rasterio.CRS.from_epsg(int(float(epsg))).to_wkt()) if epsg else grid


def format_grid_keys(grid: Grid, requested: tuple[str, ...]) -> dict[str, str]:
    with TemporaryDirectory() as directory, ExitStack() as exit_stack:
        options: dict[str, Any] = {"width": 1, "height": 1, "count": 1, **as_options(grid)}
        path = Path(directory, "pixel.img")
        open_dataset(exit_stack, path, "ENVI", "w", dtype="uint8", **options).close()
        header = Header.read(Path(directory, "pixel.hdr"))
    keys = {key: header.get(key) for key in requested if header.get(key)}
    kept = parse_grid_keys(keys).transform
    if grid.transform and not (
        kept and np.allclose(kept, grid.transform, 1e-9, 1e-6 * math.hypot(*grid.transform[1:3]))
    ):
        keys.pop("map info", None)
    return keys
