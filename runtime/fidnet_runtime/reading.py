"""Reads a whole cube from any of the supported files."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from fidnet_runtime.core.arrays import DEFAULT_LAYOUT, Array, choose_float_dtype, to_layout
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.core.nodata import find_nodata
from fidnet_runtime.io import open_cube
from fidnet_runtime.io.masking import NodataMasker
from fidnet_runtime.io.metadata import Grid, Metadata


@dataclass(frozen=True)
class Cube:
    """A cube and what its file says about it.

    Attributes:
        values: a masked array of (rows, columns, bands) samples, in the type that the file stores.
            No-data samples and bad bands are masked.
        metadata: all that is known, such as the `fwhm`, `band_names`, `scales` and `offsets`.
    """

    values: Array
    metadata: Metadata

    @property
    def wavelengths(self) -> Array | None:
        """The centre of each band, in `metadata.wavelength_units`."""
        return self.metadata.wavelengths

    @property
    def bad_bands(self) -> list[int]:
        """The bands that the file flags as unusable, counted from 0."""
        return self.metadata.bad_bands

    @property
    def grid(self) -> Grid:
        """The `transform`, as GDAL's six numbers, and the `crs` as WKT. Either may be None."""
        return self.metadata.grid()


def read_cube(
    path: str | PathLike[str],
    *,
    variable: str | None = None,
    layout: str | None = None,
    nodata: float | None = None,
    rows: slice | None = None,
) -> Cube:
    """Read a cube file into memory, with its no-data samples masked.

    Args:
        variable: the cube's name in a file that holds several.
        layout: the axis order of files that store a bare array.
        nodata: a value that marks no-data samples, besides any that the file declares.
        rows: read only these rows.
    """
    with open_cube(Path(path), variable, layout) as source:
        top, bottom, step = (rows or slice(None)).indices(source.shape[1])
        if step != 1 or top >= bottom:
            raise InputError(
                f"`rows` must be consecutive, and within the {source.shape[1]} rows of {path}"
            )
        values = np.ma.asarray(NodataMasker(source, nodata).read(slice(top, bottom)))
    if values.dtype.kind != "u":
        floats = values.data.astype(choose_float_dtype(values.dtype), copy=False)
        values[find_nodata(floats)] = np.ma.masked
    return Cube(to_layout(values, DEFAULT_LAYOUT), source.metadata)
