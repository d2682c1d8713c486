"""Files of named arrays: which is the cube, and what the others say of it."""

import json
import math
import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from fidnet_runtime.core.arrays import DEFAULT_LAYOUT, Array
from fidnet_runtime.core.axes import is_band_axis
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.io.metadata import (
    PROVENANCE_KEYS,
    Grid,
    Metadata,
    parse_band_list,
    sanitize_text,
    to_text,
)
from fidnet_runtime.io.source import MAX_BLOCK_BYTES, LayoutEvidence, Target, Variable

# What products keep beside their cube: colour pictures, uncertainties and flags.
_AUXILIARY = (
    r"(^|[/_])(rgb|preview|thumbnail|quicklook|unc|uncertainty|err|errors?|mask|quality)($|[/_])"
)
_WAVELENGTHS = r"(cent(er|re|ral)_?)?(wavelengths?|wl|wvl|lambda|bands?)(_(nm|um|cent(er|re)s?))?"
_GOOD_BANDS = "bbl|good_wavelengths|good_bands"
_BAND_ATTRIBUTES = f"{_WAVELENGTHS}|{_GOOD_BANDS}|fwhm|wavelengths?_units"
_MAX_LISTED_COUNT = 8
_MAX_AUXILIARY_SIZE = 100_000


def choose_variable(variables: Mapping[str, Variable], requested: str | None) -> str:
    """Return the named numeric array or, with no name, the only one that could be a cube."""
    shapes = {name: item.shape for name, item in variables.items() if item.dtype.kind in "iufc"}
    largest = sorted(shapes, key=lambda name: -math.prod(shapes[name]))[:_MAX_LISTED_COUNT]
    listing = ", ".join(f"{name} {shapes[name]}" for name in largest) or "no numeric array"
    if requested is not None:
        # MATLAB writes a struct's field after a dot.
        for path in (requested.lstrip("/"), requested.replace(".", "/")):
            matches = _deduplicate_names(
                variables, [name for name in shapes if f"/{name}".endswith("/" + path)]
            )
            if path in shapes or len(matches) == 1:
                return path if path in shapes else matches[0]
        raise InputError(f"there is no array {requested!r}; the file holds {listing}")
    cubes = _deduplicate_names(
        variables, [name for name, shape in shapes.items() if len(shape) >= 3]
    )
    cubes = [name for name in cubes if not re.search(_AUXILIARY, name.lower())] or cubes
    if not cubes:
        raise InputError(f"no array has three axes (it holds {listing}); save the cube as one")
    if len(cubes) > 1:
        raise InputError(f"there are several cubes ({', '.join(cubes)}); pick one with `variable`")
    return cubes[0]


def _deduplicate_names(variables: Mapping[str, Variable], names: list[str]) -> list[str]:
    """Return one name for each array: its first, unless a later one also names its axes."""
    chosen: dict[Hashable, str] = {}
    for name in sorted(names, key=lambda name: not any(variables[name].dimensions)):
        chosen.setdefault(variables[name].identity or name, name)
    return list(chosen.values())


class AuxiliaryArrays:
    """The cube's attributes and the small arrays around it, by name. The nearest come first."""

    def __init__(self, variables: Mapping[str, Variable], cube: str) -> None:
        group, own = cube.rpartition("/")[0], variables.get(cube, Variable.from_values(0))
        small = [
            name for name in variables if math.prod(variables[name].shape) < _MAX_AUXILIARY_SIZE
        ]
        names = sorted(small, key=lambda name: not name.startswith(group))
        self._variables = {
            f"{cube}/{key}": Variable.from_values(
                to_text(value) if isinstance(value, bytes) else value
            )
            for key, value in own.attributes.items()
            if re.fullmatch(_BAND_ATTRIBUTES, key, re.IGNORECASE)
        }
        self._variables |= {name: variables[name] for name in names if name != cube}
        self._axes = [name for name in own.dimensions if is_band_axis(name)]
        self._read: set[str] = set()

    def find_variable(self, name: str) -> Variable | None:
        keys = (
            key for key in self._variables if name and f"/{key}".endswith(f"/{name.lstrip('/')}")
        )
        return self._variables.get(next(keys, ""))

    def find_with_attribute(self, keys: set[str]) -> Variable | None:
        """Return the only variable that has one of the attributes `keys`."""
        matches = [item for item in self._variables.values() if item.attributes.keys() & keys]
        return matches[0] if len(matches) == 1 else None

    def iterate_matching(self, pattern: str) -> Iterator[tuple[str, Array]]:
        for name, variable in self._variables.items():
            if re.fullmatch(pattern, name.rpartition("/")[2], re.IGNORECASE):
                self._read.add(name)
                yield name, np.asarray(variable.load())

    def find_numbers(self, pattern: str, count: int) -> Array | None:
        lists = (
            parse_band_list(values.ravel(), count) for _, values in self.iterate_matching(pattern)
        )
        return next((values for values in lists if values is not None), None)

    def find_text(self, pattern: str) -> str | None:
        scalars = (values for _, values in self.iterate_matching(pattern) if values.size == 1)
        return next((str(values.item()) for values in scalars), None)

    def infer_layout(self, shape: tuple[int, ...]) -> str | None:
        """Infer the layout from the axis that has as many entries as there are wavelengths."""
        sizes = {values.size for _, values in self.iterate_matching(_WAVELENGTHS)}
        axes = [axis for axis, size in enumerate(shape) if size in sizes]
        return DEFAULT_LAYOUT if 2 in axes else ("bhw", "hbw")[axes[0]] if len(axes) == 1 else None

    def read_metadata(self, bands: int) -> Metadata:
        wavelengths, units = None, self.find_text("wavelengths?_units")
        for name, values in chain(
            *map(self.iterate_matching, [*map(re.escape, self._axes), _WAVELENGTHS])
        ):
            numbers = parse_band_list(values.ravel(), bands)
            if numbers is not None and not np.array_equal(
                numbers - (numbers[0] == 1), range(bands)
            ):
                attributes = {
                    key.lower(): value for key, value in self._variables[name].attributes.items()
                }
                stated = to_text(attributes["units"]) if "units" in attributes else None
                suffixes = {"_nm": "Nanometers", "_um": "Micrometers"}
                wavelengths, units = numbers, units or stated or suffixes.get(name[-3:])
                break
        good_bands = self.find_numbers(_GOOD_BANDS, bands)
        nodata = self.find_numbers("data_ignore_value", 1)
        transform = self.find_numbers("geotransform", 6)
        grid = Grid(None if transform is None else tuple(transform), self.find_text("crs_wkt"))
        names, other = self.find_text("band_names_json"), self.find_text("metadata_json")
        recorded = {key: text for key in PROVENANCE_KEYS if (text := self.find_text(key))}
        return Metadata(
            wavelengths,
            units,
            self.find_numbers("fwhm", bands),
            good_bands if good_bands is not None and np.isin(good_bands, (0, 1)).all() else None,
            json.loads(names) if names else None,
            None if nodata is None else float(nodata[0]),
            scales=self.find_numbers("data_gain_values", bands),
            offsets=self.find_numbers("data_offset_values", bands),
            grid=lambda: grid,
            other=(json.loads(other) if other else {}) | recorded,
            read_from=frozenset(self._read | {*self._axes}),
        )


def find_layout(
    auxiliary_arrays: AuxiliaryArrays, shape: tuple[int, ...], requested: str | None
) -> tuple[str, LayoutEvidence]:
    """Return the cube's layout, and its evidence."""
    layout = requested or auxiliary_arrays.infer_layout(shape)
    return layout or DEFAULT_LAYOUT, LayoutEvidence.STATED if layout else LayoutEvidence.NONE


def get_cube_name(target: Target) -> str:
    return (target.source.entry.variable or "cube").rpartition("/")[2]


def list_added_arrays(target: Target) -> dict[str, Array]:
    """Return the arrays that are added to a copy of a container."""
    added = {name: np.asarray(sanitize_text(text)) for name, text in target.provenance.items()}
    if target.source.metadata.nodata is None and target.metadata.nodata is not None:
        added["data_ignore_value"] = np.asarray(target.metadata.nodata)
    return added


def iterate_auxiliary_arrays(target: Target) -> Iterator[tuple[str, Array]]:
    """Yield the auxiliary arrays of a container that is converted from another format."""
    metadata = replace(target.metadata, other={**target.metadata.other})
    grid = metadata.grid()
    for key in PROVENANCE_KEYS:
        metadata.other.pop(key, None)
    entries = {
        "wavelength": metadata.wavelengths,
        "wavelength_units": metadata.wavelength_units,
        "fwhm": metadata.fwhm,
        "bbl": metadata.good_bands,
        "band_names_json": metadata.band_names and json.dumps(metadata.band_names),
        "data_ignore_value": metadata.nodata,
        "data_gain_values": metadata.scales,
        "data_offset_values": metadata.offsets,
        "geotransform": grid.transform,
        "crs_wkt": grid.crs,
        "metadata_json": json.dumps(metadata.other) if metadata.other else None,
    }
    written = {name: np.asarray(value) for name, value in entries.items() if value is not None}
    written |= list_added_arrays(target)
    yield from written.items()
    for name, variable in target.source.entry.siblings.items():
        if name in written or name == get_cube_name(target):
            continue
        if math.prod(variable.shape) * variable.dtype.itemsize > 2 * MAX_BLOCK_BYTES:
            target.dropped.append(f"the array {name}, which is too large to move")
        else:
            yield name, variable.load()
