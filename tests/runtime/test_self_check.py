"""The probe that every backend answers, and fidnet doctor."""

import json
from dataclasses import replace

import numpy as np
import pytest

from fidnet_runtime import BackendError, Denoiser, diagnosis
from fidnet_runtime.backends import open_backend, run_self_check
from fidnet_runtime.backends.gpu import has_gpu
from fidnet_runtime.backends.onnxruntime import CpuBackend
from fidnet_runtime.model.file import DEFAULT_MODEL, ModelFile
from tests.support import (
    FunctionBackend,
    add_white_noise,
    assert_input_error,
    generate_landscape,
    run_fidnet,
)

MODEL = ModelFile.read(DEFAULT_MODEL)
without_gpu = pytest.mark.skipif(has_gpu(), reason="tests what happens without a GPU")


@pytest.mark.parametrize(
    ("precision", "parity", "passes"),
    [("bf16", 48, True), ("bf16", 35, False), ("fp32", 55, False)],
)
def test_the_threshold_suits_the_precision(precision, parity, passes):
    model = replace(MODEL, info=replace(MODEL.info, precision="fp32"))
    backend = FunctionBackend(
        lambda _: model.probe.expected_output + 10 ** (-parity / 20), model.info
    )
    backend.precision = precision
    if passes:
        assert run_self_check(backend, model) == pytest.approx(parity, abs=0.01)
    else:
        with pytest.raises(BackendError, match="self-check"):
            run_self_check(backend, model)


@without_gpu
@pytest.mark.parametrize("faulty_predictor", [np.copy, lambda tile: tile * np.nan])
def test_a_faulty_backend_raises_if_named_and_is_skipped_by_default(
    monkeypatch, caplog, faulty_predictor
):
    openvino = pytest.importorskip("fidnet_runtime.backends.openvino")
    monkeypatch.setattr(
        openvino.OpenVINOBackend, "_run", lambda _, tiles: map(faulty_predictor, tiles)
    )
    with pytest.raises(BackendError, match="cannot use openvino"):
        open_backend(MODEL, "openvino")
    assert Denoiser().backend.description.startswith("onnxruntime")
    assert "Trying the next backend" in caplog.text


def test_non_finite_output_after_the_check_is_never_written(monkeypatch, in_tmp_path):
    def fail_after_probe(_, tiles):
        is_probe = tiles[0].shape == MODEL.probe.noisy.shape
        return MODEL.probe.expected_output[None] if is_probe else np.full_like(tiles, np.inf)

    monkeypatch.setattr(CpuBackend, "_run", fail_after_probe)
    np.save("in.npy", add_white_noise(generate_landscape(20, 20, 9), 0.05))
    result = run_fidnet("denoise", "in.npy", "out.npy", "--backend", "onnxruntime")
    assert_input_error(result, "non-finite")
    assert [path.name for path in in_tmp_path.iterdir()] == ["in.npy"]


@without_gpu
def test_doctor_scores_what_works_and_names_a_fix_for_the_rest():
    metadata = json.loads(run_fidnet("doctor", "--json").output)
    by_name = {backend["name"]: backend for backend in metadata["backends"]}
    assert by_name[metadata["default"]]["parity_db"] > 40
    assert by_name["onnxruntime"]["probe_ms"] > 0
    assert "pip install" in by_name["cuda"]["problem"]
    assert "no NVIDIA GPU" in by_name["tensorrt"]["problem"]


def test_doctor_notices_both_onnx_runtimes(monkeypatch):
    monkeypatch.setattr(diagnosis.metadata, "version", lambda _: "1.0")
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in run_fidnet("doctor").output
