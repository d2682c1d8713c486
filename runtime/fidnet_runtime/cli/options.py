"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from fidnet_runtime.backends import BACKEND_NAMES
from fidnet_runtime.cli.base import PATH
from fidnet_runtime.core.arrays import LAYOUTS
from fidnet_runtime.engines import DEVICES

Function = TypeVar("Function", bound=Callable[..., object])

OVERWRITE = click.option("--overwrite", is_flag=True, help="Replace outputs that exist.")
JSON = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
MODEL = click.option(
    "--model", type=PATH, help="An .onnx or .engine file from fidnet-export [default: bundled]."
)
BACKEND = click.option(
    "--backend",
    type=click.Choice(BACKEND_NAMES),
    help="Use this engine or fail [default: fastest].",
)
TILE = click.option("--tile", type=int, help="Longest side of a tile [default: suits the model].")
OVERLAP = click.option(
    "--overlap", type=int, help="Minimum overlap of tiles [default: suits the model]."
)
DTYPE_CHOICE = click.Choice(
    [f"{kind}int{bits}" for bits in (8, 16, 32, 64) for kind in ("u", "")] + ["float32", "float64"]
)


def _require_single_value(
    _context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> str | None:
    if len(values) > 1:
        raise click.BadParameter("give it once, and run again for each other cube.", param=option)
    return values[0] if values else None


def _combine_options(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def add_all(command: Function) -> Function:
        for option in reversed(options):
            command = option(command)
        return command

    return add_all


reading_options = _combine_options(
    click.option(
        "--variable",
        multiple=True,
        callback=_require_single_value,
        help="The cube's name in a file that holds several.",
    ),
    click.option(
        "--layout",
        type=click.Choice(LAYOUTS, case_sensitive=False),
        help="Axis order of bare arrays: h is rows, w is columns, b is bands [default: hwb].",
    ),
    click.option(
        "--nodata", type=float, help="A value that marks no-data samples, besides the file's."
    ),
)
reference_options = _combine_options(
    click.option("--dark", type=PATH, help="The camera's dark reference: a frame, or many rows."),
    click.option("--white", type=PATH, help="Its white reference. The result is then reflectance."),
    click.option("--bad-pixels", type=PATH, help="A map of them, or a .csv of column,band."),
    click.option(
        "--saturation",
        type=float,
        metavar="COUNT",
        help="Where the camera saturates [default: found from the rows].",
    ),
)
denoiser_options = _combine_options(
    reference_options,
    click.option("--camera", type=PATH, help="Start from this file of fidnet fit."),
    click.option(
        "--destripe/--no-destripe", default=True, help="Repair stripes and dead lines [default]."
    ),
    click.option(
        "--keep-noise",
        type=float,
        metavar="FRACTION",
        help="Leave this fraction of the noise in [default: a floor for detectors].",
    ),
    MODEL,
    BACKEND,
    click.option(
        "--device",
        type=click.Choice(DEVICES),
        default="auto",
        help="Where the work around the network runs [default: with the network].",
    ),
    click.option("--threads", type=click.IntRange(1), help="How many cores to use [default: all]."),
    click.option(
        "--memory-mb",
        type=float,
        help="More lets more cores work [default: 500 a core, within a quarter of the memory].",
    ),
    TILE,
    OVERLAP,
    click.option(
        "--plain", is_flag=True, help="For a model of bands: its own output on the raw values."
    ),
)
