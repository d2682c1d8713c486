"""PSNR under four kinds of noise, beside the best other method's recorded score."""

import zlib
from pathlib import Path

import click
import numpy as np

from fidnet.data.cases import GAUSSIAN_LEVELS, IMPULSE_FRACTIONS, LINE_FRACTIONS, STRIPE_OFFSET
from fidnet_runtime import Denoiser
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table
from fidnet_runtime.core.arrays import Array
from public_scenes import SCENES_OPTION, load_test_scenes
from subspace_baseline import denoise_subspace

FULL_SCALE = 10_000
CASES = ("mixture", "gaussian", "sensor", "faint")
# For each case, the best of nine other methods on the same input, and its PSNR.
BEST_PEERS = {
    "chart": (
        ("HSDT-M", 37.1),
        ("HSDT-M", 38.54),
        ("Subspace-BM3D", 45.85),
        ("Subspace-BM3D", 53.03),
    ),
    "apples": (
        ("HSDT-M", 44.36),
        ("HSDT-M", 46.09),
        ("Subspace-BM3D", 53.54),
        ("Subspace-BM3D", 59.05),
    ),
    "pavia": (
        ("RAS2S", 37.02),
        ("RAS2S", 39.16),
        ("Subspace-BM3D", 47.03),
        ("Subspace-BM3D", 51.56),
    ),
    "jasper": (
        ("RAS2S", 37.15),
        ("Subspace-BM3D", 39.23),
        ("Subspace-BM3D", 47.5),
        ("Subspace-BM3D", 52.62),
    ),
    "gulfport": (
        ("RAS2S", 40.32),
        ("Subspace-BM3D", 43.59),
        ("Subspace-BM3D", 54.08),
        ("Subspace-BM3D", 60.97),
    ),
}


def add_case_noise(clean: Array, case: str, name: str) -> Array:
    """Add noise to (rows, columns, bands) in 0 to 1. `case` and `name` seed the draw."""
    rng = np.random.RandomState(zlib.crc32(f"{name}/{case}".encode()))
    row_count, column_count, band_count = clean.shape
    white = rng.standard_normal(clean.shape)
    thirds = rng.permutation(band_count)[: band_count // 3 * 3].reshape(3, -1)

    def draw_columns() -> Array:
        order, (min_count, maximum) = rng.permutation(column_count), LINE_FRACTIONS
        return order[: rng.randint(int(min_count * column_count), int(maximum * column_count))]

    if case == "faint":
        noisy = clean + white / 255
    elif case == "sensor":  # shot and read noise, and 2% column gain errors in a third of the bands
        level = np.exp(rng.uniform(np.log(2), np.log(12), band_count)) / 255
        noisy = clean + white * level * np.sqrt(0.2 + 2 * clean)
        noisy[:, :, thirds[0]] *= rng.normal(1, 0.02, (column_count, len(thirds[0])))
    else:
        noisy = clean + white * rng.choice(GAUSSIAN_LEVELS, band_count) / 255
    for striped, dead, speckled in thirds.T if case == "mixture" else ():
        columns = draw_columns()
        noisy[:, columns, striped] += rng.uniform(-STRIPE_OFFSET, STRIPE_OFFSET, len(columns))
        noisy[:, draw_columns(), dead] = 0
        is_hit = rng.random_sample((row_count, column_count)) < rng.choice(IMPULSE_FRACTIONS)
        noisy[is_hit, speckled] = rng.randint(0, 2, is_hit.sum())
    return np.asarray(noisy, np.float32)


def compute_psnr(cube: Array, clean: Array) -> float:
    """Return the mean over the bands of (rows, columns, bands), with a peak of 1."""
    return float(np.mean(-10 * np.log10(np.mean((cube - clean) ** 2, axis=(0, 1), dtype=float))))


@click.command(cls=Command)
@SCENES_OPTION
@click.option("--case", "cases", type=click.Choice(CASES), multiple=True, default=CASES)
@click.option("--cube", "names", multiple=True)
@click.option("--model", type=PATH)
def main(
    scene_directory: Path | None, cases: tuple[str, ...], names: tuple[str, ...], model: Path | None
) -> None:
    denoiser, rows, scores = Denoiser(model), [], []
    for name, clean in load_test_scenes(scene_directory, names).items():
        for case in cases:
            noisy = add_case_noise(clean, case, name)
            scores.append(
                compute_psnr(denoiser(noisy * np.float32(FULL_SCALE)) / FULL_SCALE, clean)
            )
            comparison = ["-"] * 3
            if name in BEST_PEERS:
                peer, psnr = BEST_PEERS[name][CASES.index(case)]
                comparison = [peer, f"{psnr:.2f}", f"{scores[-1] - psnr:+.2f}"]
            others = (
                f"{compute_psnr(cube, clean):.2f}" for cube in (noisy, denoise_subspace(noisy))
            )
            rows.append([name, case, *others, f"{scores[-1]:.2f}", *comparison])
    print(
        format_table(
            ("scene", "noise", "input", "Subspace-DCT", "ours", "best peer", "its PSNR", "lead"),
            rows,
        )
    )
    print(f"The mean is {np.mean(scores):.2f} dB")


if __name__ == "__main__":
    main()
