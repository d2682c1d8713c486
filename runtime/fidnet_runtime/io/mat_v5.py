"""MAT files of version 5, whose variables lie one after another."""

import struct
import warnings
from collections.abc import Iterator
from functools import partial, reduce
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from scipy.io import matlab

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.io import container
from fidnet_runtime.io.source import Source, Target, Variable

_INTEGER_CLASSES = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
MATLAB_DTYPES = {
    "logical": "bool",
    "char": "str",
    **{name: name for name in ("double", "single", *_INTEGER_CLASSES)},
}
MAX_IN_MEMORY_BYTES = 2**31 - 1024  # bytes that MATLAB will load, less the variable's own header
_HEADER_SIZE = 128
_CLASS_OFFSET, _DOUBLE = 16, b"\6"  # in a variable
_OBJECTS_OFFSET = 116  # where the header points at the data behind strings, tables and dates
_OBJECTS_DATA_NAME = ""


def _load(variable_file: BytesIO, name: str) -> Array:
    return np.asarray(matlab.loadmat(variable_file)[name])


def _load_struct(variable_file: BytesIO, name: str) -> Any:
    """Load a struct with MATLAB's types, and restore the imaginary parts that this drops."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Casting complex")
        typed = matlab.loadmat(variable_file, mat_dtype=True)[name]
    return _restore_complex_parts(typed, _load(variable_file, name))


def _restore_complex_parts(typed: Any, untyped: Any) -> Any:
    if isinstance(untyped, np.ndarray) and untyped.dtype.hasobject:
        for field in untyped.dtype.names or (...,):
            for index in np.ndindex(untyped.shape):
                typed[field][index] = _restore_complex_parts(
                    typed[field][index], untyped[field][index]
                )
    return untyped if np.iscomplexobj(untyped) else typed


def _flatten_struct(path: str, values: Any) -> Iterator[tuple[str, Any]]:
    """Return the fields of a struct and of those inside it, each by its path."""
    if type(values) is np.ndarray and values.dtype.names and values.size == 1:
        for field in values.dtype.names:
            yield from _flatten_struct(f"{path}/{field}", values.flat[0][field])
    else:
        yield path, values


def list_variables(path: Path) -> tuple[dict[str, Variable], tuple[str, ...]]:
    """Return the arrays of numbers and text, and the names of all else."""
    if path.stat().st_size > MAX_IN_MEMORY_BYTES:
        raise InputError("a MAT 5 file is loaded whole, up to 2 GB; save it with -v7.3")
    variables, other_names = {}, []
    with path.open("rb") as file:
        stored = [pair for pair in matlab.varmats_from_mat(file) if pair[0] != _OBJECTS_DATA_NAME]
    for name, variable_file in stored:
        try:
            [(_, shape, matlab_class)] = matlab.whosmat(variable_file)
        except TypeError:  # it fails on objects, such as strings and tables
            matlab_class = "object"
        if matlab_class in MATLAB_DTYPES:
            variables[name] = Variable(
                shape, np.dtype(MATLAB_DTYPES[matlab_class]), partial(_load, variable_file, name)
            )
            continue
        for key, values in _flatten_struct(
            name, _load_struct(variable_file, name) if matlab_class == "struct" else None
        ):
            if type(values) is np.ndarray and values.dtype.kind in "biufcU":
                variables[key] = Variable.from_values(values)
            else:
                other_names.append(key)
    return variables, tuple(other_names)


def check_copy(source: Source) -> None:
    if not _read_header(source.path).endswith(b"IM"):
        raise InputError("a big-endian MAT file cannot be copied; save it again, or write .npy")
    name, *fields = str(source.entry.variable).split("/")
    if fields and _has_objects(matlab.loadmat(source.path, variable_names=[name])[name]):
        raise InputError(f"the struct {name} holds MATLAB objects, which would be lost; write .npz")


def _has_objects(values: Any) -> bool:
    if isinstance(values, matlab.MatlabOpaque | matlab.MatlabFunction):
        return True
    if not isinstance(values, np.ndarray) or not values.dtype.hasobject:
        return False
    parts = [values[field] for field in values.dtype.names or ()] or list(values.flat)
    return any(map(_has_objects, parts))


def write_copy(path: Path, values: Array, target: Target) -> None:
    """Other variables are copied as bytes: SciPy cannot write back all that it reads."""
    source, added = target.source, container.list_added_arrays(target)
    variable, *fields = str(source.entry.variable).split("/")
    with source.path.open("rb") as original, path.open("wb") as file:
        file.write(_read_header(source.path))
        for name, variable_file in matlab.varmats_from_mat(original):
            if fields and name == variable:
                struct_array = _load_struct(variable_file, name)
                parent = reduce(lambda inner, key: inner[0, 0][key], fields[:-1], struct_array)
                parent[0, 0][fields[-1]] = values
                matlab.savemat(file, {name: struct_array, **added}, long_field_names=True)
            elif name == variable:
                start = file.tell()
                matlab.savemat(file, {name: values, **added})  # no header past a file's start
                # MATLAB stores whole doubles as integers. It sees doubles, and SciPy integers.
                is_double = matlab.whosmat(variable_file)[0][2] == "double"
                if is_double and target.dtype == source.samples.dtype:
                    _patch_bytes(file, start + _CLASS_OFFSET, _DOUBLE)
            elif name not in added:
                if name == _OBJECTS_DATA_NAME:
                    _patch_bytes(file, _OBJECTS_OFFSET, struct.pack("<Q", file.tell()))
                file.write(variable_file.getbuffer()[_HEADER_SIZE:])


def _patch_bytes(file: BinaryIO, position: int, content: bytes) -> None:
    file.seek(position)
    file.write(content)
    file.seek(0, 2)


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEADER_SIZE)
