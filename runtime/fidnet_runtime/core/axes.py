"""Which of an array's axes are its rows, columns and bands."""

import re
from collections.abc import Sequence

_BANDS = r".*(band|wave|spectr|channel|energy|raman|shift|freq|lambda).*|wl|wvl|mz"
_COLUMNS = r"x|lon(gitude)?|easting|col(umn)?s?|samples?|crosstrack|width|pixels(_per_line)?"
_ROWS = r"y|lat(itude)?|northing|rows?|(number_of_)?(lines?|scans?)|downtrack|height"


def is_band_axis(name: str) -> bool:
    return bool(re.fullmatch(_BANDS, name.lower()))


def select_cube_axes(shape: Sequence[int], names: Sequence[str] = ()) -> list[int]:
    """Return the axes that remain without extra ones of length 1. Unnamed ones go first."""
    is_named = [bool(re.fullmatch(f"{_BANDS}|{_COLUMNS}|{_ROWS}", name.lower())) for name in names]
    singletons = [axis for axis, size in enumerate(shape) if size == 1]
    dropped = sorted(singletons, key=lambda axis: bool(is_named) and is_named[axis])[
        : max(0, len(shape) - 3)
    ]
    return [axis for axis in range(len(shape)) if axis not in dropped]


def infer_layout(names: Sequence[str]) -> str | None:
    """Infer the layout from the name of the band axis, or from those of both other axes."""

    def find_matching(pattern: str) -> list[int]:
        return [axis for axis, name in enumerate(names) if re.fullmatch(pattern, name.lower())]

    bands, columns, rows = map(find_matching, (_BANDS, _COLUMNS, _ROWS))
    if not bands:
        bands = [axis for axis in range(len(names)) if axis not in columns + rows]
    if len(bands) != 1 or len(names) != 3:
        return None
    first = 1 if bands[0] == 0 else 0
    spatial = "wh" if first in columns else "hw"
    return spatial[: bands[0]] + "b" + spatial[bands[0] :]
