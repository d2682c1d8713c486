"""How often the 95% interval of `Result.uncertainty` holds the truth."""

from pathlib import Path

import click
import numpy as np
import torch
from scipy import ndimage

from fidnet.data.noise import add_noise
from fidnet.data.scenes import ReadOptions, read_scene
from fidnet_runtime import Denoiser
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table
from fidnet_runtime.core.arrays import Array

WHITE_SIGMA, FULL_SCALE_COUNTS = 0.04, 200
MAX_SIDE = 200


def create_noisy_cubes(clean: Array, seed: int) -> dict[str, Array]:
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    return {
        "white": rng.normal(clean, WHITE_SIGMA),
        "shot": rng.poisson(FULL_SCALE_COUNTS * clean) / FULL_SCALE_COUNTS,
        "mixture": add_noise(torch.from_numpy(clean), "mixture", generator).numpy(),
    }


def select_deciles(clean: Array) -> dict[str, Array]:
    """Return masks of the pixels of a (bands, rows, columns) cube."""
    brightness = clean.mean(axis=0)
    slope = ndimage.gaussian_gradient_magnitude(brightness, 1)
    return {
        "all": np.ones(brightness.shape, bool),
        "brightest": brightness >= np.quantile(brightness, 0.9),
        "darkest": brightness <= np.quantile(brightness, 0.1),
        "edges": slope >= np.quantile(slope, 0.9),
    }


@click.command(cls=Command)
@click.argument("paths", nargs=-1, type=PATH, required=True)
@click.option("--seed", type=int, default=0, show_default=True)
def main(paths: tuple[Path, ...], seed: int) -> None:
    """PATHS are clean cubes. "left" is the verdict's estimate of the error over the true one."""
    denoiser, rows = Denoiser(), []
    for path in paths:
        clean = np.ascontiguousarray(read_scene(path, ReadOptions())[:, :MAX_SIDE, :MAX_SIDE]).clip(
            0
        )
        masks = select_deciles(clean)
        for case, noisy in create_noisy_cubes(clean, seed).items():
            result = denoiser.run(noisy.astype("f4"), layout="bhw", uncertainty=True)
            assert result.uncertainty is not None
            errors = result.cube - clean
            is_covered = abs(errors) <= 1.96 * result.uncertainty
            ratio = np.median(result.findings.error_left / np.sqrt(np.square(errors).mean((1, 2))))
            coverages = (f"{is_covered[:, mask].mean():.1%}" for mask in masks.values())
            rows.append([path.stem, case, *coverages, f"{ratio:.2f}"])
    print(format_table(("cube", "noise", *masks, "left"), rows))


if __name__ == "__main__":
    main()
