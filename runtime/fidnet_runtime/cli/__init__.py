"""The fidnet command."""

import sys

import click

from fidnet_runtime.cli.build import build
from fidnet_runtime.cli.demo import demo
from fidnet_runtime.cli.denoise import denoise
from fidnet_runtime.cli.doctor import doctor
from fidnet_runtime.cli.fit import fit
from fidnet_runtime.cli.info import info
from fidnet_runtime.cli.stream import stream
from fidnet_runtime.version import VERSION


@click.group()
@click.version_option(VERSION)
def main() -> None:
    """Denoise hyperspectral cubes."""


for _command in (build, demo, denoise, doctor, fit, info, stream):
    main.add_command(_command)


def run_program() -> None:
    """Run `main` as the whole process."""
    # OpenVINO imports its model converter unless that fails. It takes 0.1 s, and is never used.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    main()
