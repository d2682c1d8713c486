"""Whether the default denoiser leaves any band of an ordinary scene worse than it was."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

import harm_scenes
import instrument_scenes
from fidnet_runtime import Denoiser
from fidnet_runtime.cli.base import Command
from fidnet_runtime.cli.tables import format_table
from fidnet_runtime.core.arrays import Array
from harm_real import check_real_cubes
from public_scenes import SCENES_OPTION
from subspace_baseline import denoise_subspace

SCENES = harm_scenes.SCENES | instrument_scenes.SCENES
# Without these, doing nothing would pass.
MIN_GAIN_DB = {
    "baseline": 9,
    "quantized_only": 8,
    "single_row": 8,
    "unordered_spectra": 6,
    "sun_glint": 3,
    "star_field": 8,
    "text": 14,
    "full_height_barcode": 9,
    "wafer": 12,
    "web_scratch": 12,
    "mosaic_with_different_noise": 8,
    "raman_cosmic_rays": 15,
    "bands_resampled_linear": 2,
    "bright_roofs": 9,
    "cloud_mask_band": 8,
}


@dataclass(frozen=True)
class HarmScore:
    """`excess` is the worst band's error over its limit, and must not exceed 1."""

    excess: float
    gain_db: float


def compute_band_rms(values: Array) -> Array:
    return np.asarray(np.sqrt(np.nanmean(np.square(values, dtype=float), axis=(0, 1))))


def score_scene(name: str, seed: int, denoise: Callable[[Array], Array]) -> HarmScore:
    """Score one seeded scene.

    A band's limit is 1.1 times its input's error plus, in quadrature, 1% of its spread.
    """
    noisy, truth = SCENES[name](np.random.default_rng(seed))
    noisy = noisy.astype(np.float32)
    before, after = (compute_band_rms(cube - truth) for cube in (noisy, denoise(noisy)))
    tolerance = 0.01 * np.nanstd(truth, axis=(0, 1)) + 1e-6 * np.nanmax(abs(truth))
    gain_db = 10 * np.log10((np.nansum(before**2) + 1e-20) / (np.nansum(after**2) + 1e-20))
    return HarmScore(np.nanmax(after / np.hypot(1.1 * before, tolerance)), gain_db)


@click.command(cls=Command)
@click.argument("names", nargs=-1, type=click.Choice(SCENES), metavar="[SCENE]...")
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--delay", type=int, help="Feed the rows through a stream with this delay.")
@click.option("--baseline", is_flag=True, help="Score the subspace baseline instead.")
@SCENES_OPTION
def main(
    names: tuple[str, ...],
    seed: int,
    delay: int | None,
    baseline: bool,
    scene_directory: Path | None,
) -> None:
    denoiser, rows = Denoiser(), []

    def denoise_stream(cube: Array) -> Array:
        return np.concatenate(list(denoiser.stream(cube[:, None], delay=delay)))

    for name in names or SCENES:
        denoise = denoise_subspace if baseline else denoiser if delay is None else denoise_stream
        score = score_scene(name, seed, denoise)
        min_gain_db = MIN_GAIN_DB.get(name, -np.inf)
        has_passed = score.excess <= 1 and score.gain_db >= min_gain_db
        rows.append(
            [name, f"{score.excess:.2f}", f"{score.gain_db:.1f}", "ok" if has_passed else "FAIL"]
        )
    print(format_table(("scene", "worst band over its limit", "gain, dB", ""), rows))
    print(f"{sum(row[-1] == 'ok' for row in rows)} of {len(rows)} scenes pass")
    if not (names or baseline) and delay is None:
        checks = list(check_real_cubes(scene_directory, seed, denoiser))
        print(
            format_table(
                ("real cube", "", ""),
                [(name, text, "ok" if has_passed else "FAIL") for name, has_passed, text in checks],
            )
        )
        pass_count = sum(has_passed for _, has_passed, _ in checks)
        print(f"{pass_count} of {len(checks)} checks of real cubes pass")


if __name__ == "__main__":
    main()
