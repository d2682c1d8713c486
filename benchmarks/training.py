"""Training speed on the paper's patches, beside plain PyTorch."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import torch

from fidnet import FIDNet
from fidnet.data.pack import write_pack
from fidnet.data.patches import PatchSet, list_patches
from fidnet.data.scenes import Scene
from fidnet.training.batches import iterate_band_pairs
from fidnet.training.distributed_context import DistributedContext, join_process_group
from fidnet.training.loss import compute_fidnet_loss
from fidnet.training.settings import Settings
from fidnet.training.training_step import TrainingStep
from fidnet_runtime.cli.base import Command
from fidnet_runtime.cli.tables import format_table
from measuring import (
    Latency,
    describe_processor,
    get_peak_megabytes,
    measure_wall_seconds,
    run_in_new_process,
)

TARGET_SPEED_UP = 2.0

Step = Callable[[], object]


def create_plain_step(settings: Settings, context: DistributedContext, _: PatchSet) -> Step:
    """Return the textbook loop in FP32, with its data already on the device."""
    torch.backends.cudnn.benchmark = True
    network = FIDNet().to(context.device)
    optimizer = torch.optim.Adam(network.parameters(), settings.learning_rate)
    shape = (settings.batch_size, settings.patch_bands, settings.patch_size, settings.patch_size)
    noisy, clean = torch.rand(2, *shape, device=context.device)

    def run_step() -> float:
        optimizer.zero_grad()
        loss = compute_fidnet_loss(network(noisy), clean, settings.fourier_weight)
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_step


def create_toolkit_step(settings: Settings, context: DistributedContext, patches: PatchSet) -> Step:
    """Return the step of fidnet-train, which includes reading the pack and drawing noise."""
    training_step = TrainingStep(FIDNet().to(context.device), settings, context)
    pairs = iterate_band_pairs(patches, settings, context, range(settings.steps))
    return lambda: training_step.step(*next(pairs), settings.learning_rate)


def create_data_step(settings: Settings, context: DistributedContext, patches: PatchSet) -> Step:
    pairs = iterate_band_pairs(patches, settings, context, range(settings.steps))
    return lambda: next(pairs)[0].sum().item()


def measure(
    make_step: Callable[[Settings, DistributedContext, PatchSet], Step],
    settings: Settings,
    pack: Path,
) -> tuple[float, float]:
    """Patches a second, from the median step after one of warm-up, and peak megabytes."""
    with join_process_group(settings.device) as context:
        patches = list_patches(pack, settings.patch_size, settings.patch_bands)
        step = make_step(settings, context, patches)
        seconds = [measure_wall_seconds(step) for _ in range(settings.steps)]
    return settings.batch_size / Latency.from_seconds(seconds[1:]).median_s, get_peak_megabytes()


@click.command(cls=Command)
@click.option("--batch-size", type=click.IntRange(1), default=16, show_default=True)
@click.option("--steps", type=click.IntRange(1), default=2, help="Timed steps [default: 2].")
def main(batch_size: int, steps: int) -> None:
    """Plain PyTorch needs about 1 GB for each patch of the batch."""
    settings = Settings(batch_size=batch_size, steps=steps + 1)
    contenders = {
        f"plain PyTorch, batch of {batch_size}": (create_plain_step, settings),
        "fidnet-train": (create_toolkit_step, settings),
        "plain PyTorch, batch of 1": (create_plain_step, Settings(batch_size=1, steps=4 * steps)),
        "reading and noise alone": (create_data_step, settings),
    }
    with tempfile.TemporaryDirectory() as directory:
        pack = Path(directory, "data.h5")
        cube = np.random.default_rng(0).random((31, 256, 256), np.float32)
        write_pack(pack, [Scene("random", cube)])
        results = [run_in_new_process(measure, *run, pack) for run in contenders.values()]
    print(
        "Measured on",
        torch.cuda.get_device_name() if torch.cuda.is_available() else describe_processor(),
    )
    rows = [
        (name, f"{speed:.2f}", f"{peak:,.0f}")
        for name, (speed, peak) in zip(contenders, results, strict=True)
    ]
    print(format_table(("path", "patches a second", "peak host MB"), rows))
    speed_up = results[1][0] / results[0][0]
    verdict = "met" if speed_up >= TARGET_SPEED_UP else "MISSED"
    print(f"{verdict}: {speed_up:.1f} times plain PyTorch, target {TARGET_SPEED_UP}")


if __name__ == "__main__":
    main()
