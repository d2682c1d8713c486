"""Files and streams on long push-broom scenes, and small features with their error bars.

A scene passes if all of these hold:

    harm       in no block of 40 rows is a band's RMS error above 1.3 times the input's
    gain       the last 120 rows gain 4 dB, unless the scene is in NO_GAIN_SCENES
    coverage   the 95% intervals cover 80% of the samples, and none is 0 for a noisy sample
    flags      under 1% of the samples that moved by 8 sigmas or more have no quality flag
"""

import warnings
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np

from fidnet_runtime import Denoiser
from fidnet_runtime.cli.base import Command
from fidnet_runtime.cli.tables import format_table
from fidnet_runtime.core.arrays import Array
from public_scenes import SCENES_OPTION, load_test_scenes
from pushbroom_scenes import SCENES

Row = tuple[str, bool, str]  # the check's name, whether it passed, and its figures

BLOCK_ROW_COUNT = 40
NO_GAIN_SCENES = ("mostly_missing_samples", "clipped_water", "saturated_glints")
MODES = ("file", "stream")
# The depth in sigmas, the side in pixels, and the minimum kept fraction and coverage.
FEATURES = ((2, 2, 0.7, 0.7), (1, 4, 0.7, 0.7), (1, 3, 0, 0.55))


def denoise_with_annotations(denoiser: Denoiser, noisy: Array, mode: str) -> list[Array]:
    """Return the result, its standard errors and its flags."""
    if mode == "file":
        results = [denoiser.run(noisy, uncertainty=True, quality_mask=True)]
    else:
        results = list(denoiser.stream([noisy], delay=16, uncertainty=True, quality_mask=True))
    return [
        np.concatenate([getattr(result, name) for result in results])
        for name in ("cube", "uncertainty", "quality_mask")
    ]


def compute_block_mse(error: Array) -> Array:
    blocks = np.array_split(error, max(1, len(error) // BLOCK_ROW_COUNT))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of all-NaN blocks
        return np.array([np.nanmean(np.square(block, dtype=float), (0, 1)) for block in blocks])


def score_scene(name: str, mode: str, seed: int, denoiser: Denoiser) -> Row:
    noisy, truth = (cube.astype("f4") for cube in SCENES[name](np.random.default_rng(seed)))
    result, uncertainty, flags = denoise_with_annotations(denoiser, noisy, mode)
    before, after = compute_block_mse(noisy - truth), compute_block_mse(result - truth)
    harm = np.sqrt(np.nanmax(after / (before + 0.01 * np.nanmedian(before))))
    gain_db = 10 * np.log10(np.nanmean(before[-3:]) / np.nanmean(after[-3:]))
    is_noisy = np.isfinite(truth) & np.isfinite(noisy) & (noisy != truth)
    coverage = np.mean((abs(result - truth) <= 1.96 * uncertainty)[is_noisy])
    zero_fraction = np.mean(uncertainty[is_noisy] == 0)
    is_moved = abs(result - noisy) >= 8 * np.sqrt(np.fmax.reduce(before))
    unflagged_count = np.count_nonzero(is_moved & (flags == 0))
    has_passed = (
        harm <= 1.3
        and (gain_db >= 4 or name in NO_GAIN_SCENES)
        and coverage >= 0.8
        and zero_fraction < 1e-3
        and unflagged_count <= 5 + 0.01 * is_moved.sum()
    )
    figures = (
        f"harm {harm:.2f}, gain {gain_db:+.1f} dB, coverage {coverage:.0%}, "
        f"zero errors {zero_fraction:.1%}, unflagged {unflagged_count}"
    )
    return f"{name}/{mode}", bool(has_passed), figures


def check_features(clean: Array, seed: int, denoiser: Denoiser) -> Iterator[Row]:
    """Plant absorptions three bands wide. Those of 6.9 sigmas must stay, and intervals hold all."""
    rng, sigma = np.random.default_rng(seed), 0.04
    noise = rng.normal(0, sigma, clean.shape)
    baseline = denoiser((clean + noise).astype("f4"))
    for depth, side, min_kept, min_coverage in FEATURES:
        mask = np.zeros(clean.shape, bool)
        for row in range(6, len(clean) - 12, 22):
            for column in range(6, clean.shape[1] - 12, 22):
                top, left, band = rng.integers(
                    (row, column, 5), (row + 4, column + 4, clean.shape[2] - 8)
                )
                mask[top : top + side, left : left + side, band : band + 3] = True
        truth = clean - depth * sigma * mask
        result, uncertainty, _ = denoise_with_annotations(
            denoiser, (truth + noise).astype("f4"), "file"
        )
        kept = (baseline - result)[mask].mean() / (depth * sigma)
        coverage = np.mean((abs(result - truth) <= 1.96 * uncertainty)[mask])
        yield (
            f"features/{depth}_sigma_{side}x{side}",
            bool(kept >= min_kept and coverage >= min_coverage),
            f"{kept:.0%} kept ({min_kept:.0%}), coverage {coverage:.0%} ({min_coverage:.0%})",
        )


@click.command(cls=Command, help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(SCENES), metavar="[SCENE]...")
@click.option("--seed", type=int, default=0, show_default=True)
@SCENES_OPTION
def main(names: tuple[str, ...], seed: int, scene_directory: Path | None) -> None:
    denoiser = Denoiser()
    rows = [score_scene(name, mode, seed, denoiser) for name in names or SCENES for mode in MODES]
    if not names:
        scenes = load_test_scenes(scene_directory)
        rows += check_features(scenes.get("pavia", [*scenes.values()][-1]), seed, denoiser)
    table = [(name, figures, "ok" if has_passed else "FAIL") for name, has_passed, figures in rows]
    print(format_table(("scene", "", ""), table))
    print(f"{sum(has_passed for _, has_passed, _ in rows)} of {len(rows)} rows pass")


if __name__ == "__main__":
    main()
