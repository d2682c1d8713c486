"""NumPy's .npz archives. A .npz result keeps the other arrays of its .npz source."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from zipfile import ZipFile

import numpy as np

from fidnet_runtime.core.arrays import Array, check_cube
from fidnet_runtime.core.atomic import check_free_space
from fidnet_runtime.core.axes import select_cube_axes
from fidnet_runtime.io import container, npy
from fidnet_runtime.io.source import (
    ContainerEntry,
    DroppedContent,
    Request,
    Source,
    Target,
    Variable,
)

_COPY_BYTES = 2**22


def open_source(path: Path, request: Request) -> Source:
    archive = request.exit_stack.enter_context(ZipFile(path))

    def load(member: str) -> Array:
        with archive.open(member) as file:
            return np.lib.format.read_array(file)

    variables = {}
    for member in archive.namelist():
        if member.endswith(".npy"):
            with archive.open(member) as file:
                shape, _, dtype = npy.read_header(file)
            if dtype.kind in "biufcU":  # pickled members are common, and must not be loaded
                variables[member.removesuffix(".npy")] = Variable(
                    shape, dtype, partial(load, member)
                )
    name = container.choose_variable(variables, request.variable)
    cube, auxiliary_arrays = variables.pop(name), container.AuxiliaryArrays(variables, name)
    cube = cube.select_axes(select_cube_axes(cube.shape))
    check_cube(cube.shape, cube.dtype)
    layout, evidence = container.find_layout(auxiliary_arrays, cube.shape, request.layout)
    check_free_space(
        request.temporary_directory or Path(gettempdir()), archive.getinfo(f"{name}.npy").file_size
    )
    # A member can only be read from its start, so it is unpacked first.
    unpacked = request.exit_stack.enter_context(TemporaryFile(dir=request.temporary_directory))  # noqa: SIM115
    with archive.open(f"{name}.npy") as file:
        shutil.copyfileobj(file, unpacked, _COPY_BYTES)
    unpacked.seek(0)
    metadata = auxiliary_arrays.read_metadata(cube.shape[layout.index("b")])
    source = replace(
        npy.open_array("npz", path, unpacked, layout), metadata=metadata, layout_evidence=evidence
    )
    unread = tuple(
        sorted({member.removesuffix(".npy") for member in archive.namelist()} - {name, *variables})
    )
    return replace(source, entry=ContainerEntry(name, variables), dropped=DroppedContent(unread))


def check_target(target: Target) -> None:
    """Accept any target."""


def write_target(paths: list[Path], target: Target, blocks: Iterable[Array]) -> None:
    is_copy = target.source.format == "npz"
    name = target.source.entry.variable if is_copy else container.get_cube_name(target)
    if is_copy:  # its wavelengths may have shown a layout that nobody named
        with ZipFile(target.source.path) as original, original.open(f"{name}.npy") as file:
            is_reversed = npy.read_header(file)[1]
        target = replace(target, layout=target.source.layout[:: -1 if is_reversed else 1])
    with ZipFile(paths[0], "w") as archive, TemporaryFile(dir=paths[0].parent) as unpacked:
        npy.write_array(unpacked, target, blocks)
        unpacked.seek(0)
        with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
            shutil.copyfileobj(unpacked, file, _COPY_BYTES)
        auxiliaries = (
            container.list_added_arrays(target).items()
            if is_copy
            else container.iterate_auxiliary_arrays(target)
        )
        for name, values in auxiliaries:
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, values, allow_pickle=False)
        if is_copy:
            _copy_other_members(target.source.path, archive)


def _copy_other_members(path: Path, archive: ZipFile) -> None:
    with ZipFile(path) as original:
        for member in original.infolist():
            if member.filename not in archive.namelist():
                with (
                    original.open(member) as old,
                    archive.open(member, "w", force_zip64=True) as new,
                ):
                    shutil.copyfileobj(old, new, _COPY_BYTES)
