"""What a file says of how its rows were recorded: the exposure, and the columns' position."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fidnet_runtime.core.errors import InputError
from fidnet_runtime.io.metadata import Grid, Metadata, parse_band_list, split_list

# The header keys of Specim, HySpex, Resonon and Headwall, and a generic one.
EXPOSURE_KEYS = ("tint", "integration time", "shutter", "exposure (ms)", "exposure time")


@dataclass(frozen=True)
class Acquisition:
    """`exposure` is the integration time in the header's own unit, or NaN if it states none."""

    exposure: float = math.nan
    load_grid: Callable[[], Grid] = Grid

    @classmethod
    def from_metadata(cls, metadata: Metadata) -> "Acquisition":
        fields = {key.lower().replace("_", " "): text for key, text in metadata.other.items()}
        key = next((key for key in EXPOSURE_KEYS if key in fields), None)
        if key is None:
            return cls(load_grid=metadata.grid)
        numbers = parse_band_list(split_list(fields[key].replace(",", ".").split(" ")[0]), 1)
        exposure = float(numbers[0]) if numbers is not None and numbers[0] > 0 else math.nan
        return cls(exposure, metadata.grid)

    def find_first_column(self, reference: "Acquisition") -> int | None:
        """Return the column of `reference` at which these rows begin, if both grids tell."""
        own, other = self.load_grid().transform, reference.load_grid().transform
        if not (own and other and math.isclose(own[1], other[1])) or own[2] or other[2]:
            return None
        offset = (own[0] - other[0]) / own[1]
        return round(offset) if abs(offset - round(offset)) < 0.01 else None


UNKNOWN_ACQUISITION = Acquisition()


@dataclass(frozen=True)
class Scan:
    """The rows that a calibration is for. `layout` is the user's, and applies to references too."""

    band_count: int
    column_count: int
    layout: str | None
    acquisition: Acquisition = UNKNOWN_ACQUISITION

    def select_columns(self, name: str, shape: tuple[int, ...], reference: Acquisition) -> slice:
        """Return the columns of a (bands, rows, columns) reference that lie over the scan."""
        band_count, _, column_count = shape
        first = (
            self.acquisition.find_first_column(reference) if column_count > self.column_count else 0
        )
        if (
            first is None
            or band_count != self.band_count
            or not 0 <= first <= column_count - self.column_count
        ):
            raise InputError(
                f"the {name} reference has {column_count} columns x {band_count} bands, but the "
                f"rows have {self.column_count} x {self.band_count}; give references from the "
                "same camera, in the same layout"
            )
        return slice(first, first + self.column_count)
