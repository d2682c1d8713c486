"""fidnet build"""

from contextlib import closing
from pathlib import Path

import click

from fidnet_runtime.backends import open_backend
from fidnet_runtime.backends.device_selection import open_gpu_graphs
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.options import MODEL, OVERWRITE
from fidnet_runtime.core.atomic import check_destination
from fidnet_runtime.model.file import DEFAULT_MODEL, ModelFile
from fidnet_runtime.model.graphs import GRAPHS


@click.command(cls=Command)
@MODEL
@click.option("-o", "--output", type=PATH, help="Write a plain engine file, such as best.engine.")
@OVERWRITE
def build(model: Path | None, output: Path | None, overwrite: bool) -> None:
    """Build and check TensorRT engines: the runtime's own, or a file for other programs."""
    # Imported here, or every command would start later.
    from fidnet_runtime.backends.engine_file import ENGINE_SUFFIXES, write_engine_file
    from fidnet_runtime.model.camera_graph import read_exported_file

    exported = read_exported_file(path := model or DEFAULT_MODEL)
    if isinstance(exported, ModelFile) and output is None:
        click.echo(_build_runtime_engines(exported))
        return
    output = output or path.with_suffix(".engine")
    check_destination(output, path, overwrite=overwrite or output.suffix in ENGINE_SUFFIXES)
    click.echo(write_engine_file(exported, output))


def _build_runtime_engines(model: ModelFile) -> str:
    from fidnet_runtime.backends.engine import prepare_engine
    from fidnet_runtime.backends.tensorrt_graphs import TensorRTGraphs

    location = prepare_engine(model)
    with closing(open_backend(model, "tensorrt")) as backend:
        engine = open_gpu_graphs(backend, is_required=True)
        assert isinstance(engine, TensorRTGraphs)
        for name in GRAPHS:
            engine.load_graph(name, {})
    return f"{location}; it passed its self-check"
