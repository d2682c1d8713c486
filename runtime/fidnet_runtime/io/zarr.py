"""Zarr stores of version 2 or 3. A result from one is its copy, with the cube replaced."""

import base64
import shutil
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.errors import require_extra
from fidnet_runtime.io import cf, chunks, container
from fidnet_runtime.io.hierarchy import open_tree
from fidnet_runtime.io.masking import can_hold
from fidnet_runtime.io.metadata import to_text
from fidnet_runtime.io.source import Request, Source, Target, Variable
from fidnet_runtime.io.stored import Arrangement, StoredCube

require_extra("zarr", "zarr")
import zarr  # noqa: E402

_DIMENSIONS = "_ARRAY_DIMENSIONS"  # where xarray keeps the axes' names in version 2
_SINGLE_ARRAY_NAME = "cube"  # the name that we give an array which is a whole store
_CHUNK_SIZES = {"b": 64, "h": 64, "w": 256}


class _SingleArrayGroup(dict[str, Any]):
    """A store that is one array, as a group."""

    attrs: Mapping[str, Any] = {}


def _describe_array(array: Any) -> Variable:
    attributes = dict(array.attrs)
    names = attributes.pop(_DIMENSIONS, None)
    if array.metadata.zarr_format == 3:
        names = array.metadata.dimension_names
        if isinstance(fill := attributes.get("_FillValue"), str) and array.dtype.kind == "f":
            attributes["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")
    elif names and array.fill_value is not None:  # as xarray reads it
        attributes["_FillValue"] = array.fill_value
    if "_FillValue" not in attributes and array.dtype.kind in "iuf" and array.ndim > 2:
        fill = array.fill_value  # the value of unwritten chunks; 0 is only the library's default
        attributes |= {cf.DEFAULT_FILL_KEY: fill} if fill and np.isfinite(fill) else {}
    dimensions = tuple(name or "" for name in names or ())
    return Variable(array.shape, array.dtype, lambda: _load_array(array), attributes, dimensions)


def _load_array(array: Any) -> Array:
    values = np.asarray(array[...])
    return values if values.dtype.kind in "biufcU" else np.array(values.tolist(), str)


def open_source(path: Path, request: Request) -> Source:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of files in the directory that are not Zarr's
        root: Any = zarr.open(zarr.storage.LocalStore(path, read_only=True), mode="r")
        arrays = (
            _SingleArrayGroup({_SINGLE_ARRAY_NAME: root})
            if isinstance(root, zarr.Array)
            else dict(root.members(None))
        )
    variables = {
        name: _describe_array(array)
        for name, array in arrays.items()
        if isinstance(array, zarr.Array)
    }
    return open_tree(
        "zarr", path, arrays if isinstance(arrays, _SingleArrayGroup) else root, variables, request
    )


def check_target(target: Target) -> None:
    """Accept any target."""


def write_target(paths: list[Path], target: Target, blocks: Iterable[Array]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that version 3 has no standard for text or consolidation
        array, arrangement = (_copy_store if target.source.format == "zarr" else _create_layout)(
            paths[0], target
        )
        if isinstance(zarr.open(paths[0], mode="r"), zarr.Group):
            zarr.consolidate_metadata(paths[0])
    stored = StoredCube(
        {_SINGLE_ARRAY_NAME: array}, replace(arrangement, names=[_SINGLE_ARRAY_NAME]), target.dtype
    )
    chunks.write_rows(stored, arrangement.layout, blocks, paths[0].parent)


def _copy_store(path: Path, target: Target) -> tuple[Any, Arrangement]:
    source, root = target.source, zarr.open(target.source.path, mode="r")
    name = "" if isinstance(root, zarr.Array) else str(source.entry.variable)
    old = zarr.open_array(source.path, path=name, mode="r")
    if name:
        cube = source.path / name

        def ignore_cube(directory: str, names: list[str]) -> list[str]:
            return [entry for entry in names if Path(directory, entry) == cube]

        shutil.copytree(source.path, path, True, ignore_cube, shutil.copyfile)
    variable = _describe_array(old)
    changes = cf.compute_attribute_changes(old.dtype, variable.attributes, target, is_copy=True)
    attributes = {**variable.attributes, **changes, cf.DEFAULT_FILL_KEY: None}
    is_same = cf.get_sample_dtype(old.dtype, variable.attributes).name == target.dtype.name
    new = replace(variable, dtype=old.dtype if is_same else target.dtype, attributes=attributes)
    storage = {"chunks": old.chunks, "shards": old.shards, "compressors": old.compressors or None}
    if old.metadata.zarr_format == 2:
        separator = old.metadata.dimension_separator
        storage |= {
            "order": old.order,
            "chunk_key_encoding": {"name": "v2", "separator": separator},
        }
    else:
        storage["chunk_key_encoding"] = old.metadata.chunk_key_encoding
    if is_same:  # these depend on the type
        storage["filters"] = old.filters or None
        storage |= {"serializer": old.serializer} if old.serializer else {}
    # In version 2 with named axes, xarray takes the fill value for `_FillValue`.
    is_declared = old.metadata.zarr_format == 2 and "_FillValue" in attributes
    if not is_declared and not target.source.is_calibrated:
        fill = old.fill_value
        storage["fill_value"] = fill if fill is None or can_hold(new.dtype, fill) else None
    assert source.entry.arrangement
    return _create_array(
        path, name, new, old.metadata.zarr_format, **storage
    ), source.entry.arrangement


def _create_layout(path: Path, target: Target) -> tuple[Any, Arrangement]:
    version = zarr.create_group(path).metadata.zarr_format
    name = container.get_cube_name(target)
    cube, auxiliaries = cf.create_variables(target, target.layout)
    for key, variable in auxiliaries.items():
        # xarray opens no array without names for its axes.
        names = [f"{key.rpartition('/')[2]}_{axis}" for axis in range(len(variable.shape))]
        variable = replace(variable, dimensions=variable.dimensions or tuple(names))
        _create_array(path, key, variable, version)[...] = variable.load()
    sizes = tuple(map(min, cube.shape, map(_CHUNK_SIZES.__getitem__, target.layout)))
    array = _create_array(path, name, cube, version, chunks=sizes)
    return array, Arrangement([name], range(3), target.layout)


def _create_array(path: Path, name: str, variable: Variable, version: Any, **storage: Any) -> Any:
    """Create an array whose fill value and axes are written as xarray writes them."""
    attributes = {
        key: _to_json_value(value)
        for key, value in variable.attributes.items()
        if value is not None
    }
    fill, names = attributes.get("_FillValue"), list(variable.dimensions) or None
    if version == 2 and (names or not variable.shape):
        attributes[_DIMENSIONS], names = names or [], None
        attributes.pop("_FillValue", None)
    elif version == 3 and fill is not None and variable.dtype.kind == "f":
        attributes["_FillValue"] = base64.b64encode(np.array(fill, "<f8").tobytes()).decode()
    return zarr.create_array(
        path,
        name=name or None,
        shape=variable.shape,
        dtype=variable.dtype,
        attributes=attributes,
        dimension_names=names,
        zarr_format=version,
        **{"fill_value": fill} | storage,
    )


def _to_json_value(value: Any) -> Any:
    if isinstance(value, bytes):
        return to_text(value)
    return value.squeeze().tolist() if isinstance(value, np.ndarray | np.generic) else value
