"""All that needs a GPU, in one command: the table of targets, real FP16, and the GPU's tests."""

import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch

import fidnet
from contenders import create_tuned_backend, create_whole_cube_runner
from cubes import generate_noisy_cube
from fidnet.evaluation.metrics import compute_psnr
from fidnet_export.verify import create_extreme_tiles
from fidnet_runtime import Backend, BackendError, Denoiser
from fidnet_runtime.backends import open_backend
from fidnet_runtime.backends.gpu import find_gpu, import_cupy
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.model.file import DEFAULT_MODEL, ModelFile
from fidnet_runtime.model.tile_rules import TileRules
from measuring import describe_processor, format_target, measure_gpu_seconds, measure_wall_seconds

TARGET_SECONDS, TARGET_ROWS_A_SECOND = 0.3, 5000
TARGET_PAPER_SECONDS, TARGET_PAPER_SPEED_UP, TARGET_LOSS_DB = 0.04, 5, 0.05
GPU_TEST_FILES = ("tests/gpu", "tests/training/test_recipe.py")
_REPEATS, _LIVE_ROWS = 3, 2100


def _open_default_backends() -> Iterator[Backend]:
    """Yield each way to run the bundled model on this GPU."""
    for name in ("tensorrt", "cuda"):
        try:
            yield open_backend(ModelFile.read(DEFAULT_MODEL), name)
        except BackendError as error:
            print(error)
    yield create_tuned_backend("default")


def _time_default_model(backend: Backend) -> Iterator[str]:
    denoiser = Denoiser(backend, device="gpu")
    yield f"The default model on {denoiser.description}"
    counts = generate_noisy_cube(1024, 512, 200)
    for where, cube in (("host", counts), ("GPU", import_cupy().asarray(counts))):
        seconds = measure_gpu_seconds(partial(denoiser, cube), _REPEATS)
        claim = f"1024 x 512 x 200 counts, from and to the {where}: {seconds} s"
        yield format_target(f"{claim}, target {TARGET_SECONDS}", seconds.median_s <= TARGET_SECONDS)
    rows = generate_noisy_cube(_LIVE_ROWS, 640, 224)[:, None]
    for delay in (None, 16):
        streams = (denoiser.stream(rows, delay=delay) for _ in range(2))
        rate = _LIVE_ROWS / min(
            measure_wall_seconds(partial(deque, stream, 0)) for stream in streams
        )
        claim = f"live rows of 640 x 224 with delay={delay}: {rate:.0f} a second"
        yield format_target(f"{claim}, target {TARGET_ROWS_A_SECOND}", rate >= TARGET_ROWS_A_SECOND)


def _measure_paper_network(checkpoint: Path) -> Iterator[str]:
    clean = generate_noisy_cube(512, 512, 31).astype(np.float32)
    clean /= clean.max()
    noisy = np.random.default_rng(0).normal(clean, 0.1).astype(np.float32)

    def score(denoised: Array) -> float:
        return compute_psnr(denoised.transpose(2, 0, 1), clean.transpose(2, 0, 1))

    plain = measure_gpu_seconds(
        partial(create_whole_cube_runner(checkpoint, "cuda"), noisy), _REPEATS
    )
    yield f"The paper's network on 512 x 512 x 31; plain PyTorch: {plain} s"
    exact = Denoiser(fidnet.TorchBackend(fidnet.load_checkpoint(checkpoint).cuda()), plain=True)
    for compiled in (False, True):
        denoiser = Denoiser(create_tuned_backend(checkpoint, compiled), plain=True, device="gpu")
        seconds = measure_gpu_seconds(partial(denoiser, noisy), _REPEATS)
        speed_up = plain.median_s / seconds.median_s
        loss = score(exact(noisy)) - score(denoiser(noisy))
        yield f"On {denoiser.description}"
        yield format_target(
            f"{seconds} s, target {TARGET_PAPER_SECONDS}", seconds.median_s <= TARGET_PAPER_SECONDS
        )
        yield format_target(
            f"{speed_up:.1f} times plain PyTorch, target {TARGET_PAPER_SPEED_UP}",
            speed_up >= TARGET_PAPER_SPEED_UP,
        )
        yield format_target(
            f"{loss:.3f} dB below FP32, target {TARGET_LOSS_DB}", loss <= TARGET_LOSS_DB
        )


def _check_half_precision(checkpoint: Path | str) -> str:
    """Report whether FP16 stays finite on extreme tiles. A backend raises if it does not."""
    backend = create_tuned_backend(checkpoint)
    side = TileRules.from_info(backend.info).max_uncut_side
    tiles = create_extreme_tiles(backend.info, (backend.info.training_bands, side, side))
    claim = f"FP16 stays finite on {', '.join(tiles)} tiles of {backend.info.domain}"
    try:
        backend.run(np.stack(list(tiles.values())))
    except BackendError:
        return format_target(claim, False)
    return format_target(claim, True)


@click.command(cls=Command)
@click.option("--ckpt", "checkpoint", type=PATH, help="Also time this network of bands.")
@click.option("--tests/--no-tests", default=True, help="Run the tests that need a GPU [default].")
def main(checkpoint: Path | None, tests: bool) -> None:
    """Needs PyTorch for CUDA and CuPy. TensorRT and onnxruntime-gpu are timed if installed."""
    print(
        f"Measured on {find_gpu().name} and {describe_processor()}, with PyTorch "
        f"{torch.__version__}"
    )
    for backend in _open_default_backends():
        print(*_time_default_model(backend), sep="\n")
    on_cpu = partial(Denoiser(backend="onnxruntime"), generate_noisy_cube(1024, 512, 200))
    print(
        "The same counts on the CPU alone: "
        f"{min(measure_wall_seconds(on_cpu) for _ in range(2)):.2f} s"
    )
    print(_check_half_precision("default"))
    if checkpoint:
        print(_check_half_precision(checkpoint))
        for line in _measure_paper_network(checkpoint):
            print(line)
    if tests:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *GPU_TEST_FILES]
        sys.exit(subprocess.call(command, cwd=Path(__file__).parents[1]))


if __name__ == "__main__":
    main()
