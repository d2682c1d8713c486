"""Sensor products, whose metadata follow conventions of their own."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.io.metadata import DIVISOR_KEY, Grid, Metadata, parse_band_list, to_text

_FULL_SCALE = 65535


@dataclass(frozen=True)
class Product:
    """A row of the table below.

    Attributes:
        cubes: a pattern for the path of each array. Several are denoised as one cube.
        layout: their axis order, if it is always the same.
        describe: takes one open array and what any such container says of it, and completes that.
    """

    cubes: tuple[str, ...]
    layout: str | None
    describe: Callable[[Any, Metadata], Metadata] = lambda _, metadata: metadata
    is_descending: bool = False


def _attach_crs(transform: tuple[float, ...], epsg: Any) -> Grid:
    import rasterio

    return Grid(transform, rasterio.CRS.from_epsg(int(float(to_text(epsg)))).to_wkt())


def _describe_prisma(cube: Any, metadata: Metadata) -> Metadata:
    attributes, (rows, bands, columns) = cube.file.attrs, cube.shape
    sensor = cube.name.rpartition("/")[2].partition("_")[0].capitalize()
    wavelengths = parse_band_list(attributes.get(f"List_Cw_{sensor}"), bands)
    flags = parse_band_list(attributes.get(f"List_Cw_{sensor}_Flags", np.ones(bands)), bands)
    if f"L2Scale{sensor}Max" in attributes:
        offset = float(attributes[f"L2Scale{sensor}Min"])
        scale = (float(attributes[f"L2Scale{sensor}Max"]) - offset) / _FULL_SCALE
    else:
        scale = 1 / float(attributes.get(f"ScaleFactor_{sensor}", 1))
        offset = -float(attributes.get(f"Offset_{sensor}", 0))
    metadata = replace(
        metadata,
        wavelengths=wavelengths,
        wavelength_units="Nanometers",
        fwhm=parse_band_list(attributes.get(f"List_Fwhm_{sensor}"), bands),
        good_bands=None
        if wavelengths is None or flags is None
        else 1.0 * (wavelengths * flags > 0),
        scales=np.full(bands, scale),
        offsets=np.full(bands, offset),
    )
    if "L2D" not in cube.name or "Epsg_Code" not in attributes:
        return metadata
    left, top, right, bottom = (
        float(attributes[f"Product_{corner}corner_{axis}"])
        for corner in ("UL", "LR")
        for axis in ("easting", "northing")
    )
    across, down = (right - left) / max(columns - 1, 1), (bottom - top) / max(rows - 1, 1)
    transform = (left - across / 2, across, 0, top - down / 2, 0, down)  # corners are centres
    return replace(
        metadata, nodata=0, grid=partial(_attach_crs, transform, attributes["Epsg_Code"])
    )


def _describe_tanager(cube: Any, metadata: Metadata) -> Metadata:
    """Add the grid from HDF-EOS's structural metadata. A swath has none."""
    structure = cube.file.get("HDFEOS INFORMATION/StructMetadata.0")
    epsg = cube.parent.parent.attrs.get("epsg_code")
    corners = re.search(
        r"UpperLeftPointMtrs=\((.+?),(.+?)\)\s*LowerRightMtrs=\((.+?),(.+?)\)",
        "" if structure is None else to_text(structure[()]),
    )
    if "/GRIDS/" not in cube.name or epsg is None or not corners:
        return metadata
    left, top, right, bottom = map(float, corners.groups())
    transform = (left, (right - left) / cube.shape[2], 0, top, 0, (bottom - top) / cube.shape[1])
    return replace(metadata, grid=partial(_attach_crs, transform, epsg))


def _describe_neon(cube: Any, metadata: Metadata) -> Metadata:
    windows = [value for key, value in cube.parent.attrs.items() if key.startswith("Band_Window_")]
    if windows and metadata.wavelengths is not None:
        in_water_band = [
            (metadata.wavelengths >= low) & (metadata.wavelengths <= high)
            for low, high in np.array(windows, float)
        ]
        metadata = replace(metadata, good_bands=1.0 - np.any(in_water_band, axis=0))
    if divisor := metadata.other.get("Scale_Factor"):
        other = {key: text for key, text in metadata.other.items() if key != "Scale_Factor"}
        other[DIVISOR_KEY] = divisor
        metadata = replace(metadata, scales=np.full(cube.shape[2], 1 / float(divisor)), other=other)
    system = cube.parent.get("Metadata/Coordinate_System", {})
    if "Map_Info" not in system:
        return metadata
    keys = {"map info": "{" + to_text(system["Map_Info"][()]).strip("{}") + "}"}
    epsg = to_text(system["EPSG Code"][()]) if "EPSG Code" in system else None

    def load_grid() -> Grid:
        from fidnet_runtime.io.envi.grid import parse_grid_keys

        return parse_grid_keys(keys, epsg)

    return replace(metadata, grid=load_grid)


def _describe_pace_level_1(cube: Any, metadata: Metadata) -> Metadata:
    name = f"sensor_band_parameters/{cube.name.rpartition('_')[2]}_wavelength"
    wavelengths = parse_band_list(cube.file.get(name), cube.shape[0])
    return replace(metadata, wavelengths=wavelengths, wavelength_units="Nanometers")


def _describe_hyperspy(cube: Any, metadata: Metadata) -> Metadata:
    axis = cube.parent.get(f"axis-{_find_hyperspy_band_axis(cube)}")
    if axis is None:
        return metadata
    attributes, count = axis.attrs, cube.shape[_find_hyperspy_band_axis(cube)]
    regular = attributes.get("offset", 0) + attributes.get("scale", 1) * np.arange(count)
    units = to_text(attributes.get("units", "_None_"))
    return replace(
        metadata,
        wavelengths=parse_band_list(axis.get("axis", regular), count),
        wavelength_units=None if units in ("_None_", "<undefined>") else units,
    )


def _find_hyperspy_band_axis(cube: Any) -> int:
    """Return the signal's axis or, in a stack of images, the one along which they are stacked."""
    axes = [cube.parent.get(f"axis-{axis}") for axis in range(cube.ndim)]
    navigates = [axis is not None and bool(axis.attrs.get("navigate")) for axis in axes]
    return navigates.index(True) if sum(navigates) == 1 and cube.ndim == 3 else cube.ndim - 1


def name_hyperspy_axes(cube: Any) -> tuple[str, ...]:
    """Names for the axes of a HyperSpy signal, and none for any other array."""
    if "axis-0" not in cube.parent:
        return ()
    return tuple(
        "band" if axis == _find_hyperspy_band_axis(cube) else "" for axis in range(cube.ndim)
    )


_PRISMA = "HDFEOS/SWATHS/PRS_L..?_HCO/Data Fields/{}_Cube"
PRODUCTS = {
    "PRISMA": Product(
        (_PRISMA.format("VNIR"), _PRISMA.format("SWIR")), "hbw", _describe_prisma, True
    ),
    "Tanager": Product(
        ("HDFEOS/(GRIDS|SWATHS)/HYP/Data Fields/(surface_reflectance|toa_radiance)",),
        "bhw",
        _describe_tanager,
    ),
    "NEON": Product((".*/Reflectance/Reflectance_Data",), "hwb", _describe_neon),
    "PACE level 1": Product(
        tuple(f"observation_data/rhot_{part}" for part in ("blue", "red", "SWIR")),
        "bhw",
        _describe_pace_level_1,
    ),
    "PACE level 2": Product(("geophysical_data/(Rrs|rhos)",), None),
    "HyperSpy": Product(("Experiments/[^/]+/data",), None, _describe_hyperspy),
}


def find_product(paths: Mapping[str, Any], requested: str | None) -> tuple[Product, list[str]]:
    """Return the product that these arrays make, and its cube's paths.

    `requested` may name one of them.
    """
    for product in PRODUCTS.values():
        matches_by_pattern = [
            [path for path in paths if re.fullmatch(pattern, path)] for pattern in product.cubes
        ]
        if requested is None and all(len(matches) == 1 for matches in matches_by_pattern):
            return product, [matches[0] for matches in matches_by_pattern]
        if requested is not None and any(requested in matches for matches in matches_by_pattern):
            return product, [requested]
    return Product((), None), [] if requested is None else [requested]


def join_metadata(parts: list[Metadata], is_descending: bool) -> Metadata:
    """Return the metadata of arrays that are joined along their bands."""

    def concatenate_field(field: str) -> Array | None:
        values = [getattr(part, field) for part in parts]
        if any(value is None for value in values):
            return None
        return np.concatenate([value[:: -1 if is_descending else 1] for value in values])

    fields = ("wavelengths", "fwhm", "good_bands", "scales", "offsets")
    return replace(parts[0], **{field: concatenate_field(field) for field in fields})  # type: ignore[arg-type]
