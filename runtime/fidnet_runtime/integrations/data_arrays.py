"""xarray's DataArrays, in memory or backed by Dask. Neither library is needed for anything else."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fidnet_runtime.core.arrays import DEFAULT_LAYOUT, Array, check_cube, index_along_axis
from fidnet_runtime.core.axes import infer_layout, select_cube_axes
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.io.cf import (
    RANGE_KEYS,
    UNIT_ATTRIBUTES,
    get_sample_dtype,
    read_nodata_rules,
)
from fidnet_runtime.io.hdf5.netcdf import find_default_fill
from fidnet_runtime.io.masking import mask_nodata
from fidnet_runtime.io.metadata import Metadata, parse_band_list
from fidnet_runtime.io.source import has_netcdf_suffix

Denoise = Callable[..., Array]

_MARGIN_PIXELS = 4  # pixels, on each side of a chunk
# Of the chunks that are denoised. Each needs one full fit, which its later sections reuse.
_CHUNK_SAMPLE_COUNT, _CHUNK_SIDE_RANGE = 16_000_000, (80, 480)
_PACKING_KEYS = ("dtype", "scale_factor", "add_offset", "_Unsigned")  # would round the result again


def is_data_array(array: object) -> bool:
    return "xarray" in sys.modules and isinstance(array, sys.modules["xarray"].DataArray)


def denoise_data_array(
    array: Any,
    layout: str | None,
    denoise: Denoise,
    dtype: np.dtype[Any],
    is_calibrated: bool,
    may_be_lazy: bool,
) -> Any:
    """`denoise` takes a masked array and a `layout`, and returns an array of `dtype`."""
    names = [str(name) for name in array.dims]
    axes = select_cube_axes(array.shape, names)
    shape, names = tuple(array.shape[axis] for axis in axes), [names[axis] for axis in axes]
    check_cube(shape, array.dtype)
    layout = layout or infer_layout(names) or _get_unnamed_layout(names)
    flags = (array.coords.get(name, array.attrs.get(name)) for name in ("good_wavelengths", "bbl"))
    lists = (
        parse_band_list(np.ravel(flag), shape[layout.index("b")])
        for flag in flags
        if flag is not None
    )
    rules = replace(_find_nodata_rules(array), good_bands=next(lists, None))
    values = array.data[tuple(slice(None) if axis in axes else 0 for axis in range(array.ndim))]
    values = values.astype(get_sample_dtype(array.dtype, array.attrs), copy=False)
    denoise_block = partial(_denoise_block, denoise, layout, rules, is_calibrated)
    if may_be_lazy and array.chunks:
        result = _denoise_lazily(
            denoise_block, values, layout, dtype, cuts_columns=not is_calibrated
        )
    else:
        result = denoise_block(np.asarray(values) if array.chunks else values)
    result = array.copy(
        data=result[tuple(slice(None) if axis in axes else None for axis in range(array.ndim))]
    )
    result.encoding = {
        key: value for key, value in array.encoding.items() if key not in _PACKING_KEYS
    }
    if is_calibrated:
        result.attrs = {
            key: value for key, value in array.attrs.items() if key not in UNIT_ATTRIBUTES
        }
    elif _is_unpacked(array) and rules.valid_range:
        result.attrs = {key: value for key, value in array.attrs.items() if key not in RANGE_KEYS}
        result.attrs["valid_range"] = np.array(rules.valid_range, dtype)
    return result


def _is_unpacked(array: Any) -> bool:
    return bool(array.encoding.keys() & _PACKING_KEYS[1:])


def _find_nodata_rules(array: Any) -> Metadata:
    """Return the fill values and the valid range, in the unit of the DataArray's values.

    xarray unpacks the samples but not their valid range, and ignores netCDF's default fill.
    """
    import xarray

    stored_dtype, attributes = np.dtype(array.encoding.get("dtype", array.dtype)), dict(array.attrs)
    if has_netcdf_suffix(Path(str(array.encoding.get("source")))):
        attributes |= find_default_fill(stored_dtype, array.encoding | attributes)
    if not _is_unpacked(array):
        return read_nodata_rules(array.dtype, attributes)
    packing = {key: array.encoding[key] for key in _PACKING_KEYS[1:] if key in array.encoding}
    rules = read_nodata_rules(stored_dtype, attributes | packing)
    sample_dtype = get_sample_dtype(stored_dtype, packing)
    limits = np.finfo(sample_dtype) if sample_dtype.kind == "f" else np.iinfo(sample_dtype)

    def unpack(values: Any) -> tuple[float, ...]:
        stored = np.clip(values, limits.min, limits.max).astype(sample_dtype).astype(stored_dtype)
        unpacked = xarray.decode_cf(xarray.Dataset({"values": ("index", stored, packing)}))
        return tuple(sorted(unpacked["values"].values.tolist()))

    fills = [] if rules.nodata is None else [rules.nodata, *rules.extra_nodata]
    valid_range = rules.valid_range and unpack(rules.valid_range)
    return Metadata(extra_nodata=unpack(fills), valid_range=valid_range)  # type: ignore[arg-type]


def label_annotation(cube: Any, name: str, values: Array) -> Any:
    """Return three-dimensional `values` with the coordinates of the DataArray `cube`."""
    result = cube.copy(data=values.reshape(cube.shape)).rename(name)
    unit_keys = ("units", "scale_factor") if name == "uncertainty" else ()
    result.attrs = {key: cube.attrs[key] for key in unit_keys if key in cube.attrs}
    result.encoding = {}
    return result


def _get_unnamed_layout(names: list[str]) -> str:
    if not all(name.startswith("dim_") for name in names):
        raise InputError(
            f"the dimensions {', '.join(names)} do not say which is the bands; "
            "rename it to band, or give the layout"
        )
    return DEFAULT_LAYOUT


def _denoise_block(
    denoise: Denoise, layout: str, rules: Metadata, is_calibrated: bool, block: Array
) -> Array:
    if not isinstance(block, np.ndarray):  # on a GPU
        return denoise(block, layout=layout)
    result = denoise(mask_nodata(block, rules, layout.index("b")), layout=layout)
    if is_calibrated:
        return np.asarray(np.ma.filled(result, np.nan))
    values = np.asarray(np.ma.getdata(result))
    if rules.valid_range:
        np.clip(values, *rules.valid_range, out=values, where=~np.ma.getmaskarray(result))
    return values


def _denoise_lazily(
    denoise_block: Denoise, values: Any, layout: str, dtype: np.dtype[Any], cuts_columns: bool
) -> Any:
    """Rechunk, overlap and blend, so that the chunks of `values` leave no seams."""
    from dask.array.overlap import overlap

    bands, rows, columns = (layout.index(axis) for axis in "bhw")
    pixels = _CHUNK_SAMPLE_COUNT // values.shape[bands]
    width = (
        np.clip(math.isqrt(pixels), *_CHUNK_SIDE_RANGE) if cuts_columns else values.shape[columns]
    )
    sides = {
        columns: width,
        rows: np.clip(pixels // min(width, values.shape[columns]), *_CHUNK_SIDE_RANGE),
    }
    chunks = {axis: _split_evenly(values.shape[axis], int(side)) for axis, side in sides.items()}
    split_axes = [axis for axis, sizes in chunks.items() if len(sizes) > 1]
    padded = overlap(
        values.rechunk({bands: -1, **chunks}), dict.fromkeys(split_axes, _MARGIN_PIXELS), "none"
    )
    meta = np.empty((0, 0, 0), dtype)
    result = padded.map_blocks(denoise_block, meta=meta)
    for axis in split_axes:
        sizes = tuple(
            chunks[axis] if index == axis else own for index, own in enumerate(result.chunks)
        )
        result = overlap(result, {axis: 2 * _MARGIN_PIXELS}, "none")
        result = result.map_blocks(_blend_chunk, axis, len(chunks[axis]), chunks=sizes, meta=meta)
    return result.rechunk(values.chunks)


def _split_evenly(size: int, nominal: int) -> tuple[int, ...]:
    return tuple(map(len, np.array_split(range(size), max(1, round(size / nominal)))))


def _blend_chunk(block: Array, axis: int, count: int, block_id: tuple[int, ...] = ()) -> Array:
    """Return a chunk's own pixels.

    At each cut, the block holds both sides' results for the overlap.
    """
    weights = np.linspace(0, 1, 2 * _MARGIN_PIXELS + 2, dtype=block.dtype)[1 + _MARGIN_PIXELS : -1]
    has_previous, has_next = block_id[axis] > 0, block_id[axis] < count - 1
    start, stop = (
        3 * _MARGIN_PIXELS * has_previous,
        block.shape[axis] - 3 * _MARGIN_PIXELS * has_next,
    )
    result = block[index_along_axis(axis, slice(start, stop))].copy()
    for has_neighbor, step in ((has_previous, 1), (has_next, -1)):
        if has_neighbor:
            own, neighbor = (np.moveaxis(array, axis, 0)[::step] for array in (result, block))
            with np.errstate(invalid="ignore"):
                change = neighbor[_MARGIN_PIXELS : 2 * _MARGIN_PIXELS] - own[:_MARGIN_PIXELS]
            own[:_MARGIN_PIXELS] += (
                np.where(np.isfinite(change), change, 0) * (1 - weights)[:, None, None]
            )
    return result
