"""fidnet fit"""

from pathlib import Path
from typing import Any

import click

from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.options import OVERWRITE, reading_options, reference_options
from fidnet_runtime.denoiser import Denoiser
from fidnet_runtime.jobs.fit import fit_camera
from fidnet_runtime.summary import describe_calibration


@click.command(cls=Command)
@click.argument("cubes", metavar="CUBE...", type=PATH, nargs=-1, required=True)
@click.option(
    "-o", "--output", type=PATH, required=True, help="The camera file, such as camera.npz."
)
@reference_options
@reading_options
@OVERWRITE
def fit(cubes: tuple[Path, ...], output: Path, **settings: Any) -> None:
    """Learn a camera and its materials from raw cubes, for --camera."""
    options = {name: settings.pop(name) for name in ("variable", "layout", "nodata", "overwrite")}
    with Denoiser(**settings, wait=False) as denoiser:
        findings = fit_camera(cubes, output, denoiser, **options)
    bands, columns = findings.dead.shape
    click.echo(
        f"Wrote {click.format_filename(output)}: a camera of {columns} columns x {bands} bands, "
        f"with {findings.dead.sum()} dead or hot detector pixels"
    )
    for sentence in describe_calibration(findings):
        click.echo(sentence)
