"""The fidnet-train command."""

import logging
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from fidnet.training.run_directory import RunDirectory
from fidnet.training.settings import PRESETS, Settings, read_config
from fidnet_runtime.training_api import PATH, Command, require_extra

# Each group begins at this option, and runs until the next group.
OPTION_GROUPS = {
    "data": "The run",
    "variable": "Reading the cubes",
    "patch_size": "Patches, noise and validation",
    "synthetic_share": "Scenes for a network of components",
    "init": "The network",
    "pixel_loss": "Loss, optimizer and length",
    "validate_every": "Intervals and hardware",
}


class GroupedCommand(Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.params:
            if parameter.name in OPTION_GROUPS:
                records = groups[OPTION_GROUPS[parameter.name]] = []
            records += filter(None, [parameter.get_help_record(ctx)])
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)


@click.command(cls=GroupedCommand)
@click.option(
    "--data", type=PATH, help="A directory of cubes, or a data.h5 [default: synthetic scenes]."
)
@click.option("--noisy", type=PATH, help="A real noisy exposure of each cube, under the same name.")
@click.option("--out", type=PATH, required=True, help="The run directory.")
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS)),
    help="[default: default, or fine-tune with --init]",
)
@click.option("--config", type=PATH, help="A JSON file of settings, like a run's settings.json.")
@click.option("--resume", is_flag=True, help="Continue from OUT/last.pt, with its settings.")
@click.option("--pack-only", is_flag=True, help="Write OUT/data.h5, for another machine, and stop.")
def main(
    data: Path | None,
    noisy: Path | None,
    out: Path,
    preset: str | None,
    config: Path | None,
    resume: bool,
    pack_only: bool,
    **options: Any,
) -> None:
    """Train a FIDNet, and write OUT/best.pt and OUT/last.pt.

    Options override the config file, which overrides the preset. Presets are shown where
    they differ. For a network of components, such as the default one, the cubes may be noisy.
    """
    require_extra("train", "torch")
    changes = read_config(config) if config else {}
    changes |= {name: value for name, value in options.items() if value is not None}
    if os.environ.get("RANK", "0") != "0":
        logging.getLogger("fidnet").setLevel(logging.ERROR)  # only rank 0 logs
    from fidnet.training.run import choose_settings, pack_data, train

    if pack_only:
        RunDirectory(out).check_no_existing_run()
        changes = changes if data else {"synthetic_share": 1} | changes
        pack_data(data, RunDirectory(out), choose_settings(preset, changes), noisy)
        click.echo(f"Wrote {RunDirectory(out).pack}")
    else:
        train(data, out, preset, resume, noisy, **changes)


def _format_default(value: Any) -> str:
    return ",".join(value) if isinstance(value, tuple) else "" if value is None else str(value)


for _setting in fields(Settings):
    _shown = _format_default(_setting.default)
    if _setting.name in PRESETS["default"]:
        _shown = f"{_format_default(PRESETS['default'][_setting.name])}; paper: {_shown}"
    main.params.append(
        click.Option(
            [f"--{_setting.name.replace('_', '-')}"],
            type=_setting.metadata["type"],
            help=_setting.metadata["help"],
            show_default=_shown or False,
        )
    )
