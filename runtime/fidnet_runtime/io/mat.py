"""MATLAB files. A .mat result is a copy of its .mat source with only the cube replaced."""

import math
import re
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
from scipy.io import matlab

from fidnet_runtime.core.arrays import DEFAULT_LAYOUT, Array, check_cube
from fidnet_runtime.core.axes import select_cube_axes
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.io import chunks, container, mat_v5
from fidnet_runtime.io.hdf5 import output as hdf5_output
from fidnet_runtime.io.hdf5.contents import Contents, list_virtual_sources
from fidnet_runtime.io.mat_v5 import MATLAB_DTYPES, MAX_IN_MEMORY_BYTES
from fidnet_runtime.io.metadata import PROVENANCE_KEYS, to_text
from fidnet_runtime.io.source import (
    ContainerEntry,
    DroppedContent,
    Request,
    Samples,
    Source,
    Target,
    Variable,
    write_blocks,
)
from fidnet_runtime.io.stored import Arrangement, StoredCube

_IMAGE_SIZE = ("nRow", "nCol")  # beside the bands x pixels matrices of the unmixing data sets


def open_source(path: Path, request: Request) -> Source:
    file = request.exit_stack.enter_context(h5py.File(path)) if h5py.is_hdf5(path) else None
    contents = Contents(file) if file else None
    stored, unconvertible = (
        _list_variables_v73(contents) if contents else mat_v5.list_variables(path)
    )
    variables = _reshape_matrices(stored)
    with contents.explain_external_links() if contents else nullcontext():
        name = container.choose_variable(variables, request.variable)
    full_variable, auxiliary_arrays = variables[name], container.AuxiliaryArrays(variables, name)
    cube = full_variable.select_axes(axes := select_cube_axes(full_variable.shape))
    check_cube(cube.shape, cube.dtype)
    is_matrix = full_variable.shape != stored[name].shape
    requested = DEFAULT_LAYOUT if is_matrix else request.layout
    layout, evidence = container.find_layout(auxiliary_arrays, cube.shape, requested)
    metadata, arrangement = auxiliary_arrays.read_metadata(cube.shape[layout.index("b")]), None
    samples: Samples
    if file:
        list_virtual_sources(file[name])
        metadata.other.update(
            {
                key: to_text(full_variable.attributes[key])
                for key in full_variable.attributes.keys() & PROVENANCE_KEYS
            }
        )
        reversed_axes = [len(full_variable.shape) - 1 - axis for axis in reversed(axes)]
        # MATLAB's axes are HDF5's in reverse.
        arrangement = Arrangement([name], reversed_axes, layout[::-1])
    if arrangement and not is_matrix:
        layout = arrangement.layout
        samples, multiple = chunks.prepare_row_access(
            StoredCube(file, arrangement, cube.dtype), layout, request
        )
    elif math.prod(cube.shape) * cube.dtype.itemsize > MAX_IN_MEMORY_BYTES:
        raise InputError(
            "its cube exceeds the 2 GB that can be loaded; save a 3-D array with -v7.3"
        )
    else:
        samples, multiple = cube.load(), 1
    siblings = {key: variable for key, variable in stored.items() if key != name}
    return Source(
        "mat",
        (path,),
        samples,
        layout,
        metadata,
        evidence,
        multiple,
        ContainerEntry(name, siblings, arrangement, is_matrix),
        DroppedContent(unconvertible),
        singleton_axes=tuple(axis for axis in range(len(full_variable.shape)) if axis not in axes),
    )


def _reshape_matrices(variables: dict[str, Variable]) -> dict[str, Variable]:
    if not all(name in variables and variables[name].shape == (1, 1) for name in _IMAGE_SIZE):
        return dict(variables)
    rows, columns = (int(variables[name].load().item()) for name in _IMAGE_SIZE)

    def reshape_matrix(matrix: Variable) -> Variable:
        bands, *pixels = matrix.shape
        if bands == 1 or pixels != [rows * columns]:
            return matrix
        shape = (rows, columns, bands)
        return replace(matrix, shape=shape, load=lambda: matrix.load().T.reshape(shape, order="F"))

    return {name: reshape_matrix(variable) for name, variable in variables.items()}


def _list_variables_v73(contents: Contents) -> tuple[dict[str, Variable], tuple[str, ...]]:
    """Return the numeric arrays, with their axes in MATLAB's order, and the names of the rest."""

    def reverse_axes(item: Variable) -> Variable:
        return replace(item, shape=item.shape[::-1], load=lambda: item.load().T, dimensions=())

    named = {name: item for name, item in contents.variables.items() if not name.startswith("#")}
    numeric = {
        name: reverse_axes(item)
        for name, item in named.items()
        if MATLAB_DTYPES.get(to_text(item.attributes.get("MATLAB_class", "double")), "str")
        not in ("str", "bool")
    }
    unconvertible_names = [
        name for name in (*named, *contents.unconvertible) if name not in numeric
    ]
    return numeric, tuple(name for name in unconvertible_names if not name.startswith("#"))


def _is_copy(target: Target) -> bool:
    return target.source.format == "mat"


def check_target(target: Target) -> None:
    if target.dtype.name == "float16":
        raise InputError("a MAT file cannot hold float16; add `dtype='float32'`")
    if _is_copy(target) and h5py.is_hdf5(target.source.path):
        return
    if target.size > MAX_IN_MEMORY_BYTES:
        raise InputError("a MAT 5 file cannot hold a cube over 2 GB; write a .h5 or .npy file")
    if _is_copy(target):
        mat_v5.check_copy(target.source)


def write_target(paths: list[Path], target: Target, blocks: Iterable[Array]) -> None:
    source = target.source
    if not _is_copy(target):
        variables = dict(container.iterate_auxiliary_arrays(target))
        variables[container.get_cube_name(target)] = _assemble_array(target, target.layout, blocks)
        matlab.savemat(paths[0], _convert_to_identifiers(variables), appendmat=False)
    elif not h5py.is_hdf5(source.path):
        cube = np.expand_dims(_assemble_array(target, source.layout, blocks), source.singleton_axes)
        mat_v5.write_copy(paths[0], cube, target)
    else:
        assert source.entry.arrangement
        with hdf5_output.open_copy(paths[0], target) as file:
            dataset, name = file[source.entry.variable], target.dtype.name
            matlab_class = {"float64": "double", "float32": "single"}.get(name, name)
            hdf5_output.set_attributes(dataset, {"MATLAB_class": matlab_class})
            if source.entry.is_matrix:
                dataset[...] = _assemble_array(target, source.layout, blocks).T
            else:
                stored = StoredCube(file, source.entry.arrangement, target.dtype)
                chunks.write_rows(stored, source.layout, blocks, paths[0].parent)


def _assemble_array(target: Target, layout: str, blocks: Iterable[Array]) -> Array:
    values = np.empty(target.get_shape(layout), target.dtype, order="F")
    write_blocks(values, layout, blocks)
    is_matrix = target.source.entry.is_matrix
    return values.reshape(-1, values.shape[2], order="F").T if is_matrix else values


def _convert_to_identifiers(variables: dict[str, Array]) -> dict[str, Array]:
    """MATLAB takes no other names, and SciPy drops those that start with "_"."""
    renamed: dict[str, Array] = {}
    for name, values in reversed(variables.items()):
        name = re.sub(r"^(?![A-Za-z])", "x", re.sub(r"\W", "_", name[-60:], flags=re.ASCII))
        while name in renamed:
            name += "_"
        renamed[name] = values
    return renamed
