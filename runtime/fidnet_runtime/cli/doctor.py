"""fidnet doctor"""

import json
import platform
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import click

from fidnet_runtime.backends import open_backend
from fidnet_runtime.backends.device_selection import open_gpu_graphs
from fidnet_runtime.backends.gpu import find_gpu, has_gpu
from fidnet_runtime.cli.base import Command
from fidnet_runtime.cli.options import JSON, MODEL
from fidnet_runtime.core.errors import BackendError
from fidnet_runtime.core.resources import count_cpu_cores
from fidnet_runtime.model.file import DEFAULT_MODEL, ModelFile
from fidnet_runtime.version import VERSION


@click.command(cls=Command)
@MODEL
@JSON
def doctor(model: Path | None, as_json: bool) -> None:
    """Try every backend: its parity and speed on the model's probe, or what would fix it."""
    # Imported here, or every command would start later.
    from fidnet_runtime.backends.diagnosis import diagnose_backends
    from fidnet_runtime.model.camera_graph import read_exported_file

    diagnoses = diagnose_backends(file := read_exported_file(model or DEFAULT_MODEL))
    default = next((diagnosis.name for diagnosis in diagnoses if not diagnosis.problem), None)
    metadata = {
        "fidnet": VERSION,
        "python": platform.python_version(),
        "cpu": f"{platform.machine()}, {count_cpu_cores()} cores",
        "gpu": _describe_gpu(),
        "gpu_arrays": _check_gpu_graphs(file)
        if has_gpu() and isinstance(file, ModelFile)
        else None,
        "default": default,
    }
    if as_json:
        backends = [
            {**asdict(diagnosis), "usable": not diagnosis.problem} for diagnosis in diagnoses
        ]
        click.echo(json.dumps({**metadata, "backends": backends}))
    else:
        for name, value in metadata.items():
            click.echo(f"{name:13}{value or 'none'}")
        for diagnosis in diagnoses:
            result = f"{diagnosis.device}: {diagnosis.parity_db} dB parity, "
            result += f"{diagnosis.probe_ms} ms on the probe"
            versions = ", ".join(map(" ".join, diagnosis.versions.items())) or "not installed"
            lines = [
                f"unusable: {diagnosis.problem}" if diagnosis.problem else result,
                versions,
                diagnosis.warning,
            ]
            click.echo(f"\n{diagnosis.name:13}" + f"\n{'':13}".join(filter(None, lines)))
    if default is None:
        sys.exit(1)


def _check_gpu_graphs(model: ModelFile) -> str:
    try:
        with closing(open_backend(model)) as backend:
            open_gpu_graphs(backend, is_required=True)
    except BackendError as error:
        return str(error)
    return "the graphs passed their self-check on CuPy's buffers"


def _describe_gpu() -> str | None:
    try:
        gpu = find_gpu()
    except BackendError:
        return None
    return f"{gpu.name}, compute capability {'.'.join(map(str, gpu.compute_capability))}"
