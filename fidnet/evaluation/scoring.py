"""Adds seeded noise to clean scenes, denoises them through the runtime, and scores both."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fidnet.backend import TorchBackend
from fidnet.checkpoint import load_checkpoint
from fidnet.data.cases import NoiseCase
from fidnet.data.noise import add_noise
from fidnet.data.scenes import Scene
from fidnet.evaluation.metrics import METRICS, SSIM_WINDOW
from fidnet.seeding import create_generator
from fidnet_runtime import Denoiser, InputError
from fidnet_runtime.training_api import Float32Array

logger = logging.getLogger(__name__)

REAL_CASE = "real"


@dataclass(frozen=True)
class Score:
    """`noisy` and `denoised` map each metric's name to its value, if that cube was scored."""

    scene: str
    case: str
    noisy: dict[str, float]
    denoised: dict[str, float]
    shape: tuple[int, ...] = ()


def open_denoiser(model: Path, backend: str | None = None, plain: bool = False) -> Denoiser:
    """Open an .onnx file on the runtime's backends, or a checkpoint on PyTorch."""
    if model.suffix.lower() == ".onnx":
        return Denoiser(model, backend=backend, plain=plain)
    if backend:
        raise InputError("--backend needs an .onnx model; make one with fidnet-export")
    network = load_checkpoint(model).to("cuda" if torch.cuda.is_available() else "cpu")
    return Denoiser(TorchBackend(network), plain=plain)


def add_scene_noise(scene: Scene, case: NoiseCase, seed: int) -> Float32Array:
    """Add noise that is seeded by the file's name, and not by its directory or other scenes."""
    generator = create_generator("evaluation", seed, Path(scene.name).name, case)
    return add_noise(torch.from_numpy(scene.cube), case, generator).numpy()


def score_scenes(
    denoiser: Denoiser | None, scenes: Iterable[Scene], cases: Sequence[NoiseCase], seed: int = 0
) -> list[Score]:
    """Score each case of added noise or, for a scene with partners, those alone.

    `denoiser` may be None if every scene brings its denoised cube.
    """
    scores = []
    for scene in scenes:
        _check_scorable(scene)
        logger.info("Scoring %s", scene.name)
        has_partner = scene.noisy is not None or scene.denoised is not None
        inputs = (
            [(REAL_CASE, scene.noisy)]
            if has_partner
            else ((case, add_scene_noise(scene, case, seed)) for case in cases)
        )
        for case, noisy in inputs:
            denoised = (
                denoiser(noisy, layout="bhw") if denoiser and noisy is not None else scene.denoised
            )
            before, after = (
                {}
                if cube is None
                else {name: metric(cube, scene.cube) for name, metric in METRICS.items()}
                for cube in (noisy, denoised)
            )
            scores.append(Score(scene.name, case, before, after, scene.cube.shape))
    if not scores:
        raise InputError("found no cube to score; check the paths and the files named above")
    return scores


def _check_scorable(scene: Scene) -> None:
    if np.isnan(scene.cube).any():
        raise InputError(
            f"{scene.name} has no-data samples, so it is no clean reference; crop them away"
        )
    if any(
        cube is not None and not np.isfinite(cube).all() for cube in (scene.noisy, scene.denoised)
    ):
        raise InputError(
            f"the noisy or the denoised {scene.name} has no-data samples; crop them away"
        )
    if min(scene.cube.shape[1:]) < SSIM_WINDOW:
        raise InputError(f"{scene.name} is narrower than SSIM's {SSIM_WINDOW} pixels; leave it out")


def average_by_case(scores: Sequence[Score]) -> list[Score]:
    def average_rows(rows: list[dict[str, float]]) -> dict[str, float]:
        return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}

    cases = dict.fromkeys(score.case for score in scores)
    groups = {case: [score for score in scores if score.case == case] for case in cases}
    return [
        Score(
            "mean",
            case,
            average_rows([score.noisy for score in group]),
            average_rows([score.denoised for score in group]),
        )
        for case, group in groups.items()
    ]
