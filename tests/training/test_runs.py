import csv
import itertools
import json
import math
import signal
import subprocess
import sys
import time
from dataclasses import fields

import pytest
import torch
from click.testing import CliRunner

from fidnet import load_checkpoint
from fidnet.checkpoint import read_checkpoint
from fidnet.training.command import main
from fidnet.training.settings import Settings
from fidnet.training.training_step import TrainingStep
from tests.support import assert_input_error

TINY = (
    "--preset paper --spatial-width 4 --spectral-width 2 --patch-size 16 --patch-bands 4 "
    "--batch-size 3 --learning-rate 0.005 --steps 30 --validate-every 10 --precision fp32 "
    "--device cpu"
)


def build_arguments(cubes, out, more=""):
    return ["--data", str(cubes), "--out", str(out), *TINY.split(), *more.split()]


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def train(cubes, out, more=""):
    result = invoke(*build_arguments(cubes, out, more))
    assert result.exit_code == 0, result.output
    return result.output


def load_weights(path):
    return torch.cat([weight.flatten() for weight in load_checkpoint(path).parameters()])


def read_metrics(run, column):
    with (run / "metrics.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file)]


def assert_same_run(run, unbroken):
    for name in ("last.pt", "best.pt"):
        assert torch.equal(load_weights(run / name), load_weights(unbroken / name))
    for column in ("step", "loss", "validation_psnr"):
        assert read_metrics(run, column) == read_metrics(unbroken, column)


@pytest.fixture(scope="module")
def unbroken(cubes, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "unbroken"
    train(cubes, out)
    return out


def test_a_run_learns_and_records_itself(unbroken):
    names = "best.pt curves.png data.h5 last.pt metrics.csv run.json settings.json"
    assert sorted(path.name for path in unbroken.iterdir()) == names.split()
    assert read_metrics(unbroken, "step") == [10, 20, 30]
    scores = read_metrics(unbroken, "validation_psnr")
    assert scores[-1] > scores[0] + 1
    assert read_checkpoint(unbroken / "best.pt")["training"]["psnr"] == pytest.approx(max(scores))
    assert load_checkpoint(unbroken / "best.pt").config.training_tile == 16
    recorded = json.loads((unbroken / "settings.json").read_text())
    assert list(recorded) == [entry.name for entry in fields(Settings)]


def test_recorded_settings_and_the_pack_repeat_the_run(unbroken, tmp_path):
    config, pack = unbroken / "settings.json", unbroken / "data.h5"
    assert invoke("--data", pack, "--out", tmp_path, "--config", config).exit_code == 0
    assert_same_run(tmp_path, unbroken)


def test_a_time_limit_stops_with_both_checkpoints_and_resume_finishes(cubes, unbroken, tmp_path):
    assert "Stopped at step 1 of 30" in train(cubes, tmp_path, "--time-limit 0.001")
    assert torch.equal(load_weights(tmp_path / "best.pt"), load_weights(tmp_path / "last.pt"))
    assert invoke("--data", cubes, "--out", tmp_path, "--resume").exit_code == 0
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_resumes_to_the_same_weights(cubes, unbroken, tmp_path, signal_number):
    arguments = build_arguments(cubes, tmp_path, "--save-every 0")
    with subprocess.Popen([sys.executable, "-m", "fidnet.training", *arguments]) as process:
        while not (tmp_path / "metrics.csv").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal_number)
    assert 0 < read_checkpoint(tmp_path / "last.pt")["training"]["progress"]["step"] < 30
    train(cubes, tmp_path, "--resume")
    assert_same_run(tmp_path, unbroken)
    assert not list(tmp_path.glob(".*"))


def test_a_run_killed_in_its_first_step_resumes_with_its_own_settings(
    cubes, unbroken, tmp_path, monkeypatch
):
    with monkeypatch.context() as patched:
        patched.delattr(TrainingStep, "step")
        assert invoke(*build_arguments(cubes, tmp_path)).exit_code == 1
    assert invoke("--data", cubes, "--out", tmp_path, "--resume").exit_code == 0
    assert_same_run(tmp_path, unbroken)
    (tmp_path / "last.pt").unlink()
    assert_input_error(invoke(*build_arguments(cubes, tmp_path, "--resume")), "--init")


def test_two_processes_train_like_one(cubes, tmp_path):
    """Adam turns rounding in a near-zero gradient into a whole step, so a few weights differ."""
    train(cubes, tmp_path / "one", "--steps 4")
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    loopback = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 -m fidnet.training"
    arguments = build_arguments(cubes, tmp_path / "two", "--steps 4 --micro-batch 1")
    subprocess.run([sys.executable, *launcher.split(), *loopback.split(), *arguments], check=True)
    assert json.loads((tmp_path / "two/run.json").read_text())["processes"] == 2
    difference = (
        load_weights(tmp_path / "one/last.pt") - load_weights(tmp_path / "two/last.pt")
    ).abs()
    assert difference.quantile(0.99) < 1e-4
    assert read_metrics(tmp_path / "two", "loss") == pytest.approx(
        read_metrics(tmp_path / "one", "loss"), 1e-4
    )


@pytest.mark.parametrize("corrupt_step", [math.nan, 1e30])
def test_divergence_never_overwrites_a_good_checkpoint(cubes, tmp_path, monkeypatch, corrupt_step):
    train(cubes, tmp_path / "good", "--steps 12 --schedule halve --learning-rate 0")
    real_step, calls = TrainingStep.step, itertools.count(1)

    def corrupt_weights(training_step, *batch):
        loss = real_step(training_step, *batch)
        if next(calls) == 13:
            for weight in training_step.optimizer.param_groups[0]["params"]:
                weight.data.fill_(corrupt_step)
        return loss

    monkeypatch.setattr(TrainingStep, "step", corrupt_weights)
    result = invoke(*build_arguments(cubes, tmp_path / "bad", "--save-every 0 --learning-rate 0"))
    assert result.exit_code == 1
    assert "not finite" in result.output.splitlines()[-1]
    for name in ("best.pt", "last.pt"):
        assert torch.equal(
            load_weights(tmp_path / "bad" / name), load_weights(tmp_path / "good" / name)
        )


def test_fine_tuning_starts_from_the_checkpoint_and_never_ends_below_it(cubes, unbroken, tmp_path):
    start = unbroken / "best.pt"
    options = "--preset quick --steps 2 --patch-size 16 --patch-bands 4 --learning-rate 0.3"
    options += " --precision fp32 --device cpu"
    assert (
        invoke("--data", cubes, "--out", tmp_path, "--init", start, *options.split()).exit_code == 0
    )
    assert read_metrics(tmp_path, "validation_psnr")[0] == max(
        read_metrics(unbroken, "validation_psnr")
    )
    assert torch.equal(load_weights(tmp_path / "best.pt"), load_weights(start))
    assert not torch.equal(load_weights(tmp_path / "last.pt"), load_weights(start))


def test_invalid_requests_print_one_error_line_and_change_no_run(cubes, unbroken, tmp_path):
    before = (unbroken / "last.pt").read_bytes()
    (tmp_path / "empty").mkdir()
    out = tmp_path / "run"
    assert_input_error(invoke(*build_arguments(cubes, unbroken)), "--resume")
    assert_input_error(invoke(*build_arguments(cubes, unbroken, "--pack-only")), "already holds")
    assert_input_error(invoke(*build_arguments(cubes, unbroken, "--resume --seed 5")), "seed")
    assert_input_error(invoke(*build_arguments(tmp_path / "absent", out)), "--data")
    assert_input_error(invoke(*build_arguments(tmp_path / "empty", out)), "no cube")
    assert_input_error(
        invoke(*build_arguments(unbroken / "data.h5", out, "--patch-size 256")), "--patch-size"
    )
    assert_input_error(invoke(*build_arguments(cubes, out, "--patch-size 30")), "multiple of 4")
    assert_input_error(invoke(*build_arguments(cubes, out, "--learning-rate nan")), "learning")
    tuning = f"--init {unbroken / 'best.pt'} --spectral-width 8"
    assert_input_error(invoke(*build_arguments(cubes, out, tuning)), "spectral_width")
    assert (unbroken / "last.pt").read_bytes() == before
    assert not list(out.glob("*"))


def test_training_from_a_pack_needs_only_what_a_bare_gpu_machine_has(unbroken, tmp_path):
    absent = "PIL google matplotlib onnx onnxruntime openvino platformdirs skimage"
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))\n"
        "from fidnet.training.command import main; main()"
    )
    arguments = build_arguments(unbroken / "data.h5", tmp_path, "--steps 2")
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert (tmp_path / "best.pt").exists()
