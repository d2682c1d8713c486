"""GeoTIFF, through rasterio. A result from a GeoTIFF keeps all its tags, tiles and masks."""

import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import ColorInterp

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.atomic import check_free_space
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.io.envi.grid import as_options
from fidnet_runtime.io.gdal import RasterBands, create_row_window, read_metadata
from fidnet_runtime.io.gdal_environment import open_dataset
from fidnet_runtime.io.metadata import Metadata, sanitize_text
from fidnet_runtime.io.raw import RawArray
from fidnet_runtime.io.source import (
    MAX_BLOCK_BYTES,
    DroppedContent,
    LayoutEvidence,
    Request,
    Source,
    Target,
)
from fidnet_runtime.io.tiff_pages import Pages, find_pages
from fidnet_runtime.tiling.rows import iterate_row_slices, regroup_blocks

_LOSSLESS = ("lzw", "deflate", "zstd", "lzma", "packbits")
_DERIVED_DOMAINS = ("IMAGE_STRUCTURE", "DERIVED_SUBDATASETS", "SUBDATASETS", "OVERVIEWS")
_SIDECAR_SUFFIXES = (".aux.xml", ".ovr", ".msk")
_STRIP_ROWS = 16


def _choose_row_multiple(dataset: Any, itemsize: int) -> int:
    height = int(dataset.block_shapes[0][0])
    return max(1, min(height, MAX_BLOCK_BYTES // (dataset.count * dataset.width * itemsize)))


def open_source(path: Path, request: Request) -> Source:
    dataset, pages = open_dataset(request.exit_stack, path, "GTiff"), find_pages(path)
    if not pages.is_first_page_only:
        return _open_pages(path, pages, request)
    samples = RasterBands(dataset)
    read_pixel_mask = _open_pixel_mask(path, dataset, pages, request.exit_stack)
    extras = {
        "the mask": read_pixel_mask,
        "the control points": dataset.gcps[0],
        "the RPCs": dataset.rpcs,
    }
    sidecars = [Path(f"{path}{suffix}") for suffix in _SIDECAR_SUFFIXES]
    return Source(
        "geotiff",
        (path, *filter(Path.is_file, [*sidecars, path.with_suffix(".tfw")])),
        samples,
        "bhw",
        read_metadata(dataset),
        row_multiple=_choose_row_multiple(dataset, samples.dtype.itemsize),
        read_pixel_mask=read_pixel_mask,
        dropped=DroppedContent(
            tuple(name for name, present in extras.items() if present), pages.dropped
        ),
    )


def _open_pixel_mask(
    path: Path, dataset: Any, pages: Pages, exit_stack: ExitStack
) -> Callable[[slice], Array] | None:
    """Return a reader of the pixels that an alpha band, a mask page or a .msk file excludes."""
    band, mask_path = 1, Path(f"{path}.msk")
    if ColorInterp.alpha in dataset.colorinterp:
        mask, band = dataset, 1 + dataset.colorinterp.index(ColorInterp.alpha)
    elif pages.mask_offset:
        mask = open_dataset(exit_stack, path, "GTiff", prefix=f"GTIFF_DIR:off:{pages.mask_offset}:")
    elif mask_path.is_file():
        try:
            mask = open_dataset(exit_stack, mask_path, "GTiff")
        except rasterio.RasterioIOError as error:
            raise InputError(f"its mask {mask_path.name} is not a TIFF; remove it") from error
    else:
        return None
    if mask is not dataset and (mask.count, mask.shape) != (1, dataset.shape):
        return None
    return lambda rows: np.asarray(mask.read(band, window=create_row_window(mask, rows)) == 0)


def _open_pages(path: Path, pages: Pages, request: Request) -> Source:
    """Open a TIFF of several pages, by copying each page once into a temporary file."""
    file = request.exit_stack.enter_context(TemporaryFile(dir=request.temporary_directory))  # noqa: SIM115
    for offset in pages.offsets:
        with ExitStack() as exit_stack:
            page = RasterBands(
                open_dataset(exit_stack, path, "GTiff", prefix=f"GTIFF_DIR:off:{offset}:")
            )
            if offset == pages.offsets[0]:
                shape = (len(pages.offsets) * page.shape[0], *page.shape[1:])
                samples = RawArray(file, 0, shape, page.dtype)
                metadata = read_metadata(page.dataset)
                check_free_space(request.temporary_directory or Path(gettempdir()), samples.end)
            file.write(page[np.s_[:, :]].data)
    dropped = DroppedContent(always=pages.dropped)
    if len(pages.offsets) == 1:
        return Source("geotiff", (path,), samples, "bhw", metadata, dropped=dropped)
    metadata = Metadata(nodata=metadata.nodata, grid=metadata.grid, other=metadata.other)
    evidence = LayoutEvidence.STATED if request.layout else LayoutEvidence.NONE
    return Source(
        "geotiff", (path,), samples, request.layout or "bhw", metadata, evidence, dropped=dropped
    )


def check_target(target: Target) -> None:
    if target.dtype.name == "float16":
        raise InputError("this GeoTIFF library cannot write float16; add `dtype='float32'`")


def write_target(paths: list[Path], target: Target, blocks: Iterable[Array]) -> None:
    samples, (bands, rows, columns) = target.source.samples, target.source.shape
    is_tiff = target.source.format == "geotiff"
    original = samples.dataset if isinstance(samples, RasterBands) and is_tiff else None
    options: dict[str, Any] = {
        "count": bands,
        "height": rows,
        "width": columns,
        "dtype": target.dtype.name,
    }
    options |= {
        "nodata": target.metadata.nodata,
        "bigtiff": "if_safer",
        "photometric": "minisblack",
    }
    options |= {
        "interleave": "band",
        "blockysize": _STRIP_ROWS,
        **as_options(target.metadata.grid()),
    }
    if original:
        options |= _get_storage_options(original, target)
    with ExitStack() as exit_stack:
        dataset = open_dataset(exit_stack, paths[0], "GTiff", "w", **options)
        if original:
            _copy_tags(original, dataset)
        if target.source.is_calibrated:
            dataset.offsets = [0] * bands
            if not target.source.keeps_scale:
                dataset.scales, dataset.units = [1] * bands, [""] * bands
        if not original or target.source.has_sidecar:
            _write_tags(target.metadata, dataset)
        dataset.update_tags(**{key: sanitize_text(text) for key, text in target.provenance.items()})
        aligned = regroup_blocks(blocks, dataset.block_shapes[0][0])
        for row_slice, block in iterate_row_slices(aligned):
            dataset.write(
                block.astype(target.dtype.name, copy=False),
                window=create_row_window(dataset, row_slice),
            )
            if (
                original
                and target.source.read_pixel_mask
                and ColorInterp.alpha not in original.colorinterp
            ):
                dataset.write_mask(
                    ~target.source.read_pixel_mask(row_slice),
                    window=create_row_window(dataset, row_slice),
                )
    _check_complete(paths[0])


def _get_storage_options(original: Any, target: Target) -> dict[str, Any]:
    profile = original.profile
    options = {"interleave": profile["interleave"]}
    if compression := profile.get("compress"):
        options["compress"] = compression if compression in _LOSSLESS else "deflate"
        options["predictor"] = 3 if target.dtype.kind == "f" else 2
    if (
        profile["tiled"]
        and _choose_row_multiple(original, target.dtype.itemsize) == profile["blockysize"]
    ):
        options |= {key: profile[key] for key in ("tiled", "blockxsize", "blockysize")}
    return options


def _copy_tags(original: Any, dataset: Any) -> None:
    for band in range(original.count + 1):
        for domain in (None, *original.tag_namespaces(band)):
            if domain not in _DERIVED_DOMAINS and not (domain or "").startswith("xml:"):
                tags = original.tags(band, ns=domain)
                current = {key: tags[key] for key in tags if not key.startswith("STATISTICS_")}
                dataset.update_tags(band, domain, **current)
    for name in ("descriptions", "scales", "offsets", "units", "colorinterp"):
        setattr(dataset, name, getattr(original, name))
    if original.gcps[0]:
        dataset.gcps = original.gcps[0], original.gcps[1] or rasterio.CRS()


def _write_tags(metadata: Metadata, dataset: Any) -> None:
    dataset.update_tags(
        **{
            re.sub(r"[:=]|(?<=^ns)$|(?<=^bidx)$", "_", key): value
            for key, value in metadata.other.items()
        }
    )
    lists = {"wavelength": metadata.wavelengths, "fwhm": metadata.fwhm, "bbl": metadata.good_bands}
    units = {"wavelength_units": metadata.wavelength_units} if metadata.wavelength_units else {}
    dataset.update_tags(**units)
    for band in range(dataset.count):
        tags = {key: f"{values[band]:.15g}" for key, values in lists.items() if values is not None}
        dataset.update_tags(band + 1, **tags, **units)
    properties = {
        "descriptions": metadata.band_names,
        "scales": metadata.scales,
        "offsets": metadata.offsets,
    }
    for name, values in properties.items():
        if values is not None:
            setattr(dataset, name, list(values))


def _check_complete(path: Path) -> None:
    """rasterio only logs a failure in the last writes, which GDAL makes as it closes the file."""
    with ExitStack() as exit_stack:
        dataset = open_dataset(exit_stack, path, "GTiff")
        height, width = dataset.block_shapes[0]
        last = f"{(dataset.width - 1) // width}_{(dataset.height - 1) // height}"
        for band in dataset.indexes:
            start, size = (
                int(dataset.get_tag_item(f"BLOCK_{item_name}_{last}", "TIFF", band) or 0)
                for item_name in ("OFFSET", "SIZE")
            )
            if not size or start + size > path.stat().st_size:
                raise OSError("its last block is missing")
