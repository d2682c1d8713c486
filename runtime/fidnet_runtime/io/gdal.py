"""The samples and the metadata of a raster that GDAL opens, through rasterio."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.io.envi.cube import parse_wavelengths
from fidnet_runtime.io.envi.grid import read_dataset_grid
from fidnet_runtime.io.envi.header import normalize_key
from fidnet_runtime.io.gdal_environment import open_dataset
from fidnet_runtime.io.metadata import Metadata, parse_band_list, split_list

_PARSED_KEYS = ("wavelength", "wavelength units", "fwhm", "bbl", "area or point")


@dataclass(frozen=True)
class RasterBands:
    dataset: rasterio.DatasetReader

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.dataset.count, *self.dataset.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(str(self.dataset.dtypes[0]).replace("complex_int16", "complex64"))

    def __getitem__(self, box: tuple[slice, ...]) -> Array:
        return np.asarray(self.dataset.read(window=create_row_window(self.dataset, box[1])))


def create_row_window(dataset: Any, rows: slice) -> Window:
    return Window.from_slices(rows.indices(dataset.height)[:2], (0, dataset.width))


def _read_tags(dataset: Any, band: int) -> dict[str, str]:
    """Return the tags of the domains that may hold wavelengths: default, ENVI and IMAGERY."""
    domains = (dataset.tags(band, ns=domain) for domain in ("IMAGERY", "ENVI", None))
    return {key: value for tags in domains for key, value in tags.items()}


def read_metadata(dataset: Any) -> Metadata:
    count = dataset.count
    dataset_tags, *bands = (
        {
            normalize_key(key.replace("_", " ")): value
            for key, value in _read_tags(dataset, band).items()
        }
        for band in range(count + 1)
    )

    def parse_band_values(key: str) -> Array | None:
        values = parse_band_list([band[key] for band in bands if key in band], count)
        return (
            parse_band_list(split_list(dataset_tags.get(key, "")), count)
            if values is None
            else values
        )

    wavelengths, fwhm, good_bands = map(parse_band_values, ("wavelength", "fwhm", "bbl"))
    units = bands[0].get("wavelength units") or dataset_tags.get("wavelength units")
    names = [name or "" for name in dataset.descriptions]
    if (
        wavelengths is None
        and (wavelengths := parse_band_values("central wavelength um")) is not None
    ):
        fwhm, units = parse_band_values("fwhm um"), "Micrometers"
    if wavelengths is None:
        named, named_units = parse_wavelengths(names)
        wavelengths, units = parse_band_list(named, count), units or named_units
    is_alpha = np.array([value == ColorInterp.alpha for value in dataset.colorinterp])
    if is_alpha.any():
        good_bands = ~is_alpha * (1.0 if good_bands is None else good_bands)
    is_scaled = set(dataset.scales) != {1} or set(dataset.offsets) != {0}
    grid = read_dataset_grid(dataset)
    return Metadata(
        wavelengths,
        units,
        fwhm,
        good_bands,
        names if any(names) else None,
        dataset.nodata,
        scales=np.array(dataset.scales) if is_scaled else None,
        offsets=np.array(dataset.offsets) if is_scaled else None,
        grid=lambda: grid,
        other={
            key: value
            for key, value in _read_tags(dataset, 0).items()
            if normalize_key(key.replace("_", " ")) not in _PARSED_KEYS
        },
    )


def read_auxiliary_file(path: Path, band_count: int) -> Metadata:
    """Return what GDAL reads from an .aux.xml file, when that describes an empty image."""
    with TemporaryDirectory() as directory, ExitStack() as exit_stack:
        image = Path(directory, "image.tif")
        size: dict[str, Any] = {"width": 1, "height": 1, "count": band_count, "dtype": "float64"}
        open_dataset(exit_stack, image, "GTiff", "w", **size).close()
        shutil.copyfile(path, f"{image}.aux.xml")
        dataset = open_dataset(exit_stack, image, "GTiff")
        # Its ENVI domain, and the keys Band_1 and so on, repeat the header.
        tags = {key: text for key, text in dataset.tags().items() if not key.startswith("Band_")}
        return replace(read_metadata(dataset), other=tags)
