"""Opens HDF5 files for writing."""

import io
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fidnet_runtime.io import cf
from fidnet_runtime.io.hdf5.contents import iterate_links
from fidnet_runtime.io.source import Target


class _ErrorDeferringFile(io.FileIO):
    """HDF5 crashes when it closes a file whose writes failed, so errors are deferred."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        view = remainder = memoryview(content).cast("B")
        try:
            while remainder:
                remainder = remainder[super().write(remainder) :]
        except OSError as error:
            self.failure = error
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = error
            return size or 0


@contextmanager
def open_output(path: Path, mode: str) -> Iterator[h5py.File]:
    with _ErrorDeferringFile(path, "w+" if mode == "w" else "r+") as raw_file:
        try:
            with h5py.File(raw_file, mode, track_order=True if mode == "w" else None) as file:
                yield file
        finally:
            if raw_file.failure:
                raise raw_file.failure


@contextmanager
def open_copy(path: Path, target: Target) -> Iterator[h5py.File]:
    """Copy the source file to `path` and open it, with the cube in the target's type."""
    shutil.copyfile(target.source.entry.converted_path or target.source.path, path)
    assert target.source.entry.arrangement
    with open_output(path, "r+") as file:
        for name in target.source.entry.arrangement.names:
            old = file[name]
            changes = cf.compute_attribute_changes(old.dtype, old.attrs, target, is_copy=True)
            is_same = cf.get_sample_dtype(old.dtype, old.attrs).name == target.dtype.name
            # Writing to a virtual data set would change the files behind it.
            if not is_same or old.is_virtual:
                _recreate_dataset(old, old.dtype if is_same else target.dtype)
            set_attributes(file[name], changes)
        yield file


def set_attributes(dataset: h5py.Dataset, attributes: Mapping[str, Any]) -> None:
    """Set attributes; None removes one. Text has a fixed length, which netCDF readers need."""
    for key, value in attributes.items():
        dataset.attrs.pop(key, None)
        if value is not None:
            is_text = isinstance(value, str)
            dataset.attrs[key] = np.bytes_(value.encode(errors="replace")) if is_text else value


def _recreate_dataset(old: h5py.Dataset, dtype: np.dtype[Any]) -> None:
    file, scales = old.file, [axis.values() for axis in old.dims]
    names = [
        name
        for name, link, dataset in iterate_links(file)
        if dataset == old and isinstance(link, h5py.HardLink)
    ]
    for axis, attached in zip(old.dims, scales, strict=True):
        for scale in attached:
            axis.detach_scale(scale)
    storage = ("chunks", "compression", "compression_opts", "shuffle", "fletcher32", "maxshape")
    options = {option: getattr(old, option) for option in storage} if old.chunks else {}
    if options.get("compression") == "unknown":  # a plugin's, whose settings suit the old type
        options |= {"compression": "gzip", "compression_opts": 1}
    attributes = [(key, old.attrs[key], old.attrs.get_id(key).dtype) for key in old.attrs]
    shape = old.shape
    for name in names:
        del file[name]
    old.id.close()  # only now can the file use its space again
    new = file.create_dataset(names[0], shape, dtype, **options)
    for name in names[1:]:
        file[name] = new
    for key, value, attribute_dtype in attributes:
        if key != "DIMENSION_LIST":
            new.attrs.create(key, value, dtype=attribute_dtype)
    for axis, attached in zip(new.dims, scales, strict=True):
        for scale in attached:
            axis.attach_scale(scale)
