"""CF's grid mappings, translated by GDAL through a netCDF file that has no samples."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import numpy as np
import rasterio
import rasterio.shutil

from fidnet_runtime.io.envi.grid import as_options, read_dataset_grid
from fidnet_runtime.io.gdal_environment import open_dataset
from fidnet_runtime.io.metadata import Grid, to_text
from fidnet_runtime.io.source import Variable

_AXIS_ATTRIBUTES = ("units", "standard_name", "long_name", "axis")


def _encode_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value if np.asarray(value).dtype.kind in "iuf" else np.bytes_(to_text(value).encode())
        for key, value in attributes.items()
        if not key.startswith("_") and key not in ("CLASS", "NAME", "DIMENSION_LIST")
    }


def _convert_to_wkt(crs: str) -> str:
    """GDAL's general parser would also fetch a URL, so only codes and PROJ strings reach it."""
    if code := re.fullmatch(r"(\+init=)?epsg:([0-9]+)", crs.strip(), re.IGNORECASE):
        return str(rasterio.CRS.from_epsg(int(code[2])).to_wkt())
    return str(rasterio.CRS.from_proj4(crs).to_wkt()) if crs.startswith("+proj=") else crs


def read_grid(mapping: Mapping[str, Any], axes: Sequence[Variable]) -> Grid:
    """Return the grid from a grid mapping's attributes, and the column and row coordinates."""
    stated = tuple(map(float, to_text(mapping.get("GeoTransform", "")).split())) or None
    values = [axis.load() for axis in axes]
    has_axes = len(axes) == 2 and all(part.ndim == 1 and np.ptp(part) > 0 for part in values)
    with TemporaryDirectory() as directory, ExitStack() as exit_stack:
        with h5py.File(path := Path(directory, "grid.nc"), "w") as file:
            values = values if has_axes else [np.arange(2.0)] * 2
            image = file.create_dataset("image", (len(values[1]), len(values[0])), "u1")
            for index, name in enumerate("xy"):
                file[name] = values[index].astype(float)
                axis_attributes = axes[index].attributes if has_axes else {}
                file[name].attrs.update(
                    _encode_attributes(
                        {
                            key: axis_attributes[key]
                            for key in axis_attributes.keys() & _AXIS_ATTRIBUTES
                        }
                    )
                )
                file[name].attrs["axis"] = np.bytes_(name.upper())
                file[name].make_scale(name)
                image.dims[1 - index].attach_scale(file[name])
            if mapping:
                kept = {key: mapping[key] for key in mapping if key != "GeoTransform"}
                with suppress(KeyError, rasterio.errors.CRSError):  # such as "EPSG:32611"
                    kept["crs_wkt"] = _convert_to_wkt(to_text(kept["crs_wkt"]))
                file.create_dataset("crs", data=0).attrs.update(_encode_attributes(kept))
                image.attrs["grid_mapping"] = np.bytes_("crs")
        grid = read_dataset_grid(open_dataset(exit_stack, path, "netCDF"))
    if not (has_axes and grid.transform) or (stated and (stated[2] or stated[4])):
        return Grid(stated, grid.crs)
    left, across, _, top, _, down = grid.transform
    if (down < 0) != (values[1][-1] < values[1][0]):  # GDAL flips the rows, and the reader does not
        top, down = top + down * len(values[1]), -down
    return Grid((left, across, 0, top, 0, down), grid.crs)


def describe_grid(grid: Grid) -> tuple[dict[str, Any], ...]:
    """Return the attributes of the grid mapping, of the columns' coordinate, and of the rows'."""
    mapping: dict[str, Any] = {}
    axes = [{"standard_name": f"projection_{axis}_coordinate"} for axis in "xy"]
    if grid.crs:
        with TemporaryDirectory() as directory, rasterio.Env(GDAL_PAM_ENABLED=False):
            options = as_options(Grid((10, 1, 0, 10, 0, -1), grid.crs))
            with rasterio.open("", "w+", "MEM", 2, 2, 1, dtype="uint8", **options) as dataset:
                rasterio.shutil.copy(dataset, Path(directory, "grid.nc"), "netCDF", format="NC4")
            with h5py.File(Path(directory, "grid.nc")) as file:
                image = file["Band1"]
                mapping = _encode_attributes(
                    file[to_text(image.attrs.get("grid_mapping", "/"))].attrs
                )
                axis_attributes = [dict(image.dims[axis][0].attrs) for axis in (1, 0)]
        axes = [
            {key: axis[key] for key in axis.keys() & _AXIS_ATTRIBUTES} for axis in axis_attributes
        ]
        mapping.pop("GeoTransform", None)
        mapping["crs_wkt"] = mapping["spatial_ref"] = grid.crs
    if grid.transform:
        mapping["GeoTransform"] = " ".join(repr(float(number)) for number in grid.transform)
    return mapping, *axes
