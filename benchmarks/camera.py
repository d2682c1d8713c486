"""Calibration and live rows on a simulated camera, against a perfect one and the finished file."""

from pathlib import Path

import click
import numpy as np

from fidnet.evaluation import metrics
from fidnet_runtime import Denoiser, read_cube
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table
from fidnet_runtime.core.arrays import Array, to_bands_first
from measuring import format_target
from simulated_camera import SimulatedCamera

TARGET_CALIBRATION_LOSS, TARGET_LIVE_LOSS = 0.5, 1.0
_ROWS, _SETTLING_ROWS, _DELAY = 260, 100, 16
_REFERENCE_ROWS = (100, 16, 1)
_WHITE_COUNTS = {"low light": 150, "bright": 2500}


def _load_reflectance(path: Path) -> Array:
    cube = np.ma.getdata(read_cube(path).values)[:_ROWS].astype(np.float32)
    cube = np.pad(cube, [(0, _ROWS - len(cube)), (0, 0), (0, 0)], "symmetric")
    return 0.03 + 0.9 * (cube - cube.min()) / np.ptp(cube)


def _compute_scores(truth: Array, white_count: float) -> list[float]:
    """Return the perfect camera's PSNR, and the losses by reference length and by delay."""

    def score(result: Array, start: int = 0) -> float:
        return metrics.compute_psnr(
            *(to_bands_first(cube[start:], "hwb") for cube in (result, truth))
        )

    camera = SimulatedCamera(truth.shape[1], truth.shape[2], white_count)
    perfect, raw = score(Denoiser()(camera.capture_ideal(truth))), camera.take(truth)
    denoisers = [
        Denoiser(dark=frames["dark"], white=frames["white"])
        for frames in map(camera.capture_references, _REFERENCE_ROWS)
    ]
    files = [denoiser(raw) for denoiser in denoisers]
    live = np.concatenate(list(denoisers[0].stream(raw[:, None], delay=_DELAY)))
    live_loss = score(files[0], _SETTLING_ROWS) - score(live, _SETTLING_ROWS)
    return [perfect, *(perfect - score(file) for file in files), live_loss]


@click.command(cls=Command)
@click.argument("scenes", nargs=-1, required=True, type=PATH)
def main(scenes: tuple[Path, ...]) -> None:
    """SCENES are clean cubes, which the camera films. All figures are in dB."""
    results = {
        f"{path.stem}, {light}": _compute_scores(_load_reflectance(path), count)
        for path in scenes
        for light, count in _WHITE_COUNTS.items()
    }
    header = ["scene", "perfect", *(f"loss, {rows} rows" for rows in _REFERENCE_ROWS), "live loss"]
    rows = [[name, *(f"{score:.2f}" for score in scores)] for name, scores in results.items()]
    print(format_table(header, rows))
    _, calibration, *_, live = np.max(list(results.values()), axis=0)
    for name, loss, target in (
        ("calibration", calibration, TARGET_CALIBRATION_LOSS),
        ("the delay", live, TARGET_LIVE_LOSS),
    ):
        print(format_target(f"{name} costs at most {loss:.2f} dB, target {target}", loss <= target))


if __name__ == "__main__":
    main()
