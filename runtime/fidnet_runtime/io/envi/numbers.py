"""Lists of numbers in an ENVI header, which some programs write with decimal commas."""

import re

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.io.metadata import parse_band_list, split_list

NUMBER_PATTERN = r"[-+]?[0-9.]+([eE][-+]?[0-9]+)?"


def _replace_decimal_commas(text: str) -> str:
    return re.sub(r"(?<=[0-9]),(?=[0-9])", ".", text)


def parse_numbers(text: str, count: int) -> Array | None:
    """Return the `count` numbers in `text`, or None if no reading of it has that many."""
    if (numbers := parse_band_list(split_list(text), count)) is not None:
        return numbers
    return parse_band_list(re.findall(r"[^\s,;{}]+", _replace_decimal_commas(text)), count)


def normalize_map_info(text: str) -> str:
    """Return a `map info` value with decimal points.

    The projection's name is followed by six numbers, and then by a zone if it has one.
    """
    expected_count = 7 if re.match(r"\W*(utm|state plane)", text, re.IGNORECASE) else 6
    readings = (text, _replace_decimal_commas(text))
    counts = [
        sum(bool(re.fullmatch(NUMBER_PATTERN, item)) for item in split_list(reading))
        for reading in readings
    ]
    if expected_count in counts:
        return readings[counts.index(expected_count)]
    if 6 <= counts[0] <= 7 or not counts[0]:
        return text
    raise InputError(
        f"the header's 'map info' has {counts[0]} numbers, not {expected_count}; "
        "correct it, with decimal points"
    )
