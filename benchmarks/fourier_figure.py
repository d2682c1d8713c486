"""The paper's Figure 2: what amplitude and phase each carry."""

from pathlib import Path

import click
import numpy as np

from fidnet.data.scenes import ReadOptions, Scene, read_scene
from fidnet.evaluation.scoring import add_scene_noise, open_denoiser
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.core.arrays import Array
from pictures import save_grid, stretch_contrast


def recombine_spectra(amplitude_of: Array, phase_of: Array) -> Array:
    phase = np.exp(1j * np.angle(np.fft.rfft2(phase_of)))
    return np.fft.irfft2(np.abs(np.fft.rfft2(amplitude_of)) * phase, phase_of.shape)


def reconstruct_from_phase(image: Array) -> Array:
    flat_spectrum = np.zeros_like(image)
    flat_spectrum[0, 0] = 1
    return stretch_contrast(np.abs(recombine_spectra(flat_spectrum, image)))


def compare_images(name: str, image: Array, other_name: str, other: Array) -> dict[str, Array]:
    return {
        name: image,
        other_name: other,
        f"amplitude: {name}, phase: {other_name}": recombine_spectra(image, other),
        f"amplitude: {other_name}, phase: {name}": recombine_spectra(other, image),
        f"phase only: {name}": reconstruct_from_phase(image),
        f"phase only: {other_name}": reconstruct_from_phase(other),
    }


@click.command(cls=Command)
@click.argument("clean", type=PATH)
@click.option("--model", "--ckpt", type=PATH, help="Adds a row for its denoised result.")
@click.option("-o", "--output", type=PATH, default="figure_2.png", show_default=True)
def main(clean: Path, model: Path | None, output: Path) -> None:
    """Swap amplitudes between a noisy and a clean band of CLEAN, and between two clean bands."""
    cube = np.nan_to_num(read_scene(clean, ReadOptions()))
    noisy = add_scene_noise(Scene(clean.name, cube), "gaussian", seed=0)
    # A moderately noisy band: in the worst, the phase too is mostly noise.
    band = int(np.argsort((noisy - cube).std(axis=(1, 2)))[len(cube) // 3])
    early, late = len(cube) // 4, len(cube) * 9 // 10
    rows = [
        compare_images("noisy", noisy[band], "clean", cube[band]),
        compare_images(f"band {early}", cube[early], f"band {late}", cube[late]),
    ]
    if model:
        denoised = open_denoiser(model)(noisy, layout="bhw")
        rows.append(compare_images("noisy", noisy[band], "denoised", denoised[band]))
    save_grid(output, rows)


if __name__ == "__main__":
    main()
