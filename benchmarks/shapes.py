"""Every command that users run on a cube, by command and by API, on many shapes."""

import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np

from cubes import generate_noisy_cube, load_mirrored_cube
from fidnet_runtime import Denoiser, survey_file
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table
from measuring import describe_processor, measure_wall_seconds, run_command

SHAPES = (
    "100x100x200",
    "512x512x31",
    "1000x700x3",
    "301x257x425",
    "20000x64x30",
    "264x600x425",
    "100x8000x100",
    "37x53x224",
    "31x401x978",
)
_BATCH = 4


def _measure_shape(directory: Path, shape: str, denoiser: Denoiser, like: Path | None) -> list[str]:
    rows, columns, bands = map(int, shape.split("x"))
    cube = (
        load_mirrored_cube(like, rows, columns, bands)
        if like
        else generate_noisy_cube(rows, columns, bands)
    )
    source = directory / "in.npy"
    np.save(source, cube)
    copies = [directory / f"{index}.npy" for index in range(_BATCH)]
    for copy in copies:
        copy.unlink(missing_ok=True)
        copy.hardlink_to(source)
    # The first call may compile.
    api = min(measure_wall_seconds(partial(denoiser, cube)) for _ in range(2))
    denoise = ("fidnet", "denoise", "--overwrite")
    command, megabytes = run_command(*denoise, source, directory / "out.npy")
    seconds = [
        command,
        api,
        measure_wall_seconds(lambda: list(denoiser.stream(cube[:, None]))),
        run_command(*denoise, source, directory / "out.npy", "--report", directory / "out.html")[0],
        run_command(*denoise, *copies, "--out-dir", directory / "batch")[0] / _BATCH,
        run_command("fidnet", "info", source)[0],
        measure_wall_seconds(partial(survey_file, source)),
    ]
    return [
        shape,
        *(f"{figure:.2f}" for figure in seconds),
        f"{cube.size / api / 1e6:.1f}",
        f"{megabytes:.0f}",
    ]


@click.command(cls=Command)
@click.argument("shapes", nargs=-1)
@click.option("--like", type=PATH, help="Mirror this real cube to each shape.")
def main(shapes: tuple[str, ...], like: Path | None) -> None:
    """SHAPES are ROWSxCOLUMNSxBANDS. Times are in seconds."""
    denoiser = Denoiser()
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            _measure_shape(Path(directory), shape, denoiser, like) for shape in shapes or SHAPES
        ]
    header = (
        "cube",
        "denoise",
        "API",
        "stream",
        "--report",
        "in a batch",
        "info",
        "API",
        "M samples/s",
        "peak MB",
    )
    print(f"Measured on {describe_processor()}, with {denoiser.backend.description}")
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
