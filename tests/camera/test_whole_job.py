"""The camera file, and the ONNX graph that is made from it."""

import json
import re
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

from fidnet_export.command import main as export
from fidnet_runtime import Denoiser, InputError
from simulated_camera import SimulatedCamera
from tests.support import (
    ROOT,
    assert_input_error,
    assert_plain_engine,
    compute_psnr,
    generate_landscape,
    needs_tensorrt,
    run_fidnet,
)
from tests.tensorrt_operators import find_unsupported_nodes

SCENE = generate_landscape(240, 64, 40)
NEW, UNKNOWN = SCENE[192:], generate_landscape(48, 64, 40, seed=9)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, default):
    directory, camera = tmp_path_factory.mktemp("camera"), SimulatedCamera(64, 40, 1500)
    references = camera.capture_references()
    cubes = {"first": camera.take(SCENE[:100]), "second": camera.take(SCENE[100:192])}
    for name, rows in (references | cubes).items():
        np.save(directory / name, rows)
    arguments = [part for name in references for part in (f"--{name}", directory / f"{name}.npy")]
    arguments += [directory / "first.npy", directory / "second.npy"]
    assert run_fidnet("fit", *arguments, "-o", directory / "camera.npz").exit_code == 0
    result = CliRunner().invoke(export, ["--camera", str(directory / "camera.npz"), "--fp16"])
    assert result.exit_code == 0, result.output
    session = onnxruntime.InferenceSession(directory / "camera.onnx")
    return SimpleNamespace(
        directory=directory,
        camera=camera,
        printed=result.output,
        default=Denoiser(default.backend, **references),
        file=Denoiser(default.backend, camera=directory / "camera.npz"),
        graph=lambda raw: session.run(None, {"raw": raw.astype("f4")})[0],
    )


@pytest.mark.parametrize("interface", ["file", "graph"])
def test_camera_file_matches_default_psnr_and_does_not_degrade_unknown_materials(fitted, interface):
    denoise, raw = getattr(fitted, interface), fitted.camera.take(NEW)
    assert compute_psnr(denoise(raw), NEW) > compute_psnr(fitted.default(raw), NEW) - 1
    before = compute_psnr(fitted.camera.capture_ideal(UNKNOWN), UNKNOWN)
    assert compute_psnr(denoise(fitted.camera.take(UNKNOWN)), UNKNOWN) > before


def test_the_graph_has_only_operators_of_tensorrt_10_3(fitted):
    assert find_unsupported_nodes(onnx.load(fitted.directory / "camera.onnx")) == []


def test_the_graph_matches_the_runtime_with_the_same_parameters(fitted):
    raw = fitted.camera.take(NEW)
    assert (
        compute_psnr(fitted.graph(raw), fitted.file(raw)) > compute_psnr(fitted.file(raw), NEW) + 10
    )


def test_the_graph_marks_saturation_that_the_fit_never_saw(fitted):
    raw = fitted.camera.take(NEW)
    raw[9, 9, 10:30] = 4095
    good = ~(fitted.camera.dead | fitted.camera.hot)
    assert np.array_equal(~np.isfinite(fitted.graph(raw))[:, good], (raw == 4095)[:, good])


@needs_tensorrt
def test_the_export_and_build_write_plain_engine_files(fitted):
    result = run_fidnet(
        "build", "--model", fitted.directory / "camera.onnx", "-o", fitted.directory / "b.plan"
    )
    assert "self-check" in result.output
    assert "compute capability" in fitted.printed
    for name in ("camera.engine", "b.plan"):
        assert_plain_engine(fitted.directory / name)
    assert str(fitted.directory).encode() not in (fitted.directory / "camera.onnx").read_bytes()


def test_the_contract_is_printed_and_stored(fitted):
    properties = onnx.load(fitted.directory / "camera.onnx").metadata_props
    contract = json.loads(
        next(entry.value for entry in properties if entry.key == "fidnet.contract")
    )
    assert (contract["input"]["name"], contract["output"]["shape"]) == ("raw", [48, 64, 40])
    assert "reflectance" in contract["output"]["meaning"]
    assert contract["output"]["meaning"] in fitted.printed


def test_the_probe_keeps_its_stored_keys(fitted):
    keys = {entry.key for entry in onnx.load(fitted.directory / "camera.onnx").metadata_props}
    assert keys >= {
        f"fidnet.probe_{name}" for name in ("row", "row_sigma", "answer", "answer_sigma")
    }


def test_doctor_checks_the_graph_and_detects_a_wrong_one(fitted):
    def diagnose_cpu(path):
        return json.loads(run_fidnet("doctor", "--model", path, "--json").stdout)["backends"][-1]

    assert diagnose_cpu(fitted.directory / "camera.onnx")["parity_db"] > 26
    graph = onnx.load(fitted.directory / "camera.onnx")
    for tensor in graph.graph.initializer:
        if tensor.dims == [40, 64] and (values := onnx.numpy_helper.to_array(tensor)).min() > 100:
            tensor.raw_data = (values + 30).tobytes()  # the dark frame
    onnx.save(graph, fitted.directory / "wrong.onnx")
    assert "self-check" in diagnose_cpu(fitted.directory / "wrong.onnx")["problem"]
    paths = [fitted.directory / name for name in ("first.npy", "out.npy", "camera.onnx")]
    assert_input_error(run_fidnet("denoise", *paths[:2], "--model", paths[2]), "--camera")


def test_the_manuals_example_runs_the_graph_with_overlap(fitted, monkeypatch):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    monkeypatch.chdir(fitted.directory)
    np.save("scan.npy", raw := fitted.camera.take(SCENE[:130]))
    exec(code, names := {})
    assert (
        compute_psnr(names["clean"], SCENE[:130])
        > compute_psnr(fitted.default(raw), SCENE[:130]) - 1
    )


def test_other_cameras_and_other_files_are_rejected(fitted):
    with pytest.raises(InputError, match="64 columns x 40 bands"):
        fitted.file(np.zeros((9, 64, 39)))
    with np.load(fitted.directory / "camera.npz") as file:
        np.savez(fitted.directory / "later.npz", **{**file, "fidnet_camera_version": 99})
    np.savez(fitted.directory / "other.npz", cube=NEW)
    for name, arguments in (("later.npz", "upgrade"), ("other.npz", "no camera file")):
        paths = [fitted.directory / part for part in ("first.npy", "out.npy")]
        assert_input_error(
            run_fidnet("denoise", *paths, "--camera", fitted.directory / name), arguments
        )
