"""NumPy's .npy files."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from fidnet_runtime.core.arrays import DEFAULT_LAYOUT, Array, check_cube
from fidnet_runtime.core.axes import select_cube_axes
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.io.metadata import JOB_KEY, Metadata
from fidnet_runtime.io.raw import RawArray
from fidnet_runtime.io.source import LayoutEvidence, Request, Source, Target, write_blocks

# The header has no field for metadata, so a batch's record follows the samples. NumPy ignores it.
_JOB_PREFIX, _DIGEST_LENGTH = f"\n{JOB_KEY} = ".encode(), 32


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, whether it is in Fortran's order, and the type."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def open_array(name: str, path: Path, file: IO[bytes], layout: str) -> Source:
    """Return the array as it lies in the file, less any extra axes of length 1."""
    full_shape, is_reversed, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError("it holds Python objects; save an array of numbers")
    axes = select_cube_axes(full_shape)
    check_cube(shape := tuple(full_shape[axis] for axis in axes), dtype)
    order = np.s_[:: -1 if is_reversed else 1]
    samples = RawArray(file, file.tell(), shape[order], dtype)
    samples.count_surplus_bytes()
    singletons = tuple(axis for axis in range(len(full_shape)) if axis not in axes)
    return Source(name, (path,), samples, layout[order], singleton_axes=singletons)


def open_source(path: Path, request: Request) -> Source:
    file = request.exit_stack.enter_context(path.open("rb"))
    source = open_array("npy", path, file, request.layout or DEFAULT_LAYOUT)
    file.seek(-len(_JOB_PREFIX) - _DIGEST_LENGTH, 2)
    _, is_recorded, digest = file.read().partition(_JOB_PREFIX)
    other = {JOB_KEY: digest.decode(errors="replace")} if is_recorded else {}
    evidence = LayoutEvidence.STATED if request.layout else LayoutEvidence.NONE
    return replace(source, layout_evidence=evidence, metadata=Metadata(other=other))


def check_target(target: Target) -> None:
    """Accept any target."""


def write_array(file: IO[bytes], target: Target, blocks: Iterable[Array]) -> None:
    shape, descriptor = target.get_shape(target.layout), np.lib.format.dtype_to_descr(target.dtype)
    full_shape = list(shape)
    for axis in target.source.singleton_axes:
        full_shape.insert(axis, 1)
    np.lib.format.write_array_header_1_0(
        file, {"descr": descriptor, "fortran_order": False, "shape": tuple(full_shape)}
    )
    write_blocks(RawArray(file, file.tell(), shape, target.dtype), target.layout, blocks)


def write_target(paths: list[Path], target: Target, blocks: Iterable[Array]) -> None:
    with paths[0].open("wb") as file:
        write_array(file, target, blocks)
        if JOB_KEY in target.provenance:
            file.seek(0, 2)
            file.write(_JOB_PREFIX + target.provenance[JOB_KEY].encode())
