"""fidnet build"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from fidnet_runtime.backends.cache import find_cache_directory
from fidnet_runtime.backends.gpu import has_gpu
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.options import MODEL, OVERLAP, OVERWRITE, TILE
from fidnet_runtime.core.arrays import check_size
from fidnet_runtime.core.atomic import check_destination
from fidnet_runtime.core.errors import BackendError, InputError
from fidnet_runtime.model.camera_graph import read_exported_file
from fidnet_runtime.model.engine_file import ENGINE_SUFFIXES, get_description_path
from fidnet_runtime.model.file import DEFAULT_MODEL, ModelFile
from fidnet_runtime.options import DenoiserOptions
from fidnet_runtime.processor import RowProcessor


@click.command(cls=Command)
@MODEL
@click.option("--columns", type=click.IntRange(1), help="The pixels in a camera's row.")
@click.option("--bands", type=click.IntRange(1), help="The samples in its pixel.")
@click.option("--camera", type=PATH, help="Take both sizes from this file of fidnet fit.")
@TILE
@OVERLAP
@click.option("-o", "--output", type=PATH, help="Write an engine file, such as best.engine.")
@OVERWRITE
def build(
    model: Path | None,
    columns: int | None,
    bands: int | None,
    output: Path | None,
    overwrite: bool,
    **settings: Any,
) -> None:
    """Build and check TensorRT engines: all that the runtime needs, or one engine file.

    Without sizes, they serve any file of up to 512 bands, and rows of up to 1,056 columns.
    """
    # Imported here, or every command would start later.
    from fidnet_runtime.backends.tensorrt.export import export_engine

    exported = read_exported_file(path := model or DEFAULT_MODEL)
    if isinstance(exported, ModelFile) and output is None:
        options = DenoiserOptions(path, "tensorrt", **settings)
        click.echo(_build_runtime_engines(options, columns, bands))
        return
    if any(value is not None for value in (columns, bands, *settings.values())):
        raise InputError("an engine file has fixed shapes; give only --model and -o")
    output = output or path.with_suffix(".engine")
    for target in (output, get_description_path(output)):
        check_destination(target, path, overwrite=overwrite or output.suffix in ENGINE_SUFFIXES)
    click.echo(export_engine(exported, output))


def _build_runtime_engines(
    options: DenoiserOptions, column_count: int | None, band_count: int | None
) -> str:
    if not has_gpu():
        raise BackendError(
            "no NVIDIA GPU was found, and the runtime's engines are built where they run; check "
            "the driver with nvidia-smi"
        )
    if (column_count is None) != (band_count is None):
        raise InputError("a camera has two sizes; give both --columns and --bands")
    check_size((band_count or 1, 1, column_count or 1))
    with closing(RowProcessor(options, True, _show_progress)) as processor:
        frame_shape = processor.camera.frame_shape if processor.camera else (1, 1)
        shape = band_count or frame_shape[1], column_count or frame_shape[0]
        for is_online in (False, True):
            processor.prepare_engines(*shape, is_online)
        if (directory := find_cache_directory("engines")) is None:
            raise BackendError("there is no writable cache directory; set XDG_CACHE_HOME to one")
        return (
            f"{processor.backend.description} passed its self-check; the engines are in {directory}"
        )


def _show_progress(names: Sequence[str]) -> Iterator[str]:
    options: dict[str, Any] = {"show_pos": True, "item_show_func": lambda name: name}
    with click.progressbar(names, label="Engines", file=sys.stderr, **options) as progress_bar:
        yield from progress_bar
