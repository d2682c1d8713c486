"""What only the netCDF library knows: the classic formats, and the default fill values."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from fidnet_runtime.core.errors import InputError
from fidnet_runtime.io.cf import DEFAULT_FILL_KEY

MAX_COPY_BYTES = 64_000_000


def find_default_fill(dtype: np.dtype[Any], attribute_names: Collection[str]) -> dict[str, Any]:
    """Return the value of unwritten samples, as an attribute, if the library would mask them."""
    if dtype.itemsize == 1 or {"_FillValue", "_Unsigned"} & {*attribute_names}:
        return {}
    from netCDF4 import default_fillvals

    return {DEFAULT_FILL_KEY: default_fillvals.get(dtype.str[1:])}


def convert_classic(source_path: Path, target_path: Path) -> None:
    """Copy a classic netCDF file to netCDF-4, with its samples and attributes as stored."""
    import netCDF4

    with (
        netCDF4.Dataset(source_path.absolute()) as source,
        netCDF4.Dataset(target_path, "w") as target,
    ):
        # The library reads the missing part of a truncated file as zeros.
        size = sum(item.size * item.dtype.itemsize for item in source.variables.values())
        if size > source_path.stat().st_size:
            raise InputError(f"it is cut off, before {size:,} bytes of samples; copy it again")
        target.setncatts(source.__dict__)
        for name, dimension in source.dimensions.items():
            target.createDimension(name, len(dimension))
        for name, variable in source.variables.items():
            attributes = dict(variable.__dict__)
            fill = attributes.pop("_FillValue", None)
            copy = target.createVariable(name, variable.dtype, variable.dimensions, fill_value=fill)
            copy.setncatts(attributes)
            for item in (variable, copy):
                item.set_auto_maskandscale(False)
                item.set_auto_chartostring(False)
            length = variable.shape[0] if variable.shape else 1
            step = max(
                1, length * MAX_COPY_BYTES // max(1, variable.size * variable.dtype.itemsize)
            )
            for start in range(0, length, step):
                index = slice(start, min(start + step, length)) if variable.shape else ...
                copy[index] = variable[index]
