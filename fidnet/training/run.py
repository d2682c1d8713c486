"""Starting or resuming a run."""

import logging
import math
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from fidnet.checkpoint import load_checkpoint, read_checkpoint
from fidnet.data.extremes import mask_extreme_samples
from fidnet.data.materials import load_installed_materials
from fidnet.data.pack import is_pack, write_pack
from fidnet.data.patches import PatchSet, list_patches, split_by_scene
from fidnet.data.real_pairs import read_pairs
from fidnet.data.scenes import ReadOptions, read_scenes
from fidnet.network import FIDNet
from fidnet.training.distributed_context import DistributedContext, join_process_group
from fidnet.training.loop import Trainer
from fidnet.training.run_directory import RunDirectory
from fidnet.training.settings import (
    ARCHITECTURE,
    CHANGEABLE_ON_RESUME,
    PRESETS,
    Settings,
    validate_settings,
)
from fidnet_runtime import InputError

logger = logging.getLogger(__name__)

_SCENE_PER_PATCH = 2.25  # the spectral stage needs more pixels than the network
_NO_DATA = "there are no scenes; give --data, or train a network of components on synthetic ones"


def train(
    data: Path | None,
    out: Path,
    preset: str | None = None,
    resume: bool = False,
    noisy: Path | None = None,
    **changes: Any,
) -> Trainer:
    """Train on a directory of cubes, or a packed file, into `out`.

    Args:
        data: None trains on synthetic scenes alone, which needs a network of components.
        noisy: a real noisy exposure of each cube in `data`, under the same name.
        changes: fields of `Settings`.
    """
    started, directory = time.monotonic(), RunDirectory(out)
    if not resume:
        directory.check_no_existing_run()
    state = _load_saved_state(directory) if resume else None
    if noisy and not state:  # synthetic scenes have other noise than the camera's
        changes.setdefault("synthetic_share", 0)
    if not (data or state or changes.get("init")):
        changes.setdefault("synthetic_share", 1)
    settings = choose_settings(preset, changes, state["settings"] if state else None)

    with join_process_group(settings.device) as context:
        if settings.batch_size < context.size:
            raise InputError(
                f"{context.size} processes need a --batch-size of at least {context.size}"
            )
        network = _create_initial_network(settings, directory.last if state else settings.init)
        pack = _prepare_shared_pack(
            data, noisy, directory, settings, context, reuse=state is not None
        )
        patches = split_by_scene(_list_pack_patches(pack, settings), settings.validation_scenes)
        if not patches[0].patches and (settings.synthetic_share < 1 or settings.domain == "bands"):
            raise InputError(_NO_DATA)
        trainer = Trainer(network.to(context.device), settings, patches, directory, context)
        if state:
            trainer.restore(state)
        if context.is_leader:
            trainer.log_start(data)
        trainer.run(started + (settings.time_limit or math.inf))
        if context.is_leader:
            _log_outcome(trainer, settings, directory)
    return trainer


def choose_settings(
    preset: str | None, changes: Mapping[str, Any], saved: Mapping[str, Any] | None = None
) -> Settings:
    """Merge the preset, the network being fine-tuned and `changes`; later ones override."""
    if preset is not None and preset not in PRESETS:
        raise InputError(f"unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
    changes = validate_settings(changes, "the call")
    if "epochs" in changes:
        changes.setdefault("steps", 0)  # or a preset's steps would silently override them
    if saved is None:
        inherited = {}
        if changes.get("init"):
            config = asdict(load_checkpoint(changes["init"]).config)
            inherited = {name: config[name] for name in ARCHITECTURE}
            if config["folded"]:
                inherited["patch_bands"] = config["training_bands"]
            _check_conflicts(changes, inherited, "the checkpoint to fine-tune")
        on_bands = (inherited | changes).get("domain") == "bands"
        default_preset = "paper" if on_bands else "fine-tune" if inherited else "default"
        return Settings(**PRESETS[preset or default_preset] | inherited | changes)
    saved = asdict(Settings(**saved))  # an earlier release saved fewer
    fixed = {name: value for name, value in saved.items() if name not in CHANGEABLE_ON_RESUME}
    _check_conflicts(changes, fixed, "the run being resumed")
    return Settings(**{**saved, "time_limit": 0.0, **changes})


def _list_pack_patches(pack: Path, settings: Settings) -> PatchSet:
    if settings.domain == "bands":
        return list_patches(pack, settings.patch_size, settings.patch_bands)
    return list_patches(pack, round(_SCENE_PER_PATCH * settings.patch_size), sys.maxsize)


def _check_conflicts(changes: Mapping[str, Any], fixed: Mapping[str, Any], owner: str) -> None:
    for name in fixed.keys() & changes.keys():
        if changes[name] != fixed[name]:
            raise InputError(f"{owner} has {name} {fixed[name]}, which cannot change; leave it out")


def _load_saved_state(directory: RunDirectory) -> dict[str, Any] | None:
    """Return the saved state, or None if the run never reached its first step."""
    if not directory.last.exists():
        if directory.best.exists():
            raise InputError(f"{directory.last} is gone; start a new run from best.pt with --init")
        return None
    state: dict[str, Any] = read_checkpoint(directory.last).get("training") or {}
    if "optimizer" not in state:
        raise InputError(
            f"{directory.last} has no training state; start a new run from it with --init"
        )
    return state


def _create_initial_network(settings: Settings, checkpoint: Path | str | None) -> FIDNet:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        network = FIDNet(settings.network)
    if checkpoint:
        network.load_state_dict(load_checkpoint(checkpoint).state_dict())
    return network


def pack_data(
    data: Path | None, directory: RunDirectory, settings: Settings, noisy: Path | None = None
) -> None:
    reading = ReadOptions(
        settings.variable, settings.layout, settings.nodata, settings.crop, settings.noisy_variable
    )
    if settings.noisy_variable and not noisy:
        raise InputError("--noisy-variable needs --noisy, which may be the path of --data")
    if data is None and (noisy or settings.synthetic_share < 1 or settings.domain == "bands"):
        raise InputError(_NO_DATA)
    for option, path in (("--data", data), ("--noisy", noisy)):
        if path and not path.exists():
            raise InputError(f"there is nothing at {path}; check {option}")
    materials = load_installed_materials() if settings.synthetic_share else None
    directory.create()
    paths = [data] if data else []
    scenes = read_pairs(paths, noisy, None, reading) if noisy else read_scenes(paths, reading)
    write_pack(
        directory.pack, map(mask_extreme_samples, scenes), materials, needs_scenes=data is not None
    )


def _prepare_shared_pack(
    data: Path | None,
    noisy: Path | None,
    directory: RunDirectory,
    settings: Settings,
    context: DistributedContext,
    reuse: bool,
) -> Path:
    pack = data if data and is_pack(data) else None
    if pack and noisy:
        raise InputError(f"{pack} is packed already; give --noisy when you make the pack")
    if context.is_leader:
        if pack or (reuse and directory.pack.exists()):
            directory.create()
        else:
            pack_data(data, directory, settings, noisy)
    context.wait_for_all()
    return pack or directory.pack


def _log_outcome(trainer: Trainer, settings: Settings, directory: RunDirectory) -> None:
    progress = trainer.progress
    speed = progress.step * settings.batch_size / max(progress.seconds, 1e-9)
    if progress.step < trainer.total_steps:
        outcome = f"Stopped at step {progress.step} of {trainer.total_steps} (--resume goes on)"
    else:
        outcome = f"Finished with {progress.best_psnr:.2f} dB on validation"
    if settings.init and progress.history:
        gain = progress.best_psnr - progress.history[0]["validation_psnr"]
        logger.info(
            "On validation, fine-tuning %s",
            f"gained {gain:.2f} dB"
            if gain > 0
            else "did not help, so best.pt is the starting network",
        )
    logger.info(
        "%s, at %.2f patches a second; the best checkpoint is %s", outcome, speed, directory.best
    )
