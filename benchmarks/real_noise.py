"""The paper's Figures 7 and 8: real noise in Indian Pines and HYDICE Urban, before and after."""

from pathlib import Path

import click
import numpy as np

from fidnet.data.scenes import ReadOptions, read_scene
from fidnet.evaluation.scoring import open_denoiser
from fidnet_runtime import InputError
from fidnet_runtime.bands.noise import estimate_noise_variance
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.core.arrays import Array
from pictures import save_grid, stretch_contrast

# The paper's red, green and blue, by the band count of the complete Indian Pines and Urban.
_PAPER_BANDS = {220: (127, 24, 2), 210: (102, 138, 202)}


def find_noisiest_bands(cube: Array) -> tuple[int, ...]:
    """Return the band with the largest noise fraction in each third of the spectrum."""
    fraction = estimate_noise_variance(cube) / np.maximum(np.nanvar(cube, axis=(1, 2)), 1e-12)
    thirds = np.array_split(np.arange(len(cube)), min(3, len(cube)))
    return tuple(np.resize([int(third[fraction[third].argmax()]) for third in thirds], 3).tolist())


@click.command(cls=Command)
@click.argument("cubes", nargs=-1, required=True, type=PATH)
@click.option("--model", "--ckpt", "models", type=PATH, multiple=True, required=True)
@click.option("--bands", type=(int, int, int), help="From 0 [default: the paper's, or noisiest].")
@click.option("-o", "--output", type=PATH, default="figures_7_8.png", show_default=True)
def main(
    cubes: tuple[Path, ...], models: tuple[Path, ...], bands: tuple[int, ...] | None, output: Path
) -> None:
    """One row for each of CUBES. Repeat --model to compare checkpoints or .onnx files."""
    rows = []
    for path in cubes:
        cube = read_scene(path, ReadOptions())
        shown = list(bands or _PAPER_BANDS.get(len(cube)) or find_noisiest_bands(cube))
        if not all(0 <= band < len(cube) for band in shown):
            raise InputError(f"{path} has bands 0 to {len(cube) - 1}; change --bands")
        noisy = np.dstack(list(cube[shown]))
        row = {f"{path.stem}\nbands {shown}": stretch_contrast(noisy)}
        for number, model in enumerate(models, 1):
            denoised = np.dstack(list(open_denoiser(model)(cube, layout="bhw")[shown]))
            row[f"model {number}: {model.name}"] = stretch_contrast(denoised, noisy)
            row[f"removed by model {number}, stretched"] = stretch_contrast(noisy - denoised)
        rows.append(row)
    save_grid(output, rows)


if __name__ == "__main__":
    main()
