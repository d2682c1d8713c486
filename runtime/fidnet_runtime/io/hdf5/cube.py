"""HDF5 and netCDF-4. A result from such a source is its copy, with only the cube replaced."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import h5py
import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.atomic import check_free_space
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.io import cf, chunks, container
from fidnet_runtime.io.hdf5.contents import Contents, list_virtual_sources
from fidnet_runtime.io.hdf5.netcdf import convert_classic
from fidnet_runtime.io.hdf5.output import open_copy, open_output, set_attributes
from fidnet_runtime.io.hierarchy import open_tree
from fidnet_runtime.io.source import DroppedContent, Request, Source, Target, has_netcdf_suffix
from fidnet_runtime.io.stored import Arrangement, StoredCube


def open_source(path: Path, request: Request) -> Source:
    converted_path = None
    with path.open("rb") as raw_file:
        if raw_file.read(3) == b"CDF":
            check_free_space(request.temporary_directory or Path(gettempdir()), path.stat().st_size)
            directory = TemporaryDirectory(prefix=".fidnet-", dir=request.temporary_directory)
            converted_path = Path(request.exit_stack.enter_context(directory), "converted.nc")
            convert_classic(path, converted_path)
    file = request.exit_stack.enter_context(h5py.File(converted_path or path))
    is_netcdf = has_netcdf_suffix(path) or "_NCProperties" in file.attrs
    contents = Contents(file, is_netcdf)
    request = replace(request, variable=request.variable or contents.find_nexus_signal())
    with contents.explain_external_links():
        source = open_tree("hdf5", path, file, contents.variables, request, list_virtual_sources)
    siblings = {
        name: variable
        for name, variable in source.entry.siblings.items()
        if name not in contents.external_names
    }
    entry = replace(
        source.entry, siblings=siblings, is_netcdf=is_netcdf, converted_path=converted_path
    )
    unconvertible = tuple(name for name in contents.unconvertible if name != entry.variable)
    return replace(source, entry=entry, dropped=DroppedContent(unconvertible))


def check_target(target: Target) -> None:
    if has_netcdf_suffix(target.path) and target.dtype == np.float16:
        raise InputError("netCDF cannot hold float16; add `dtype='float32'`")
    suffix = target.path.suffix.lower()
    if suffix in (".hspy", ".nxs") and suffix != target.source.path.suffix.lower():
        raise InputError(f"only a {suffix} file can be written as {suffix}; write .h5")


def write_target(paths: list[Path], target: Target, blocks: Iterable[Array]) -> None:
    is_copy = target.source.is_copied_to(target.path, "hdf5")
    with open_copy(paths[0], target) if is_copy else open_output(paths[0], "w") as file:
        arrangement = target.source.entry.arrangement if is_copy else _create_layout(file, target)
        assert arrangement
        stored = StoredCube(file, arrangement, target.dtype)
        chunks.write_rows(stored, arrangement.layout, blocks, paths[0].parent)


def _create_layout(file: h5py.File, target: Target) -> Arrangement:
    """Create the cube with named axes and CF attributes, which also make it a netCDF-4 file."""
    # GDAL and most netCDF tools expect bands first.
    layout = "bhw" if has_netcdf_suffix(target.path) else target.layout
    name, (cube, auxiliaries) = container.get_cube_name(target), cf.create_variables(target, layout)
    dataset = file.create_dataset(name, cube.shape, cube.dtype)
    set_attributes(dataset, cube.attributes)
    for key in [*cube.dimensions, *auxiliaries]:
        if key not in file:
            values = auxiliaries[key].load()
            file[key] = values.astype(h5py.string_dtype()) if values.dtype.kind == "U" else values
            set_attributes(file[key], auxiliaries[key].attributes)
    for axis, key in zip(dataset.dims, cube.dimensions, strict=True):
        file[key].make_scale(key)
        axis.attach_scale(file[key])
    for key, variable in auxiliaries.items():
        if key not in cube.dimensions and variable.dimensions:
            file[key].dims[0].attach_scale(file[variable.dimensions[0]])
    return Arrangement([name], range(3), layout)
