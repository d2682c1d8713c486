"""The benchmarks run and count correctly. Their timings are never judged here."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from tests.support import ROOT, add_white_noise, generate_landscape, generate_scene


def run_benchmark(name, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_runtime_reports_cost_and_every_backend():
    report = json.loads(run_benchmark("runtime.py", "--size", "32x32x31", "--json"))
    assert report["multiply_accumulates"] * 16**2 == pytest.approx(1003e9, rel=0.002)
    assert report["flops"] == 2 * report["multiply_accumulates"] + report["fft_flops"]
    assert report["fft_flops"] == 4 * 12 * 31 * 2.5 * 1024 * 10
    assert len(report["measurements"]) + 2 * len(report["not_measured"]) >= 9
    assert "onnxruntime (CPU, fp32)" in [row["name"] for row in report["measurements"]]
    assert "3090" in report["paper"]["hardware"]


def test_cost_prints_every_row_of_tables_5_and_6():
    rows = [line.split() for line in run_benchmark("cost.py").strip().splitlines()[2:]]
    assert len(rows) == 12
    assert rows[2][:5] == ["fidnet", "12", "12", "0.48", "0.48"]


def test_ablations_train_every_row_and_report_a_small_budget(tmp_path):
    (tmp_path / "cubes").mkdir()
    for name in ("cubes/a.npy", "cubes/b.npy", "test.npy"):
        np.save(tmp_path / name, generate_scene(12, 12, 3))
    (tmp_path / "small.json").write_text('{"patch_size": 8, "batch_size": 1}')
    paths = {"data": "cubes", "test": "test.npy", "out": "runs", "config": "small.json"}
    options = [f"--{option}={tmp_path / name}" for option, name in paths.items()]
    printed = run_benchmark("ablations.py", *options, "--budget=1")
    assert [len(table.splitlines()) - 2 for table in printed.split("\n\n")[:3]] == [6, 9, 5]
    assert len(list(tmp_path.glob("runs/*/best.pt"))) == 17
    assert "NOT the paper's recipe" in printed


@pytest.mark.parametrize("name", ["fourier_figure.py", "real_noise.py"])
def test_figures_are_drawn_for_any_model(exports, tmp_path, name):
    np.save(tmp_path / "cube.npy", add_white_noise(generate_scene(20, 24, 6), 0.02))
    picture = tmp_path / "figure.png"
    run_benchmark(name, tmp_path / "cube.npy", "--model", exports["fp16"].path, "-o", picture)
    assert np.asarray(Image.open(picture).convert("L")).std() > 30


def test_science_measures_every_target(tmp_path):
    np.save(tmp_path / "cube.npy", generate_landscape(64, 64, 24))
    lines = run_benchmark("science.py", tmp_path / "cube.npy", "--repeats=1").splitlines()
    assert len([line for line in lines if " of 2" in line]) == 18
    assert next(line for line in lines if "road along a row" in line).endswith("2 of 2")


def test_analysis_finds_that_denoising_helps_where_noise_is_the_obstacle(tmp_path):
    labels = 1 + np.arange(40)[:, None] // 14 + np.zeros(40, int)
    clean = 0.5 + 0.01 * np.sin(labels[..., None] * np.arange(30) / 4)
    savemat(tmp_path / "a.mat", {"data": add_white_noise(clean, 0.03), "labels": labels})
    savemat(tmp_path / "b.mat", {"data": add_white_noise(clean, 0.03), "map": labels == 1})
    arguments = (tmp_path / "b.mat", "--classes", tmp_path / "a.mat", tmp_path / "a.mat")
    lines = run_benchmark("analysis.py", *arguments).splitlines()
    for line in lines[1:4]:
        raw, *_, ours, _ = map(float, line.split()[-7:])
        assert ours > 1.05 * raw


def test_peers_are_scored_on_one_cube(tmp_path):
    clean = generate_landscape(40, 40, 16)
    np.save(tmp_path / "clean.npy", clean)
    np.save(tmp_path / "noisy.npy", add_white_noise(clean, 0.05))
    printed = run_benchmark("peers.py", tmp_path / "noisy.npy", tmp_path / "clean.npy")
    command, ours, mnf, subspace = (float(line.split()[-1]) for line in printed.splitlines()[2:6])
    assert command == pytest.approx(ours, abs=0.02)
    assert ours > subspace > mnf > 26


def test_transfers_count_each_call_on_the_fake_gpu():
    _, calls, _, synchronizations, downloads, cubes = run_benchmark(
        "transfers.py", "40x40x12"
    ).split()[-6:]
    assert 8 <= int(calls) < 40
    assert 0 < int(downloads) <= int(synchronizations)
    assert float(cubes) > 0


def test_camera_finds_that_long_references_are_better_than_one_frame(tmp_path):
    np.save(tmp_path / "cube.npy", generate_landscape(130, 48, 16))
    lines = run_benchmark("camera.py", tmp_path / "cube.npy").splitlines()
    *_, long, _, one_frame, _ = next(line for line in lines if "low light" in line).split()
    assert float(long) < 0.5 < float(one_frame)


def test_the_quality_benchmarks_run_without_public_scenes():
    lines = run_benchmark("yardstick.py", "--cube", "fields_31", "--case", "mixture").splitlines()
    before, baseline, after = map(float, lines[1].split()[2:5])
    assert after > max(before + 15, baseline)
    assert baseline > before + 5
    output = run_benchmark("gauntlet.py", "--cube", "fields_31", "--case", "interference")
    assert "1 of 1 trials pass" in output
