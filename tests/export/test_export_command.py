import copy
import re
from pathlib import Path

import onnx
import pytest
import torch
from click.testing import CliRunner

from fidnet import load_checkpoint, save_checkpoint
from fidnet_export import exporter
from fidnet_export.command import main
from fidnet_export.contracts import describe_network
from tests.support import assert_input_error, assert_plain_engine, needs_tensorrt

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def export(*arguments):
    return CliRunner().invoke(main, arguments)


@pytest.mark.parametrize(("precision", "minimum"), [("fp32", 80), ("fp16", 50)])
def test_prints_parity_and_contract(exports, precision, minimum):
    printed = exports[precision].printed
    assert float(re.search(r"parity with PyTorch: (\S+) dB", printed)[1]) >= minimum
    assert "Input noisy, float32 (batch, bands, rows, columns): a cube scaled to 0 to 1" in printed


@needs_tensorrt
def test_an_engine_file_is_written_beside_the_graph(exports):
    assert_plain_engine(exports["fp16"].path.with_suffix(".engine"))
    assert "compute capability" in exports["fp16"].printed


def test_a_network_of_components_says_that_it_takes_no_cubes():
    assert "--camera" in str(describe_network(load_checkpoint("default").info))


def test_failed_parity_check_leaves_no_file(exports, network, monkeypatch):
    other = copy.deepcopy(network)
    other.restorer.out.bias.data += 0.01
    save_checkpoint(other, "best.pt")
    monkeypatch.setattr(exporter, "trace_network", lambda *_: onnx.load(exports["fp32"].path))
    assert_input_error(export("--ckpt", "best.pt"), "40.0 dB")
    assert list(Path().iterdir()) == [Path("best.pt")]


def test_weights_that_overflow_leave_no_file(exports, network, monkeypatch):
    graph = onnx.load(exports["fp16"].path)
    [last] = [tensor for tensor in graph.graph.initializer if tensor.name == "evolution.out.weight"]
    last.raw_data = torch.full(tuple(last.dims), 3e4).half().numpy().tobytes()
    save_checkpoint(network, "best.pt")
    monkeypatch.setattr(exporter, "trace_network", lambda *_: graph)
    assert_input_error(export("--ckpt", "best.pt", "--fp16"), "overflows", "without --fp16")
    assert list(Path().iterdir()) == [Path("best.pt")]


def test_invalid_input_prints_one_error_line(network):
    Path("notes.pt").write_text("not a checkpoint")
    torch.save({"conv.weight": torch.ones(1)}, "other.pt")
    save_checkpoint(network, "best.pt")
    assert_input_error(export("--ckpt", "notes.pt"), "not a checkpoint")
    assert_input_error(export("--ckpt", "other.pt"), "conv.weight")
    assert_input_error(export("--ckpt", "absent.pt"), "absent.pt")
    assert_input_error(export("--ckpt", "best.pt", "-o", "best.pt"), "also an input")
    assert_input_error(export("--ckpt", "best.pt", "-o", "absent/best.onnx"), "does not exist")
    assert_input_error(export(), "--ckpt")
    assert not list(Path().glob("*.onnx"))
