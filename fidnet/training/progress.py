"""The state of a run: all that resuming needs, besides the weights and the optimiser."""

import math
from dataclasses import dataclass, field

from fidnet_runtime import FIDNetError

_MAX_CONSECUTIVE_FAILURES = 10
_TOLERANCE_DB = 0.03  # by which a validation's score can rise by chance


@dataclass
class Progress:
    """`losses` are those since the last validation, and `history` has a row for each one."""

    step: int = 0
    seconds: float = 0.0
    best_psnr: float = -math.inf
    failures_in_a_row: int = 0
    losses: list[float] = field(default_factory=list)
    history: list[dict[str, float]] = field(default_factory=list)

    def record_step(self, loss: float, seconds: float) -> None:
        self.step += 1
        self.seconds += seconds
        self.losses.append(loss)
        self.failures_in_a_row = self.failures_in_a_row + 1 if math.isnan(loss) else 0
        if self.failures_in_a_row >= _MAX_CONSECUTIVE_FAILURES:
            raise FIDNetError(
                f"the loss was not finite in the {self.failures_in_a_row} steps up to {self.step}; "
                "the checkpoints are intact, so start again with a lower --learning-rate"
            )

    def record_validation(self, psnr: float, epoch: float, rate: float) -> bool:
        """Record a validation score, and return whether it is the best so far.

        A fine-tuned network's starting score must be clearly exceeded.
        """
        finite = [loss for loss in self.losses if not math.isnan(loss)]
        self.history.append(
            {
                "step": self.step,
                "epoch": epoch,
                "seconds": self.seconds,
                "learning_rate": rate,
                "loss": sum(finite) / len(finite) if finite else math.nan,
                "skipped_steps": len(self.losses) - len(finite),
                "validation_psnr": psnr,
            }
        )
        self.losses = []
        start = self.history[0]
        is_significant = (
            self.step == 0 or start["step"] > 0 or psnr > start["validation_psnr"] + _TOLERANCE_DB
        )
        is_best = psnr > self.best_psnr and is_significant
        if is_best:
            self.best_psnr = psnr
        return is_best
