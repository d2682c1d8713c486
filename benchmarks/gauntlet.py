"""The default denoiser on the noise, faults and scenes that the yardstick leaves out.

A trial passes if it is no worse than its input, and meets the rules of its `Trial`.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
from scipy import ndimage

from fidnet_runtime import Denoiser
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table
from fidnet_runtime.core.arrays import Array
from gauntlet_cases import CASES, draw_log_uniform
from public_scenes import SCENES_OPTION, load_test_scenes
from yardstick import compute_psnr

CROP_SIDE, MAX_ORACLE_LOSS_DB = 128, 0.5
ORACLE_BLUR_SIGMAS = (0, 0.5, 0.8, 1.3, 2.5)


@dataclass(frozen=True)
class Outcome:
    input_psnr: float
    psnr: float
    has_passed: bool
    details: str


def run_oracle(noisy: Array, truth: Array) -> Array:
    """Drop, keep or blur each whitened component, whichever the truth shows to be best."""
    mean, sigma = noisy.mean(axis=(0, 1)), (noisy - truth).std(axis=(0, 1)) + 1e-9
    observed, expected = (noisy - mean) / sigma, (truth - mean) / sigma
    basis = np.linalg.eigh(np.tensordot(observed, observed, ([0, 1], [0, 1])))[1]
    observed, expected = observed @ basis, expected @ basis
    blurred = (ndimage.gaussian_filter(observed, (width, width, 0)) for width in ORACLE_BLUR_SIGMAS)
    choices = np.array([0 * observed, *blurred])
    best = np.square(choices - expected).mean(axis=(1, 2)).argmin(axis=0)
    return np.asarray(
        np.take_along_axis(choices, best[None, None, None], 0)[0] @ basis.T * sigma + mean
    )


def run_trial(
    case: str, name: str, clean: Array, seed: int, denoise: Callable[[Array], Array]
) -> Outcome:
    """Try `case` on the center of the scene `name`, in a unit that is drawn too."""
    rng = np.random.default_rng([seed, zlib.crc32(f"{case}/{name}".encode())])
    top, left = (max(0, size - CROP_SIDE) // 2 for size in clean.shape[:2])
    trial = CASES[case](clean[top : top + CROP_SIDE, left : left + CROP_SIDE].astype(float), rng)
    unit = draw_log_uniform(rng, 1, 30_000)

    def denoise_in_unit(noisy: Array) -> Array:
        return np.asarray(denoise((noisy * unit).astype(np.float32)).astype(float) / unit)

    result = denoise_in_unit(trial.noisy)
    before, after = (compute_psnr(cube, trial.truth) for cube in (trial.noisy, result))
    checks = [(after >= before, "" if after >= before else "worse than the input")]
    if trial.reference:
        psnr = compute_psnr(run_oracle(trial.noisy, trial.truth), trial.truth)
        checks.append((after >= psnr - MAX_ORACLE_LOSS_DB, f"oracle {psnr:.1f}"))
    if trial.control:
        psnr = compute_psnr(denoise_in_unit(trial.control[0]), trial.truth)
        max_loss_db = trial.control[1]
        checks.append((after >= psnr - max_loss_db, f"control {psnr:.1f} less {max_loss_db}"))
    if trial.measure:
        checks.append(trial.measure(result))
    details = "; ".join(text for _, text in checks if text)
    return Outcome(before, after, all(has_passed for has_passed, _ in checks), details)


@click.command(cls=Command)
@SCENES_OPTION
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--case", "cases", type=click.Choice(CASES), multiple=True, default=list(CASES))
@click.option("--cube", "names", multiple=True)
@click.option("--model", type=PATH)
def main(
    scene_directory: Path | None,
    seed: int,
    cases: tuple[str, ...],
    names: tuple[str, ...],
    model: Path | None,
) -> None:
    denoiser, scenes, rows = Denoiser(model), load_test_scenes(scene_directory, names), []
    for case in cases:
        for name, clean in scenes.items():
            outcome = run_trial(case, name, clean, seed, denoiser)
            scores = f"{outcome.input_psnr:.1f}", f"{outcome.psnr:.1f}"
            rows.append(
                [case, name, *scores, outcome.details, "ok" if outcome.has_passed else "FAIL"]
            )
    print(format_table(("case", "scene", "input", "ours", "", ""), rows))
    print(f"{sum(row[-1] == 'ok' for row in rows)} of {len(rows)} trials pass")


if __name__ == "__main__":
    main()
