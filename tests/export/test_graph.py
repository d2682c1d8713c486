"""The exported files themselves. Docstrings name the public bug that a test guards against."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

from fidnet_export.exact_arithmetic import compute_all_tensors, find_first_non_finite
from fidnet_runtime.bands.scaling import UNIT_LIMIT
from fidnet_runtime.model.file import INPUT_NAME, OUTPUT_NAME, ModelFile
from fidnet_runtime.model.onnx_message import convert_for_cpu
from tests.support import ROOT, compute_psnr, generate_random_tile

both_precisions = pytest.mark.parametrize("precision", ["fp32", "fp16"])
LARGE_TILE = (2, 256, 256)


@pytest.fixture(scope="module")
def graphs(exports):
    return {precision: onnx.load(export.path) for precision, export in exports.items()}


@both_precisions
def test_only_portable_operators_remain(graphs, precision):
    """pytorch/pytorch #188496, NVIDIA/TensorRT #4336 and #4756."""
    model = graphs[precision]
    onnx.checker.check_model(model, full_check=True)
    operators = {node.op_type for node in model.graph.node}
    assert not operators & {"DFT", "GroupNormalization", "InstanceNormalization", "If", "Loop"}
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 18)]
    assert not model.functions


@pytest.mark.parametrize(("precision", "parity"), [("fp32", 80), ("fp16", 50)])
@pytest.mark.parametrize("shape", [(1, 1, 4, 4), (1, 5, 16, 28), (2, 7, 32, 12), (1, 12, 64, 8)])
def test_one_file_serves_any_shape(exports, run_pytorch, precision, parity, shape):
    """microsoft/onnxscript #2704: values are compared, with every axis a different size."""
    session = onnxruntime.InferenceSession(exports[precision].path)
    cubes = generate_random_tile(*shape)
    [outputs] = session.run(None, {INPUT_NAME: cubes})
    assert compute_psnr(outputs, [run_pytorch(cube) for cube in cubes]) > parity


@both_precisions
def test_file_is_self_contained_and_describes_itself(exports, network, run_pytorch, precision):
    path = exports[precision].path
    model = ModelFile.read(path)
    assert sorted(file.name for file in path.parent.iterdir()) == [
        "best.engine",
        "best.engine.json",
        "best.onnx",
        "best.pt",
        "full.engine",
        "full.engine.json",
        "full.onnx",
    ]
    assert (model.info.precision, model.info.size_multiple) == (precision, 4)
    assert model.info.training_tile == network.config.training_tile
    assert all(side.bit_count() == 1 for side in model.probe.noisy.shape[1:])
    assert model.probe.measure_parity(run_pytorch(model.probe.noisy)) > 120
    assert str(ROOT).encode() not in model.content


def test_widest_channels_is_the_graphs_largest_tensor(graphs, network):
    tile = generate_random_tile(16, 32, 32)
    largest = max(tensor.size for tensor in compute_all_tensors(graphs["fp32"], tile).values())
    assert largest == tile.size * network.info.widest_channels


@pytest.mark.parametrize(
    "tile",
    [
        np.zeros(LARGE_TILE, np.float32),
        np.full(LARGE_TILE, 0.5, np.float32),
        np.full(LARGE_TILE, UNIT_LIMIT, np.float32),
        np.full((1, 512, 512), 1, np.float32),
        generate_random_tile(*LARGE_TILE) * UNIT_LIMIT,
    ],
    ids=["zero", "flat", "bright", "whole-cube", "bright-noise"],
)
def test_every_fp16_tensor_stays_finite(graphs, tile):
    """Carve-Photos/lama #5 and pytorch/pytorch #162570."""
    assert find_first_non_finite(compute_all_tensors(graphs["fp16"], tile)) is None


def test_the_same_arithmetic_overflows_without_the_precision_plan(graphs):
    naive = onnx.ModelProto()
    naive.CopyFrom(graphs["fp16"])
    for tensor in naive.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            values = onnx.numpy_helper.to_array(tensor).clip(-6e4, 6e4).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    for node in naive.graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT:
            node.attribute[0].i = TensorProto.FLOAT16
    tensors = compute_all_tensors(naive, np.full((1, 256, 256), UNIT_LIMIT, np.float16))
    assert any(np.isinf(tensor).any() for tensor in tensors.values())


def test_fp16_keeps_statistics_in_fp32_and_parity_on_a_large_tile(graphs, run_pytorch):
    """microsoft/onnxruntime #10079."""
    tile = generate_random_tile(*LARGE_TILE)
    tensors = compute_all_tensors(graphs["fp16"], tile)

    def list_output_types(*operators):
        nodes = [node for node in graphs["fp16"].graph.node if node.op_type in operators]
        return [tensors[node.output[0]].dtype for node in nodes]

    assert set(list_output_types("ReduceMean", "ReduceSum", "Sqrt", "Softmax")) == {
        np.dtype(np.float32)
    }
    assert list_output_types("Conv").count(np.float32) == 9  # the stem and the Fourier extractor
    assert compute_psnr(tensors[OUTPUT_NAME][0], run_pytorch(tile)) > 50


def test_a_cpu_gets_the_fp16_file_with_no_fp16_left(exports):
    model = ModelFile.read(exports["fp16"].path)
    tensors = compute_all_tensors(
        onnx.load_from_string(convert_for_cpu(model.content)), model.probe.noisy
    )
    assert all(tensor.dtype != np.float16 for tensor in tensors.values())
    assert model.probe.measure_parity(tensors[OUTPUT_NAME][0]) > 60
