"""What an HDF5 file holds, and what it only points to."""

import importlib
import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.io.hdf5.netcdf import find_default_fill
from fidnet_runtime.io.metadata import to_text
from fidnet_runtime.io.products import name_hyperspy_axes
from fidnet_runtime.io.source import Variable


def iterate_links(
    group: h5py.Group, seen: set[Any] | None = None
) -> Iterator[tuple[str, Any, Any]]:
    """Yield every path, its link and its data set. Links to other files are not followed."""
    seen = {group.id} if seen is None else seen
    for name in group:
        link = group.get(name, getlink=True)
        item = None if isinstance(link, h5py.ExternalLink) else group.get(name)
        if not isinstance(item, h5py.Group):
            is_local = isinstance(item, h5py.Dataset) and item.file == group.file
            yield f"{group.name}/{name}".lstrip("/"), link, item if is_local else None
        elif item.id not in seen and isinstance(link, h5py.HardLink):
            seen.add(item.id)
            yield from iterate_links(item, seen)


def _load(dataset: h5py.Dataset) -> Array:
    if h5py.check_string_dtype(dataset.dtype):
        return np.asarray(dataset.asstr("utf-8", "replace")[()], str)
    _load_filters(dataset)
    return np.asarray(dataset[()])


class Contents:
    """The arrays of a file, under every name that they have.

    Attributes:
        external_names: the arrays whose samples lie in other files.
        unconvertible: those, and whatever else no other format can be given.
    """

    def __init__(self, file: h5py.File, is_netcdf: bool = False) -> None:
        self.variables: dict[str, Variable] = {}
        self.external_names: list[str] = []
        self.unconvertible: list[str] = []
        self._file, self._is_netcdf, self._linked_files = file, is_netcdf, []
        for name, link, dataset in iterate_links(file):
            if isinstance(link, h5py.ExternalLink):
                self._linked_files.append(link.filename)
            if dataset is None or dataset.shape is None or not _is_numeric_or_text(dataset):
                self.unconvertible.append(name)
            elif "not a netCDF variable" not in to_text(dataset.attrs.get("NAME", "")):
                self._add(name, dataset)

    def _add(self, name: str, dataset: h5py.Dataset) -> None:
        is_external = dataset.is_virtual or dataset.external
        if is_external:
            self.external_names.append(name)
            self.unconvertible.append(name)
        load = partial(np.zeros, 0) if is_external else partial(_load, dataset)
        attributes = {key: dataset.attrs[key] for key in dataset.attrs if not key.endswith("_LIST")}
        if self._is_netcdf and dataset.ndim > 2:
            attributes |= find_default_fill(dataset.dtype, attributes)
        self.variables[name] = Variable(
            dataset.shape, dataset.dtype, load, attributes, _find_axis_names(dataset), dataset.id
        )

    def find_nexus_signal(self) -> str | None:
        """Return the cube that a NeXus file names as the one to plot."""
        group = self._file
        for _ in range(3):  # the entry, and its data
            group = group.get(to_text(group.attrs.get("default", ".")), group)
        name = f"{group.name}/{to_text(group.attrs.get('signal', ''))}".lstrip("/")
        if name in self.variables and len(self.variables[name].shape) > 2:
            return name
        # Before 2014, the array itself was marked.
        marked = {
            variable.identity: name
            for name, variable in self.variables.items()
            if to_text(variable.attributes.get("signal")) == "1" and len(variable.shape) > 2
        }
        return marked.popitem()[1] if len(marked) == 1 else None

    @contextmanager
    def explain_external_links(self) -> Iterator[None]:
        """Name the linked files in an error, since the cube may be in one of them."""
        try:
            yield
        except InputError as error:
            if self._linked_files and all(
                len(variable.shape) < 3 for variable in self.variables.values()
            ):
                raise InputError(
                    f"links to other files are not followed; denoise {self._linked_files[0]} itself"
                ) from error
            raise


def _is_numeric_or_text(dataset: h5py.Dataset) -> bool:
    return dataset.dtype.kind in "biufc" or bool(h5py.check_string_dtype(dataset.dtype))


def _find_axis_names(dataset: h5py.Dataset) -> tuple[str, ...]:
    """Return the axis names from netCDF's dimensions, NeXus's axes or HyperSpy's."""
    names = [axis[0].name.rpartition("/")[2] if len(axis) else axis.label for axis in dataset.dims]
    if any(names) or dataset.ndim < 3:
        return tuple(names)
    return _find_nexus_axes(dataset) or name_hyperspy_axes(dataset)


def _find_nexus_axes(dataset: h5py.Dataset) -> tuple[str, ...]:
    """Return the axes that the group or the array lists, or else those with an `axis` number."""
    for owner in (dataset.parent, dataset):
        names = re.findall(r"[^\s:,{}\[\]]+", to_text(owner.attrs.get("axes", "")))
        if len(names) == dataset.ndim:
            return tuple(names)
    if "signal" not in dataset.attrs:
        return ()
    siblings = [
        (name.rpartition("/")[2], item)
        for name, _, item in iterate_links(dataset.parent)
        if item is not None and "axis" in item.attrs
    ]
    siblings.sort(key=lambda sibling: to_text(sibling[1].attrs.get("primary")) == "1")
    numbered = {to_text(item.attrs["axis"]): (name, item.size) for name, item in siblings}
    axes = [numbered.get(str(index + 1)) for index in range(dataset.ndim)]
    # The standard counts from the last axis, but many programs count from the first.
    for order in (axes, axes[::-1]):
        pairs = zip(order, dataset.shape, strict=True)
        if numbered and all(axis[1] in (size, size + 1) for axis, size in pairs if axis):
            return tuple(axis[0] if axis else "" for axis in order)
    return ()


def _load_filters(dataset: h5py.Dataset) -> None:
    storage = dataset.id.get_create_plist()
    for code, _, _, name in map(storage.get_filter, range(storage.get_nfilters())):
        if not h5py.h5z.filter_avail(code) and importlib.util.find_spec("hdf5plugin"):
            importlib.import_module("hdf5plugin")
        if not h5py.h5z.filter_avail(code):
            raise InputError(
                f"it is compressed with HDF5's filter {code} ({to_text(name)[:24] or 'unnamed'}), "
                "which is not installed; run pip install hdf5plugin"
            )


def list_virtual_sources(cube: h5py.Dataset) -> list[Path]:
    """Return the sources of a virtual cube. HDF5 would read a missing one as zeros."""
    _load_filters(cube)
    if cube.external:
        raise InputError(
            f"its samples lie in {cube.external[0][0]}, which is not read; repack it with h5repack"
        )
    files = []
    for source in cube.virtual_sources() if cube.is_virtual else ():
        own = Path(cube.file.filename)
        files.append(path := own if source.file_name == "." else own.parent / source.file_name)
        if not path.is_file():
            raise InputError(f"part of its cube is in {source.file_name}, which is missing")
        with h5py.File(path) as part:
            if source.dset_name not in part:
                raise InputError(f"part of its cube is missing from {source.file_name}")
            _load_filters(part[source.dset_name])
    return files
