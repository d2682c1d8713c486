"""fidnet doctor"""

import json
import platform
import sys
from dataclasses import asdict
from pathlib import Path

import click

from fidnet_runtime.backends.gpu import find_gpu
from fidnet_runtime.cli.base import Command
from fidnet_runtime.cli.options import JSON, MODEL
from fidnet_runtime.core.errors import BackendError
from fidnet_runtime.core.resources import count_cpu_cores
from fidnet_runtime.model.file import DEFAULT_MODEL
from fidnet_runtime.version import VERSION


@click.command(cls=Command)
@MODEL
@JSON
def doctor(model: Path | None, as_json: bool) -> None:
    """Try every backend: the check and the time of each engine, or what would fix it."""
    # Imported here, or every command would start later.
    from fidnet_runtime.diagnosis import diagnose_backends
    from fidnet_runtime.model.camera_graph import read_exported_file

    diagnoses = diagnose_backends(read_exported_file(model or DEFAULT_MODEL))
    default = next((diagnosis.name for diagnosis in diagnoses if not diagnosis.problem), None)
    metadata = {
        "fidnet": VERSION,
        "python": platform.python_version(),
        "system": platform.platform(),
        "cpu": f"{platform.machine()}, {count_cpu_cores()} cores",
        "gpu": _describe_gpu(),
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
            engines = diagnosis.pipeline.engines if diagnosis.pipeline else []
            lines = [
                f"unusable: {diagnosis.problem}" if diagnosis.problem else result,
                versions,
                diagnosis.warning,
                *(
                    f"{check.name:20}{check.problem or 'passed'}, {check.milliseconds} ms"
                    for check in engines
                ),
            ]
            click.echo(f"\n{diagnosis.name:13}" + f"\n{'':13}".join(filter(None, lines)))
    if default is None:
        sys.exit(1)


def _describe_gpu() -> str | None:
    try:
        gpu = find_gpu()
    except BackendError:
        return None
    return (
        f"{gpu.name}, compute capability {gpu.capability}, {gpu.memory_bytes / 2**30:.1f} GiB, "
        f"driver for CUDA {gpu.cuda_version}"
    )
