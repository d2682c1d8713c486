"""Reads a text table of numbers: a list of bad pixels, or one frame."""

import csv
import math
import re
from pathlib import Path

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
DELIMITERS = "\t;, "  # the first that occurs is used
BAND_HEADING = re.compile("band|channel|spectral", re.IGNORECASE)
# A header as a comment, as numpy.savetxt writes it.
COMMENTED_HEADER = re.compile(
    r"#( ?\W?\b(row|line|col|column|band|channel|x|y)s?\b){2}", re.IGNORECASE
)


def read_table(path: Path) -> Array:
    """Return the (rows, fields) numbers. Under a header, the field of bands is put last."""
    lines = {
        number: line.strip()
        for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1)
        if line.strip(DELIMITERS)
        and (line.split()[0] != "#" or COMMENTED_HEADER.fullmatch(line.replace(", ", ",")))
        and not line.startswith("sep=")
    }
    if not lines:
        raise InputError("it is empty; save the table again")
    last_line = next(reversed(lines.values()), "")
    delimiter = next((character for character in DELIMITERS if character in last_line), ",")
    reader = csv.reader(lines.values(), delimiter=delimiter, skipinitialspace=True)
    rows, header = dict(zip(lines, reader, strict=True)), None
    if rows and _is_header(rows[min(rows)]):
        header = rows.pop(min(rows))
    # Further fields that never hold a number are remarks, or follow a trailing delimiter.
    numeric_counts = [
        count for row in rows.values() for count, text in enumerate(row, 1) if _is_number(text)
    ]
    field_count = max([2, *numeric_counts])
    for number, fields in rows.items():
        if len(fields) < field_count or not all(map(_is_number, fields[:field_count])):
            raise InputError(f"line {number} is {lines[number]!r}; expected {field_count} numbers")
    table = np.array([row[:field_count] for row in rows.values()], float).reshape(-1, field_count)
    if header is None or field_count != 2:
        return table
    headings = [heading for heading in header if heading != "#"][:2]
    is_band = [bool(BAND_HEADING.search(heading)) for heading in headings]
    if sum(is_band) != 1:
        raise InputError(
            f"the header {','.join(headings)!r} does not say which field is the band; name the "
            "fields column and band"
        )
    return table[:, ::-1] if is_band[0] else table


def _is_header(fields: list[str]) -> bool:
    """Return whether a line is a header. Spreadsheet errors such as #N/A and #VALUE! are not."""
    is_error = any(field.startswith("#") and field.isupper() for field in fields)
    return not is_error and not any(map(_is_number, fields))


def _is_number(field: str) -> bool:
    try:
        return math.isfinite(float(field))
    except ValueError:
        return False
