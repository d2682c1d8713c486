"""The whole TensorRT backend on the fake GPU, against the CPU."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fidnet_export.command import main as export_command
from fidnet_runtime import BackendError, Denoiser, ModelError, fit_camera, read_cube
from fidnet_runtime.backends import check_camera_graph, onnxruntime, onnxruntime_graphs
from fidnet_runtime.core.devices import get_address
from fidnet_runtime.model.camera_graph import read_exported_file
from fidnet_runtime.model.file import DEFAULT_MODEL
from fidnet_runtime.model.graphs import GRAPHS
from simulated_camera import SimulatedCamera
from tests.fake_gpu import install_fake_gpu
from tests.support import (
    ROOT,
    SHARED,
    add_white_noise,
    assert_input_error,
    generate_landscape,
    run_fidnet,
)

MAX_DIFFERENCE_SIGMA = 0.01
REAL_CUBES = [
    DEFAULT_MODEL.with_name("indian_pines.npz"),
    *sorted(SHARED.glob("data/noisy/*.mat")),
    *sorted(SHARED.glob("data/test/*.mat")),
    *sorted(SHARED.glob("data/cameras/*.tif")),
]
NOISY = add_white_noise(generate_landscape(40, 50, 12), 0.02)


def measure_difference(actual, expected, noise):
    """Return the RMS difference over each band's `noise`. Both must have the same nodata."""
    actual, expected = np.ma.getdata(actual), np.ma.getdata(expected)
    np.testing.assert_array_equal(is_finite := np.isfinite(actual), np.isfinite(expected))
    errors = np.subtract(actual, expected, where=is_finite, out=np.zeros(actual.shape))
    return np.sqrt(np.mean(np.square(errors / np.maximum(noise, 1e-12))))


@pytest.mark.parametrize("path", REAL_CUBES, ids=lambda path: path.stem)
def test_real_cubes_match_the_cpu(device, host, path, in_tmp_path):
    arguments = ["--dtype", "float32", "--backend", "tensorrt"]
    assert run_fidnet("denoise", path, "out.npy", *arguments).exit_code == 0
    assert device.counts["enqueues"] > 10
    expected = host.run(read_cube(path).values)
    difference = measure_difference(np.load("out.npy"), expected.cube, expected.findings.noise)
    assert difference < MAX_DIFFERENCE_SIGMA


@settings(max_examples=15)
@given(st.tuples(st.integers(1, 130), st.integers(1, 130), st.integers(1, 70)), st.booleans())
@example((300, 7, 3), False)
@example((5, 1100, 2), True)
@example((12, 12, 513), False)
def test_any_shape_matches_the_cpu(host, shape, is_stream):
    noisy = add_white_noise(generate_landscape(*shape), 0.02)
    noisy[np.random.default_rng(0).random(shape) < 0.003] = 3
    noisy[-1, -1, -1] = np.nan

    def denoise(denoiser):
        if is_stream:
            results = list(denoiser.stream(noisy[:, None], delay=32, uncertainty=True))
        else:
            results = [denoiser.run(noisy, uncertainty=True)]
        return np.concatenate([np.stack([part.cube, part.uncertainty]) for part in results], 1)

    with install_fake_gpu(), Denoiser(backend="tensorrt") as denoiser:
        assert measure_difference(denoise(denoiser), denoise(host), 0.02) < MAX_DIFFERENCE_SIGMA


def test_the_stream_command_matches_the_cpu(host):
    counts = np.ma.getdata(read_cube(REAL_CUBES[0]).values)[:72, :, ::4]
    arguments = "stream --columns 88 --bands 50 --dtype uint16 --delay 16 --backend tensorrt"
    command = [sys.executable, "-m", "tests.fake_gpu", *arguments.split(), "--flush-after", "60"]
    process = subprocess.run(command, input=counts.tobytes(), capture_output=True, cwd=ROOT)
    assert process.returncode == 0, process.stderr
    expected = np.concatenate(list(stream := host.stream(counts[:, None], delay=16)))
    actual = np.frombuffer(process.stdout, "f4").reshape(counts.shape)
    assert measure_difference(actual, expected, stream.status.noise) < MAX_DIFFERENCE_SIGMA


def test_a_camera_file_and_its_engine_match_the_cpu(device, in_tmp_path):
    camera, scene = SimulatedCamera(50, 12, 1500), generate_landscape(128, 50, 12)
    np.save("rows.npy", camera.take(scene[:80]))
    fit_camera(["rows.npy"], "camera.npz", Denoiser(**camera.capture_references()))
    raw = camera.take(scene[80:])
    raw[9, 9, 3:7] = 4095
    expected = Denoiser(backend="onnxruntime", camera="camera.npz").run(raw)
    actual, noise = Denoiser(backend="tensorrt", camera="camera.npz")(raw), expected.findings.noise
    assert measure_difference(actual, expected.cube, noise) < MAX_DIFFERENCE_SIGMA

    printed = CliRunner().invoke(export_command, ["--camera", "camera.npz", "--fp16"]).output
    assert "on Orin (compute capability 8.7); it passed its self-check" in printed
    outputs = [
        check_camera_graph(read_exported_file(Path(name)), backend)[0]()
        for name, backend in (("camera.engine", "tensorrt"), ("camera.onnx", "onnxruntime"))
    ]
    assert measure_difference(*outputs, noise) < MAX_DIFFERENCE_SIGMA
    assert json.loads(run_fidnet("doctor", "--model", "camera.engine", "--json").stdout)["default"]
    result = run_fidnet("denoise", "rows.npy", "out.npy", "--model", "camera.engine")
    assert_input_error(result, "camera's whole job", "--camera")


def test_the_papers_network_matches_the_cpu_from_both_files(device, exports, in_tmp_path):
    path, noisy = exports["fp16"].path, add_white_noise(generate_landscape(20, 28, 5), 0.1)
    assert run_fidnet("build", "--model", path, "-o", "best.engine").exit_code == 0
    expected = Denoiser(path, backend="onnxruntime")(noisy)
    for model in (path, "best.engine"):
        denoiser = Denoiser(model)
        assert denoiser.description == "tensorrt (Orin, fp16)"
        assert measure_difference(denoiser(noisy), expected, 0.1) < MAX_DIFFERENCE_SIGMA


def test_an_engine_file_loads_or_names_the_cause(host, in_tmp_path):
    np.save("in.npy", NOISY)
    arguments = ["denoise", "in.npy", "out.npy", "--overwrite", "--model", "best.engine"]
    with install_fake_gpu():
        run_fidnet("build", "-o", "best.engine")
        assert run_fidnet(*arguments).exit_code == 0
        assert measure_difference(np.load("out.npy"), host(NOISY), 0.02) < MAX_DIFFERENCE_SIGMA
        assert_input_error(run_fidnet(*arguments, "--backend", "openvino"), "TensorRT engine")
        assert_input_error(run_fidnet(*arguments, "--tile", 96), "up to 64 x 64", "--tile")
    with install_fake_gpu(name="Thor", compute_capability=(11, 0)):
        assert_input_error(run_fidnet(*arguments), "on Orin", "capability 11.0", "fidnet build")
    with install_fake_gpu(tensorrt_version="10.13.2"):
        assert_input_error(run_fidnet(*arguments), "tensorrt 10.3.0", "version 10.13.2")
    Path("best.engine").write_bytes(Path("best.engine").read_bytes()[:-9])
    assert_input_error(run_fidnet(*arguments), "damaged")
    Path("best.engine.json").unlink()
    assert_input_error(run_fidnet(*arguments), "without its contract, best.engine.json")
    with pytest.raises(ModelError, match="is a checkpoint; convert it with fidnet-export"):
        Denoiser(ROOT / "fidnet/bundled/default.pt")


@pytest.mark.parametrize(("column_count", "band_count"), [(64, 8), (4300, 3), (9, 600)])
def test_nothing_is_built_after_fidnet_build(device, empty_cache, column_count, band_count):
    result = run_fidnet("build", "--columns", column_count, "--bands", band_count)
    assert "passed its self-check" in result.stdout
    assert "Engines" in result.stderr
    build_count = device.counts["builds"]
    assert build_count <= (1 + len(GRAPHS)) * (1 if column_count == 64 else 2)
    noisy = add_white_noise(generate_landscape(20, column_count, band_count), 0.02)
    with Denoiser(backend="tensorrt", dark=np.zeros((column_count, band_count))) as denoiser:
        for delay in (None, 16):
            assert sum(map(len, denoiser.stream(noisy[:, None], delay=delay))) == 20
    assert device.counts["builds"] == build_count


def test_a_stream_builds_everything_before_its_second_row(device, empty_cache):
    noisy, build_counts = add_white_noise(generate_landscape(40, 1200, 2), 0.02), []

    def generate_rows():
        for row in noisy:
            yield row[None]
            build_counts.append(device.counts["builds"])

    list(Denoiser(backend="tensorrt").stream(generate_rows(), delay=16))
    assert set(build_counts) == {device.counts["builds"]}


def test_closing_frees_every_engine(device):
    with Denoiser(backend="tensorrt") as denoiser:
        denoiser(NOISY)
        assert len(device.engines) == 1 + len(GRAPHS)
    gc.collect()
    assert not device.engines


def test_doctor_reports_the_card_and_runs_every_engine(device):
    report = json.loads(run_fidnet("doctor", "--json").stdout)
    assert report["gpu"].startswith("Orin, compute capability 8.7, 8.0 GiB")
    assert report["default"] == "tensorrt"
    pipeline = report["backends"][0]["pipeline"]
    assert [check["name"] for check in pipeline["engines"]] == ["network", *GRAPHS]
    for check in pipeline["engines"]:
        assert check["call_count"] > 0 < check["milliseconds"]
        assert check["parity_db"] > 50
    assert pipeline["problem"] is None


def drop_nan(outputs):
    if "output" in outputs:
        outputs["output"] = np.nan_to_num(outputs["output"])


def bias_errors(outputs):
    if "standard_error" in outputs:
        outputs["standard_error"] *= 1.1


def zero_later_tiles(outputs):
    if outputs.keys() == {"denoised"}:
        outputs["denoised"][1:] = 0


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(drop_nan, "nodata"), (bias_errors, "standard_error"), (zero_later_tiles, "the result")],
)
def test_a_faulty_engine_fails_the_self_check(device, empty_cache, caplog, fault, cause):
    device.corrupt_outputs = fault
    assert "CPU" in Denoiser().description
    assert cause in caplog.text
    with pytest.raises(BackendError, match=f"self-check.*{cause}"):
        Denoiser(backend="tensorrt")
    assert cause in json.loads(run_fidnet("doctor", "--json").stdout)["backends"][0]["problem"]
    assert "self-check" in run_fidnet("build").stderr.splitlines()[-1]


def test_the_self_check_runs_once_for_each_set_of_engines(device, host, empty_cache, caplog):
    Denoiser().close()
    device.counts.clear()
    denoiser, explicit = Denoiser(), Denoiser(backend="tensorrt")
    assert device.counts["enqueues"] == 2  # the probes
    device.corrupt_outputs = bias_errors
    noisy = add_white_noise(generate_landscape(8, 9, 520), 0.02)
    with pytest.raises(BackendError, match="self-check"):
        explicit(noisy)
    assert measure_difference(denoiser(noisy), host(noisy), 0.02) < MAX_DIFFERENCE_SIGMA
    assert "the rest on the CPU" in caplog.text


def test_the_cuda_backend_has_the_same_self_check(device, empty_cache, monkeypatch):
    """ONNX Runtime's CPU provider can read the fake's memory, so it stands in for CUDA's."""

    def describe_as_host(array):
        sys.modules["cupy"].cuda.get_current_stream().synchronize()
        return "cpu", 0, array.dtype, array.shape, get_address(array)

    for module in (onnxruntime, onnxruntime_graphs):
        monkeypatch.setattr(module, "CUDA_PROVIDER", "CPUExecutionProvider")
        monkeypatch.setattr(module, "CUDA_PROVIDERS", ["CPUExecutionProvider"])
        monkeypatch.setattr(module, "describe_buffer", describe_as_host)
    monkeypatch.setattr(onnxruntime.onnxruntime, "preload_dlls", lambda: None)
    report = json.loads(run_fidnet("doctor", "--json").stdout)["backends"][1]
    assert report["usable"]
    assert len(report["pipeline"]["engines"]) == 1 + len(GRAPHS)
    execute = onnxruntime_graphs.OnnxRuntimeGraphs._execute
    monkeypatch.setattr(
        onnxruntime_graphs.OnnxRuntimeGraphs,
        "_execute",
        lambda self, name, calls: (
            (self.on_gpu and name == "reconstruct") or execute(self, name, calls)
        ),
    )
    with pytest.raises(BackendError, match="self-check, in the engine reconstruct"):
        Denoiser(backend="cuda")
