"""What fine-tuning on pairs gains, for a simulated camera whose noise is not white."""

import zlib
from pathlib import Path

import click
import numpy as np
from scipy import ndimage

from fidnet.data.real_pairs import read_pairs
from fidnet.data.scenes import ReadOptions, read_scenes
from fidnet.evaluation.scoring import open_denoiser, score_scenes
from fidnet.training.run import train
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.model.file import DEFAULT_MODEL

NOISE_SIGMA, CROP_SIDE = 0.05, 256
# How each camera correlates its noise: by sharpening its frames, or by a slow readout amplifier.
NOISE_KERNELS = {
    "sharpening": np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]]),
    "readout": 0.7 ** np.arange(9)[None],
}


def simulate_exposure(clean: Array, name: str, kernel: Array) -> Array:
    """Add Gaussian noise that `kernel` correlates to (bands, rows, columns)."""
    white = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(clean.shape)
    noise = ndimage.convolve(white, kernel[None] / np.linalg.norm(kernel), mode="wrap")
    return np.asarray(clean + NOISE_SIGMA * noise, np.float32)


def write_pairs(source: Path, directory: Path, kernel: Array) -> tuple[Path, Path]:
    """Return the directories of the clean and of the noisy cubes."""
    clean, noisy = directory / "clean", directory / "noisy"
    for scene in read_scenes([source], ReadOptions(crop=CROP_SIDE)):
        exposure = simulate_exposure(scene.cube, scene.name, kernel)
        for root, cube in ((clean, scene.cube), (noisy, exposure)):
            root.mkdir(parents=True, exist_ok=True)
            np.save(root / f"{Path(scene.name).stem}.npy", cube.transpose(1, 2, 0))
    return clean, noisy


@click.command(cls=Command)
@click.option("--data", type=PATH, required=True, help="Clean cubes to train on.")
@click.option("--test", type=PATH, required=True, help="Other clean cubes to score.")
@click.option("--out", "output_directory", type=PATH, required=True)
@click.option("--steps", type=int, default=1000, show_default=True)
@click.option("--camera", type=click.Choice(NOISE_KERNELS), default="sharpening")
def main(data: Path, test: Path, output_directory: Path, steps: int, camera: str) -> None:
    clean, noisy = write_pairs(data, output_directory / "training", NOISE_KERNELS[camera])
    train(clean, output_directory / "run", noisy=noisy, init="default", steps=steps)
    clean, noisy = write_pairs(test, output_directory / "test", NOISE_KERNELS[camera])
    scenes = list(read_pairs([clean], noisy, None, ReadOptions()))
    bundled, tuned = (
        score_scenes(open_denoiser(model), scenes, [])
        for model in (DEFAULT_MODEL, output_directory / "run/best.pt")
    )
    rows = [
        [old.scene, *(f"{psnr['psnr']:.2f}" for psnr in (old.noisy, old.denoised, new.denoised))]
        for old, new in zip(bundled, tuned, strict=True)
    ]
    print(format_table(("scene", "input", "bundled", "fine-tuned"), rows))


if __name__ == "__main__":
    main()
