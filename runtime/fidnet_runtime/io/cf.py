"""Arrays with attributes and named axes, as the CF conventions describe them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.io import container
from fidnet_runtime.io.container import AuxiliaryArrays
from fidnet_runtime.io.metadata import Grid, Metadata, parse_band_list, to_text
from fidnet_runtime.io.source import Target, Variable

_NODATA = ("_FillValue", "Data_Ignore_Value", "missing_value", "nodata")
DEFAULT_FILL_KEY = "_default_fill"  # holds the fill value that a format implies; never written
RANGE_KEYS = ("valid_range", "valid_min", "valid_max")
_PER_BAND_NAMES = ("wavelength", "fwhm", "bbl", "data_gain_values", "data_offset_values")
_AXES = dict.fromkeys(("X", "projection_x_coordinate", "longitude", "grid_longitude"), "w")
_AXES |= dict.fromkeys(("Y", "projection_y_coordinate", "latitude", "grid_latitude"), "h")
_CRS_KEYS = {"crs_wkt", "spatial_ref", "grid_mapping_name"}
TYPED_ATTRIBUTES = ("_FillValue", "missing_value", *RANGE_KEYS)
_SCALE_ATTRIBUTES = ("scale_factor", "units", "Scale_Factor")
UNIT_ATTRIBUTES = (*_NODATA, *TYPED_ATTRIBUTES, "add_offset", *_SCALE_ATTRIBUTES)
_STRUCTURAL_ATTRIBUTES = r"_.*|DIMENSION_L.*|REFERENCE_LIST|CLASS|NAME|grid_mapping|coordinates"
_BAND_ATTRIBUTES = r"wavelengths?|fwhm|good_wavelengths|wavelengths?_units"


def get_sample_dtype(dtype: np.dtype[Any], attributes: Mapping[str, Any]) -> np.dtype[Any]:
    """Return `dtype`, or its unsigned form if `_Unsigned` is set, as in classic netCDF."""
    is_unsigned = dtype.kind == "i" and to_text(attributes.get("_Unsigned", "")).lower() == "true"
    return np.dtype(dtype.str.replace("i", "u")) if is_unsigned else dtype


def read_typed_attribute(key: str, dtype: np.dtype[Any], attributes: Mapping[str, Any]) -> Array:
    """Return the values of an attribute that is compared with the samples; none if it is absent."""
    values = np.ravel(attributes.get(key, []))
    if values.dtype.kind not in "iuf":
        return np.zeros(0)
    if dtype.kind in "iu" and key in RANGE_KEYS and np.any(values != values.round()):
        return np.zeros(0)  # in the unpacked unit, against CF; the netCDF library ignores it too
    is_wrapped = values.dtype.kind == "i" and get_sample_dtype(dtype, attributes) != dtype
    return values.astype(float) % 2 ** (8 * dtype.itemsize) if is_wrapped else values.astype(float)


def read_nodata_rules(dtype: np.dtype[Any], attributes: Mapping[str, Any]) -> Metadata:
    """Return the fill values and the valid range."""
    values = partial(read_typed_attribute, dtype=dtype, attributes=attributes)
    fills = np.concatenate([values(key) for key in (*_NODATA, DEFAULT_FILL_KEY)]).tolist()
    low, high = [*values("valid_min"), -np.inf][0], [*values("valid_max"), np.inf][0]
    low, high = limits if len(limits := values("valid_range")) == 2 else (low, high)
    return Metadata(
        nodata=fills[0] if fills else None,
        extra_nodata=tuple(fills[1:]),
        valid_range=(low, high) if np.isfinite([low, high]).any() else None,
    )


def read_metadata(
    cube: Variable,
    layout: str,
    auxiliary_arrays: AuxiliaryArrays,
    file_attributes: Mapping[str, Any],
) -> Metadata:
    bands, attributes = cube.shape[layout.index("b")], {**file_attributes, **cube.attributes}
    auxiliary_metadata = auxiliary_arrays.read_metadata(bands)
    nodata_rules = read_nodata_rules(cube.dtype, attributes)

    def pop_factors(key: str, default: Array | None) -> Array | None:
        values = np.ravel(attributes.pop(key, []))
        numbers = parse_band_list(np.repeat(values, bands) if values.size == 1 else values, bands)
        return default if numbers is None else numbers

    parsed_pattern = "|".join(
        [_STRUCTURAL_ATTRIBUTES, _BAND_ATTRIBUTES, *_NODATA, *TYPED_ATTRIBUTES]
    )
    return replace(
        auxiliary_metadata,
        nodata=auxiliary_metadata.nodata if nodata_rules.nodata is None else nodata_rules.nodata,
        extra_nodata=nodata_rules.extra_nodata,
        valid_range=nodata_rules.valid_range,
        scales=pop_factors("scale_factor", auxiliary_metadata.scales),
        offsets=pop_factors("add_offset", auxiliary_metadata.offsets),
        grid=_prepare_grid(
            cube,
            layout,
            auxiliary_arrays,
            auxiliary_metadata.grid(),
            to_text(attributes.get("crs", "")),
        ),
        other=auxiliary_metadata.other
        | {
            key: to_text(value)
            for key, value in attributes.items()
            if not re.fullmatch(parsed_pattern, key)
        },
    )


def find_declared_layout(cube: Variable, auxiliary_arrays: AuxiliaryArrays) -> str | None:
    """Return the layout if two of the coordinates say that they are the X and the Y axis."""
    layout = ""
    for name in cube.dimensions:
        attributes = (
            coordinate.attributes if (coordinate := auxiliary_arrays.find_variable(name)) else {}
        )
        labels = (to_text(attributes.get(key, "")) for key in ("axis", "standard_name"))
        layout += next((_AXES[label] for label in labels if label in _AXES), "b")
    return layout if sorted(layout) == list("bhw") else None


def _prepare_grid(
    cube: Variable, layout: str, auxiliary_arrays: AuxiliaryArrays, stated: Grid, crs: str
) -> Callable[[], Grid]:
    """Read the coordinates while the file is open. GDAL is loaded only if the result is called."""
    if stated != Grid():
        return lambda: stated
    name = to_text(cube.attributes.get("grid_mapping", "")).partition(":")[0]
    # Without a link, rioxarray takes an unlinked grid mapping, or the attribute `crs`.
    variable = auxiliary_arrays.find_variable(name) or auxiliary_arrays.find_with_attribute(
        _CRS_KEYS
    )
    mapping = variable.attributes if variable else {"crs_wkt": crs} if crs else {}
    axes = [
        auxiliary_arrays.find_variable(cube.dimensions[layout.index(axis)])
        for axis in "wh"
        if cube.dimensions
    ]
    is_located = [axis and axis.attributes.keys() & {"units", "standard_name"} for axis in axes]
    if not (mapping or (axes and all(is_located))):
        return Grid
    loaded = [Variable.from_values(axis.load(), axis.attributes) for axis in axes if axis]

    def load_grid() -> Grid:
        from fidnet_runtime.io.cf_grid import read_grid

        return read_grid(mapping, loaded)

    return load_grid


def compute_attribute_changes(
    dtype: np.dtype[Any], attributes: Mapping[str, Any], target: Target, is_copy: bool = False
) -> dict[str, Any]:
    """Return the attribute changes when an array of `dtype` gets the result. None removes one."""
    changes: dict[str, Any] = dict(target.provenance)
    if target.source.is_calibrated:
        kept = _SCALE_ATTRIBUTES if target.source.keeps_scale else ()
        return {key: None for key in (*UNIT_ATTRIBUTES, "_Unsigned") if key not in kept} | changes
    if has_new_type := get_sample_dtype(dtype, attributes).name != target.dtype.name:
        for key in attributes.keys() & TYPED_ATTRIBUTES:
            values = read_typed_attribute(key, dtype, attributes)
            changes[key] = values.astype(target.dtype) if values.size else None
        changes["_Unsigned"] = None
    is_implied = is_copy and not has_new_type and target.source.metadata.nodata is not None
    if target.metadata.nodata is not None and not (is_implied or attributes.keys() & _NODATA):
        changes["_FillValue"] = np.array([target.metadata.nodata]).astype(target.dtype)
    return changes


def create_variables(target: Target, layout: str) -> tuple[Variable, dict[str, Variable]]:
    """Return the cube, without samples, and the auxiliary variables for a converted container."""
    metadata, grid = target.metadata, target.metadata.grid()
    bands, rows, columns = target.source.shape
    left, across, row_skew, top, column_skew, down = grid.transform or (0, 0, 1, 0, 1, 0)
    if not (is_upright := not (row_skew or column_skew)):
        left, across, top, down = 0, 1, rows, -1  # GDAL would flip rows whose coordinate increases
    steps = None if metadata.wavelengths is None else np.diff(metadata.wavelengths)
    is_monotonic = steps is not None and (all(steps > 0) or all(steps < 0))  # as CF requires
    names = {"b": "wavelength" if is_monotonic else "band", "h": "y", "w": "x"}
    coordinates = {
        "b": metadata.wavelengths if is_monotonic else np.arange(bands),
        "h": top + down * (np.arange(rows) + 0.5),
        "w": left + across * (np.arange(columns) + 0.5),
    }
    axis_attributes: dict[str, dict[str, Any]] = {"b": {}, "h": {"axis": "Y"}, "w": {"axis": "X"}}
    attributes: dict[str, Any] = compute_attribute_changes(target.dtype, {}, target)
    auxiliaries = {
        name: Variable.from_values(values)
        for name, values in container.iterate_auxiliary_arrays(target)
    }
    for name in auxiliaries.keys() & _PER_BAND_NAMES:
        if auxiliaries[name].shape == (bands,):
            auxiliaries[name] = replace(auxiliaries[name], dimensions=(names["b"],))
    units = {"units": metadata.wavelength_units} if metadata.wavelength_units else {}
    if is_monotonic:
        axis_attributes["b"] = units
    elif metadata.wavelengths is not None:
        auxiliaries["wavelength"] = replace(auxiliaries["wavelength"], attributes=units)
        attributes["coordinates"] = "wavelength"
    if grid != Grid():
        from fidnet_runtime.io.cf_grid import describe_grid

        mapping, x, y = describe_grid(grid)
        axis_attributes |= {"w": x, "h": y} if is_upright else {}
        auxiliaries["crs"] = Variable.from_values(np.int32(0), mapping)
        attributes["grid_mapping"] = "crs"
    for axis, name in names.items():
        auxiliaries[name] = Variable.from_values(coordinates[axis], axis_attributes[axis], (name,))
    for key, factors in (("scale_factor", metadata.scales), ("add_offset", metadata.offsets)):
        if factors is not None and np.ptp(factors) == 0:
            attributes[key] = factors[0]
    attributes = {key: value for key, value in attributes.items() if value is not None}
    dimensions = tuple(names[axis] for axis in layout)
    cube = Variable(
        target.get_shape(layout),
        target.dtype.newbyteorder("="),
        lambda: np.zeros(0),
        attributes,
        dimensions,
    )
    return cube, {name: auxiliaries[name] for name in auxiliaries if name not in target.provenance}
