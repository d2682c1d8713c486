"""The training loop: schedule, validation, checkpoints and stopping."""

import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import torch

import fidnet_runtime
from fidnet.checkpoint import save_checkpoint
from fidnet.data.patches import PatchSet
from fidnet.network import FIDNet
from fidnet.training.batches import iterate_band_pairs
from fidnet.training.component_batches import iterate_component_pairs
from fidnet.training.distributed_context import DistributedContext
from fidnet.training.progress import Progress
from fidnet.training.run_directory import RunDirectory
from fidnet.training.settings import Settings
from fidnet.training.training_step import TrainingStep
from fidnet.training.validation import Validation
from fidnet_runtime import FIDNetError, InputError

logger = logging.getLogger(__name__)

_HALVING_POINT = 0.8  # the paper's 40 of 50 epochs


def compute_learning_rate(settings: Settings, step: int, total: int) -> float:
    if settings.schedule == "cosine":
        return settings.learning_rate * (1 + math.cos(math.pi * step / total)) / 2
    return settings.learning_rate / (2 if step >= _HALVING_POINT * total else 1)


class Trainer:
    def __init__(
        self,
        network: FIDNet,
        settings: Settings,
        patches: tuple[PatchSet, PatchSet],
        directory: RunDirectory,
        context: DistributedContext,
    ) -> None:
        self._patches = training, validation = patches
        self._network = network
        self._settings = settings
        self._directory = directory
        self._context = context
        self._validation = Validation(validation, settings)
        self._steps_per_epoch = max(1, len(training.patches)) / settings.batch_size
        self._validate_every = settings.validate_every or math.ceil(self._steps_per_epoch)
        self._data = [len(training.patches), training.scenes]
        self._saved_at = time.monotonic()
        self.total_steps = settings.steps or math.ceil(settings.epochs * self._steps_per_epoch)
        self.training_step = TrainingStep(network, settings, context)
        self.progress = Progress()

    def restore(self, state: dict[str, Any]) -> None:
        if state["data"] != self._data:
            raise InputError("the data differ from those of this run; start another, with --init")
        self.training_step.optimizer.load_state_dict(state["optimizer"])
        self.progress = Progress(**state["progress"])

    def log_start(self, data: Path | None) -> None:
        """Write the run's settings and metadata, and log a summary."""
        training, validation = self._patches
        self._directory.write_settings(self._settings)
        metadata: dict[str, object] = {
            "data": data and str(data),
            "training_scenes": training.scenes,
            "validation_scenes": validation.scenes,
            "training_patches": len(training.patches),
            "total_steps": self.total_steps,
            "device": str(self._context.device),
            "processes": self._context.size,
            "precision": "bf16" if self.training_step.bf16 else "fp32",
            "fidnet": fidnet_runtime.__version__,
            "torch": str(torch.__version__),
        }
        self._directory.write_metadata(metadata)
        count, noun = len(training.scenes), "pair" if training.has_pairs else "scene"
        fraction = self._settings.synthetic_share if self._settings.domain == "components" else 0
        sources = [f"{count} {noun}{'s' * (count > 1)}"] if fraction < 1 else []
        sources += ["synthetic scenes"] if fraction else []
        logger.info(
            "Training %(total_steps)d steps on %(sources)s (%(device)s, %(precision)s); "
            "validating on %(names)s",
            {
                **metadata,
                "sources": " and ".join(sources),
                "names": ", ".join(validation.scenes) or "other synthetic scenes",
            },
        )

    def run(self, deadline: float) -> None:
        """Train to the last step, the deadline (in time.monotonic's seconds) or an interrupt."""
        progress, is_leader = self.progress, self._context.is_leader
        if is_leader and progress.step == 0:
            self._begin_run()
        steps = range(progress.step, self.total_steps)
        pairs = iterate_band_pairs if self._settings.domain == "bands" else iterate_component_pairs
        with (
            _defer_interrupts() as interrupted,
            click.progressbar(
                pairs(self._patches[0], self._settings, self._context, steps),
                len(steps),
                show_pos=True,
                item_show_func=lambda _: self._format_status(),
                file=sys.stderr,
                hidden=not (is_leader and sys.stderr.isatty()),
            ) as batches,
        ):
            started = time.monotonic()
            for noisy, clean in batches:
                rate = compute_learning_rate(self._settings, progress.step, self.total_steps)
                loss = self.training_step.step(noisy, clean, rate)
                progress.record_step(loss, time.monotonic() - started)
                if is_leader:
                    self._finish_step(rate)
                started = time.monotonic()
                if self._context.is_set_in_any_process(interrupted.is_set() or started >= deadline):
                    break
        if is_leader:
            self._finish()

    def _begin_run(self) -> None:
        self._save_last()  # so that even the earliest crash resumes with these settings
        if self._settings.init and not self.progress.history:
            self._validate(0.0)  # so that best.pt is never worse than what it started from

    def _finish_step(self, rate: float) -> None:
        step = self.progress.step
        if step % self._validate_every == 0 or step == self.total_steps:
            self._validate(rate)
        if time.monotonic() - self._saved_at >= self._settings.save_every:
            self._save_last()

    def _validate(self, rate: float) -> None:
        psnr, step = self._validation.score(self._network), self.progress.step
        if self.progress.record_validation(psnr, step / self._steps_per_epoch, rate):
            self._save_best(psnr)
        self._directory.write_metrics(self.progress.history)
        if not step:
            logger.info("Before training: %.2f dB", psnr)
        elif not sys.stderr.isatty():
            loss = self.progress.history[-1]["loss"]
            logger.info("Step %d of %d: loss %.4f, %.2f dB", step, self.total_steps, loss, psnr)

    def _save_best(self, psnr: float) -> None:
        record = {"settings": asdict(self._settings), "step": self.progress.step, "psnr": psnr}
        save_checkpoint(self._network, self._directory.best, record)

    def _save_last(self) -> None:
        # Finite weights can still be too large to give a finite loss, so try them first.
        if self.progress.failures_in_a_row or math.isnan(self._validation.score(self._network, 1)):
            return
        state = {
            "settings": asdict(self._settings),
            "data": self._data,
            "optimizer": self.training_step.optimizer.state_dict(),
            "progress": asdict(self.progress),
        }
        save_checkpoint(self._network, self._directory.last, state)
        self._saved_at = time.monotonic()
        if self.progress.history:
            self._directory.write_curves(self.progress.history)

    def _finish(self) -> None:
        self._save_last()
        if self.progress.best_psnr > -math.inf:
            return
        # Left out of the history, so that a stop cannot change which checkpoint ends up best.
        psnr = self._validation.score(self._network)
        if math.isnan(psnr):
            raise FIDNetError("the network's output is not finite; use a lower --learning-rate")
        self._save_best(psnr)

    def _format_status(self) -> str:
        losses, best = self.progress.losses, self.progress.best_psnr
        parts = [f"loss {losses[-1]:.4f}"] if losses else []
        return ", ".join(parts + ([f"best {best:.2f} dB"] if best > -math.inf else []))


@contextmanager
def _defer_interrupts() -> Iterator[threading.Event]:
    """Ctrl-C and a scheduler's SIGTERM end the run at the next step, where it can be saved."""
    interrupted = threading.Event()
    may_handle = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if may_handle else []
    earlier = {number: signal.signal(number, lambda *_: interrupted.set()) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
