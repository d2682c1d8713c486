import importlib.util

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx.numpy_helper import to_array

from fidnet_export import exporter
from fidnet_export.command import main
from fidnet_runtime import Denoiser
from fidnet_runtime.backends.tensorrt.network import derive_network_profile
from fidnet_runtime.model.file import DEFAULT_MODEL, ModelFile
from fidnet_runtime.model.onnx_message import convert_for_cpu
from tests.support import (
    add_white_noise,
    assert_input_error,
    compute_psnr,
    generate_landscape,
    load_real_tensorrt,
)


def export_int8(path, *cubes):
    """The bundled graph stands in for a trace, which is slow."""
    graph = onnx.load_from_string(convert_for_cpu(DEFAULT_MODEL.read_bytes()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exporter, "trace_network", lambda *_: graph)
        arguments = ["--ckpt", "default", "-o", path, "--int8", "--calibrate", *cubes]
        result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    assert result.output.startswith("Wrote")


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    directory = tmp_path_factory.mktemp("int8")
    cubes = [directory / f"{seed}.npy" for seed in (1, 2)]
    for seed, cube in enumerate(cubes):
        np.save(cube, add_white_noise(generate_landscape(60, 90, 20, seed + 1), 0.03) * 4000)
    export_int8(directory / "m.onnx", *cubes)
    return directory / "m.onnx"


@pytest.mark.parametrize("backend", [None, "onnxruntime"])
def test_int8_costs_little_on_another_scene(quantised, default, backend):
    clean = generate_landscape(64, 64, 30)
    noisy = add_white_noise(clean, 0.03)
    denoiser = Denoiser(quantised, backend=backend)
    assert (
        denoiser.backend.description.split()[0]
        == (backend or default.backend.description).split()[0]
    )
    assert compute_psnr(denoiser(noisy), clean) > compute_psnr(default(noisy), clean) - 0.3


def test_cubes_of_high_contrast_and_unlike_shapes_calibrate(tmp_path):
    rng = np.random.default_rng(0)
    for name, side in (("a.npy", 60), ("b.npy", 30)):
        clean = rng.random((side, side, 8)) ** 6 @ rng.random((8, 60))
        np.save(tmp_path / name, add_white_noise(clean, 1e-4))
    export_int8(tmp_path / "m.onnx", tmp_path / "a.npy", tmp_path / "b.npy")
    assert ModelFile.read(tmp_path / "m.onnx").info.precision == "int8"


def test_the_file_is_symmetric_and_tensorrt_builds_it(quantised):
    graph = onnx.load(quantised).graph
    constants = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    zero_points = [
        constants[node.input[2]] for node in graph.node if "uantizeLinear" in node.op_type
    ]
    assert len(zero_points) > sum(node.op_type == "Conv" for node in graph.node) / 2
    assert all(point.dtype == np.int8 and not point.any() for point in zero_points)
    if any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        model = ModelFile.read(quantised)
        assert (
            load_real_tensorrt().build_engine(model.content, derive_network_profile(model.info))[
                1:4
            ]
            == b"trt"
        )


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("--int8", "--calibrate"),
        ("--calibrate blank.npy", "--int8"),
        ("--int8 --fp16 --calibrate blank.npy", "drop --fp16"),
        ("--int8 --calibrate blank.npy", "blank"),
    ],
)
def test_int8_needs_real_cubes(in_tmp_path, words, remedy):
    np.save("blank.npy", np.zeros((20, 20, 9)))
    assert_input_error(CliRunner().invoke(main, ["--ckpt", "default", *words.split()]), remedy)
