"""Evaluation, training and export, by command and by API, at the usual size and ten times it."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click
import numpy as np

import fidnet
from cubes import generate_noisy_cube
from fidnet.data.scenes import ReadOptions, read_scenes
from fidnet.evaluation.scoring import score_scenes
from fidnet.training.run import train
from fidnet_export.exporter import export_model
from fidnet_runtime import Denoiser
from fidnet_runtime.cli.base import Command
from fidnet_runtime.cli.tables import format_table
from measuring import describe_processor, measure_wall_seconds, run_command

_EVALUATED = ((256, 256, 31), (809, 811, 31), (499, 501, 3), (101, 99, 425), (2000, 64, 30))
# Scenes, their shape, and steps.
_TRAINED = (
    (3, (256, 256, 31), 20),
    (30, (256, 256, 31), 20),
    (3, (256, 256, 31), 200),
    (3, (499, 501, 3), 20),
    (3, (141, 139, 425), 20),
)
_CALIBRATED = ((145, 145, 200), (1450, 145, 200))
_WIDE = fidnet.NetworkConfig(spatial_width=40, spectral_width=38)  # ten times the paper's weights

# What it is, the command's words, and the same as a call.
Job = tuple[str, list[object], Callable[[], object]]


def _save_cube(path: Path, shape: tuple[int, int, int]) -> Path:
    np.save(path, generate_noisy_cube(*shape))
    return path


def _format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _time_evaluation(directory: Path) -> Iterator[Job]:
    def call(path: Path) -> object:
        return score_scenes(Denoiser(), read_scenes([path], ReadOptions()), ["mixture"])

    for shape in _EVALUATED:
        path = _save_cube(directory / "clean.npy", shape)
        yield _format_shape(shape), ["fidnet-evaluate", path, "--case=mixture"], partial(call, path)


def _time_training(directory: Path) -> Iterator[Job]:
    for number, (count, shape, steps) in enumerate(_TRAINED):
        data, first, second = (directory / f"{name}{number}" for name in ("data", "a", "b"))
        data.mkdir()
        scene = _save_cube(data / "0.npy", shape)
        for index in range(1, count):
            shutil.copy(scene, data / f"{index}.npy")
        yield (
            f"{count} scenes of {_format_shape(shape)}, {steps} steps",
            ["fidnet-train", f"--data={data}", f"--out={first}", f"--steps={steps}"],
            partial(train, data, second, steps=steps),
        )


def _export(directory: Path) -> Iterator[Job]:
    checkpoint, model = directory / "network.pt", directory / "network.onnx"
    arguments: list[object] = ["fidnet-export", f"--ckpt={checkpoint}"]
    for network in (fidnet.FIDNet(), fidnet.FIDNet(_WIDE), fidnet.load_checkpoint("default")):
        fidnet.save_checkpoint(network, checkpoint)
        size = sum(weights.numel() for weights in network.parameters())
        yield f"{size:,} parameters", arguments, partial(export_model, network.eval(), model)
    for shape in _CALIBRATED:
        cube = _save_cube(directory / "noisy.npy", shape)
        yield (
            f"INT8, calibrated on {_format_shape(shape)}",
            [*arguments, "--int8", "--calibrate", cube],
            partial(export_model, network, model, calibration=[cube]),
        )


_JOBS = {"evaluation": _time_evaluation, "training": _time_training, "export": _export}


@click.command(cls=Command)
@click.argument("parts", type=click.Choice(list(_JOBS)), nargs=-1)
def main(parts: tuple[str, ...]) -> None:
    """Times are in seconds. A call has its libraries loaded, and a command does not."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for part in parts or _JOBS:
            for name, (program, *arguments), call in _JOBS[part](Path(directory)):
                seconds, megabytes = run_command(str(program), *arguments)
                figures = f"{seconds:.1f}", f"{measure_wall_seconds(call):.1f}", f"{megabytes:.0f}"
                rows.append((f"{part}: {name}", *figures))
    print(f"Measured on {describe_processor()}")
    print(format_table(("work", "command", "API", "peak MB"), rows))


if __name__ == "__main__":
    main()
