"""Finds and describes the cube in a tree of arrays: an HDF5 file or a Zarr store."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fidnet_runtime.core.arrays import check_cube
from fidnet_runtime.core.axes import infer_layout, select_cube_axes
from fidnet_runtime.io import cf, chunks, container
from fidnet_runtime.io.container import AuxiliaryArrays
from fidnet_runtime.io.products import find_product, join_metadata
from fidnet_runtime.io.source import ContainerEntry, LayoutEvidence, Request, Source, Variable
from fidnet_runtime.io.stored import Arrangement, StoredCube

logger = logging.getLogger(__name__)


def open_tree(
    format_name: str,
    path: Path,
    root: Any,
    variables: Mapping[str, Variable],
    request: Request,
    inspect: Callable[[Any], list[Path]] = lambda _: [],
) -> Source:
    """Return the cube's source. `inspect` raises on an unreadable array, or lists its files."""
    requested = request.variable and container.choose_variable(variables, request.variable)
    product, names = find_product(variables if format_name == "hdf5" else {}, requested)
    names = names or [container.choose_variable(variables, None)]
    files = [file for name in names for file in inspect(root[name])]
    axes = select_cube_axes(variables[names[0]].shape, variables[names[0]].dimensions)
    cubes = [variables[name].select_axes(axes) for name in names]
    check_cube(cubes[0].shape, cubes[0].dtype)
    auxiliaries_by_part = [AuxiliaryArrays(variables, name) for name in names]
    named = infer_layout(cubes[0].dimensions)
    declared = product.layout or cf.find_declared_layout(cubes[0], auxiliaries_by_part[0])
    stated = declared or request.layout or named
    if not declared and named and stated and named.index("b") != stated.index("b"):
        logger.warning("%s is read as %s, though its dimensions suggest %s", path, stated, named)
    layout, evidence = container.find_layout(auxiliaries_by_part[0], cubes[0].shape, stated)
    if evidence is LayoutEvidence.STATED and not declared:
        evidence = LayoutEvidence.INDIRECT
    parts = [
        product.describe(
            root[name], cf.read_metadata(cube, layout, auxiliary_arrays, dict(root.attrs))
        )
        for name, cube, auxiliary_arrays in zip(names, cubes, auxiliaries_by_part, strict=True)
    ]
    arrangement = Arrangement(names, axes, layout, product.is_descending)
    stored = StoredCube(root, arrangement, cf.get_sample_dtype(cubes[0].dtype, cubes[0].attributes))
    samples, multiple = chunks.prepare_row_access(stored, layout, request)
    identities = {variables[name].identity for name in names}
    siblings = {
        name: variable
        for name, variable in variables.items()
        if name not in names and (variable.identity is None or variable.identity not in identities)
    }
    metadata = join_metadata(parts, product.is_descending)
    entry = ContainerEntry(names[0], siblings, arrangement)
    return Source(format_name, (path, *files), samples, layout, metadata, evidence, multiple, entry)
