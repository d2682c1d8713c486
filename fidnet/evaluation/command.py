"""The fidnet-evaluate command."""

from pathlib import Path

import click

from fidnet.data.cases import NOISE_CASES, PAPER_CASES, NoiseCase
from fidnet.data.real_pairs import read_pairs
from fidnet.data.scenes import ReadOptions, read_scenes
from fidnet_runtime import InputError
from fidnet_runtime.training_api import (
    BACKEND_NAMES,
    DEFAULT_MODEL,
    LAYOUTS,
    PATH,
    Command,
    require_extra,
)

EXISTING_PATH = click.Path(exists=True, path_type=Path)


@click.command(cls=Command)
@click.argument("clean", nargs=-1, required=True, type=EXISTING_PATH)
@click.option(
    "--model",
    "--ckpt",
    type=PATH,
    default=DEFAULT_MODEL,
    help="An .onnx file or a checkpoint [default: the bundled model].",
)
@click.option(
    "--noisy",
    type=EXISTING_PATH,
    help="Real noisy exposures, named as CLEAN is, in place of added noise.",
)
@click.option(
    "--denoised", type=EXISTING_PATH, help="Score these outputs of another tool, named as CLEAN is."
)
@click.option("--backend", type=click.Choice(BACKEND_NAMES), help="[default: fastest]")
@click.option("--plain", is_flag=True, help="Score the network's own output, as the paper does.")
@click.option(
    "--case",
    "cases",
    type=click.Choice(NOISE_CASES),
    multiple=True,
    default=PAPER_CASES,
    help="Repeat for several [default: the paper's five].",
)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--crop", type=click.IntRange(0), default=0, help="Score this centre square only.")
@click.option(
    "--layout", type=click.Choice(LAYOUTS), help="Axis order of bare arrays [default: hwb]."
)
@click.option("--variable", help="The clean cube's name in files that hold several.")
@click.option("--noisy-variable", help="The noisy cube's name, if it differs.")
@click.option("--denoised-variable", help="The denoised cube's name, if it differs.")
@click.option("--csv", "output_format", flag_value="csv", help="Print CSV in place of tables.")
@click.option("--json", "output_format", flag_value="json", help="Print JSON in place of tables.")
def main(
    clean: tuple[Path, ...],
    model: Path,
    noisy: Path | None,
    denoised: Path | None,
    backend: str | None,
    plain: bool,
    cases: tuple[NoiseCase, ...],
    seed: int,
    crop: int,
    layout: str | None,
    variable: str | None,
    noisy_variable: str | None,
    denoised_variable: str | None,
    output_format: str | None,
) -> None:
    """Add seeded noise to CLEAN cubes (files or directories), denoise them, and print scores."""
    require_extra("train", "torch", "skimage")
    from fidnet.evaluation import report
    from fidnet.evaluation.scoring import open_denoiser, score_scenes

    for role, path, name in (
        ("noisy", noisy, noisy_variable),
        ("denoised", denoised, denoised_variable),
    ):
        if name and not path:
            raise InputError(f"--{role}-variable needs --{role}, which may be the path of CLEAN")
    denoiser = None if denoised else open_denoiser(model, backend, plain)
    reading = ReadOptions(variable, layout, None, crop, noisy_variable, denoised_variable)
    scenes = (
        read_pairs(clean, noisy, denoised, reading)
        if noisy or denoised
        else read_scenes(clean, reading)
    )
    scores = score_scenes(denoiser, scenes, list(dict.fromkeys(cases)), seed)
    if output_format == "json":
        metadata = {
            "model": denoiser and model.name,
            "backend": denoiser and denoiser.backend.description,
        }
        text = report.format_json(scores, {**metadata, "plain": plain, "seed": seed, "crop": crop})
    else:
        text = report.format_csv(scores) if output_format == "csv" else report.format_tables(scores)
    click.echo(text, nl=False)
