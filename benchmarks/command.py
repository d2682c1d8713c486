"""The whole `fidnet denoise --plain` command against plain PyTorch, with its targets."""

import tempfile
import time
from pathlib import Path

import click
import numpy as np

from contenders import create_whole_cube_runner
from fidnet.evaluation import metrics
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table
from fidnet_runtime.core.arrays import to_bands_first
from measuring import (
    describe_processor,
    format_target,
    get_peak_megabytes,
    measure_median_run,
    run_command,
    run_in_new_process,
)

TARGET_SPEED_UPS = {"--fp16": 12.0, "--int8": 20.0}
TARGET_MEGABYTES, TARGET_PSNR, TARGET_GAIN = 1000.0, 36.3, 0.5
_REPEATS = 3


@click.command(cls=Command)
@click.argument("noisy", type=PATH)
@click.argument("clean", type=PATH)
@click.option("--ckpt", "checkpoint", type=PATH, required=True)
@click.option("--calibrate", type=PATH, help="Another noisy cube, to time an INT8 export too.")
def main(noisy: Path, clean: Path, checkpoint: Path, calibrate: Path | None) -> None:
    """NOISY and CLEAN are float32 .npy cubes on a scale of 0 to 1.

    The targets are for the released weights on CAVE's chart scene with mixture noise.
    """
    exports = [("--fp16",), *([("--int8", "--calibrate", calibrate)] if calibrate else [])]
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        model, output = Path(directory, "model.onnx"), Path(directory, "out.npy")

        def score() -> float:
            return metrics.compute_psnr(
                *(to_bands_first(np.load(path), "hwb") for path in (output, clean))
            )

        plain = (*run_in_new_process(_run_pytorch, checkpoint, noisy, output), score())
        for options in exports:
            run_command("fidnet-export", "--ckpt", checkpoint, "-o", model, *options)
            denoise = ("denoise", noisy, output, "--model", model, "--plain", "--overwrite")
            results[str(options[0])] = (*measure_median_run(_REPEATS, "fidnet", *denoise), score())

    print(f"Measured on {describe_processor()}")
    rows = [
        (name, f"{seconds:.1f}", f"{megabytes:,.0f}", f"{psnr:.2f}")
        for name, (seconds, megabytes, psnr) in {"plain PyTorch's pass": plain, **results}.items()
    ]
    print(format_table(("path", "seconds", "peak MB", "PSNR"), rows))
    for name, (seconds, megabytes, psnr) in results.items():
        gain = plain[0] / seconds
        target = TARGET_SPEED_UPS[name]
        minimum = max(TARGET_PSNR, plain[2] + TARGET_GAIN)
        print(format_target(f"{name} is {gain:.1f} times as fast, target {target}", gain >= target))
        print(
            format_target(
                f"{megabytes:.0f} MB, target {TARGET_MEGABYTES:.0f}", megabytes < TARGET_MEGABYTES
            )
        )
        print(format_target(f"{psnr:.2f} dB, target {minimum:.2f}", psnr >= minimum))


def _run_pytorch(checkpoint: Path, noisy: Path, output: Path) -> tuple[float, float]:
    denoise, cube = create_whole_cube_runner(checkpoint, "cpu"), np.load(noisy)
    start = time.perf_counter()
    denoised = denoise(cube)
    seconds = time.perf_counter() - start
    np.save(output, denoised)
    return seconds, get_peak_megabytes()


if __name__ == "__main__":
    main()
