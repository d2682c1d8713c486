"""The files of a run. Each is replaced atomically."""

import csv
import importlib.util
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from fidnet.training.settings import Settings
from fidnet_runtime import InputError
from fidnet_runtime.training_api import remove_partial_files, write_atomically


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def best(self) -> Path:
        return self.path / "best.pt"

    @property
    def last(self) -> Path:
        return self.path / "last.pt"

    @property
    def pack(self) -> Path:
        return self.path / "data.h5"

    @property
    def settings(self) -> Path:
        return self.path / "settings.json"

    def check_no_existing_run(self) -> None:
        if self.last.exists() or self.best.exists():
            raise InputError(f"{self.path} already holds a run; add --resume, or change --out")

    def create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        remove_partial_files(self.path)

    def write_settings(self, settings: Settings) -> None:
        _write_json(self.settings, asdict(settings))

    def write_metadata(self, metadata: dict[str, object]) -> None:
        _write_json(self.path / "run.json", metadata)

    def write_metrics(self, history: list[dict[str, float]]) -> None:
        with (
            write_atomically(self.path / "metrics.csv") as temporary_path,
            temporary_path.open("w", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(history[0])
            writer.writerows([f"{value:.7g}" for value in row.values()] for row in history)

    def write_curves(self, history: list[dict[str, float]]) -> None:
        if importlib.util.find_spec("matplotlib") is None:
            return  # a bare GPU machine still trains, and metrics.csv holds the same numbers
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 3.5), layout="constrained")
        curves = {"loss": "training loss", "validation_psnr": "validation PSNR (dB)"}
        for axes, (column, label) in zip(figure.subplots(1, 2), curves.items(), strict=True):
            axes.plot([row["step"] for row in history], [row[column] for row in history], ".-")
            axes.set(xlabel="step", ylabel=label)
            axes.grid(alpha=0.3)
        with write_atomically(self.path / "curves.png") as temporary_path:
            figure.savefig(temporary_path, format="png")


def _write_json(path: Path, content: dict[str, object]) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2) + "\n")
