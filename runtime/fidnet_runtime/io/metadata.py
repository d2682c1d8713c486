"""What a file says about its cube, in terms that do not depend on the format."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fidnet_runtime.core.arrays import Array

DIVISOR_KEY = "reflectance scale factor"
JOB_KEY = "fidnet_job"
PROVENANCE_KEYS = ("fidnet_version", "fidnet_model", "fidnet_options", JOB_KEY)


@dataclass(frozen=True)
class Grid:
    """`transform` is GDAL's six numbers, and `crs` is WKT."""

    transform: tuple[float, ...] | None = None
    crs: str | None = None


@dataclass(frozen=True)
class Metadata:
    """Arrays have one value for each band. A physical value is `sample * scale + offset`.

    Attributes:
        extra_nodata: further values that mark no-data samples.
        read_from: the arrays of a container that these fields came from.
        grid: a function, since computing it loads GDAL.
        other: every remaining key, with its value as text.
    """

    wavelengths: Array | None = None
    wavelength_units: str | None = None
    fwhm: Array | None = None
    good_bands: Array | None = None
    band_names: list[str] | None = None
    nodata: float | None = None
    valid_range: tuple[float, float] | None = None
    scales: Array | None = None
    offsets: Array | None = None
    grid: Callable[[], Grid] = Grid
    other: dict[str, str] = field(default_factory=dict)
    extra_nodata: tuple[float, ...] = ()
    read_from: frozenset[str] = frozenset()

    @property
    def bad_bands(self) -> list[int]:
        return [] if self.good_bands is None else np.flatnonzero(self.good_bands == 0).tolist()


def parse_band_list(values: Iterable[Any] | None, bands: int) -> Array | None:
    """Return one float for each band, or None if `values` are not that."""
    try:
        numbers = np.array([] if values is None else list(values), float).ravel()
    except (TypeError, ValueError):
        return None
    return numbers if len(numbers) == bands else None


def to_text(value: Any) -> str:
    """Return an attribute as text. A list is in braces, as in an ENVI header."""
    items = [
        item.decode(errors="replace") if isinstance(item, bytes) else str(item)
        for item in np.ravel(value if isinstance(value, np.ndarray) else np.array(value, object))
    ]
    return items[0] if len(items) == 1 else "{" + ", ".join(items) + "}"


def split_list(text: str) -> list[str]:
    """Return the items of a list such as "{400, 410}"."""
    return [item.strip() for item in text.strip().strip("{}").strip().rstrip(",").split(",")]


def sanitize_text(text: str) -> str:
    """Return `text` with the replacement character for bytes that were not UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="replace")
