"""Real TensorRT builds every engine, anywhere. The tests marked `gpu` also run them."""

import logging
import math
import re

import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fidnet import FIDNet, TorchBackend
from fidnet_runtime import BackendError, Denoiser
from fidnet_runtime.backends import open_backend
from fidnet_runtime.backends.gpu import has_gpu, import_cupy
from fidnet_runtime.backends.graph_engine import GraphCall
from fidnet_runtime.backends.tensorrt import export
from fidnet_runtime.backends.tensorrt.graphs import derive_profile
from fidnet_runtime.backends.tensorrt.network import derive_network_profile
from fidnet_runtime.inference.tile_layout import build_tile_indices
from fidnet_runtime.model.file import DEFAULT_MODEL, INPUT_NAME, OUTPUT_NAME, ModelFile
from fidnet_runtime.model.graphs import GRAPHS, read_graph
from fidnet_runtime.pipeline.axis_ranges import derive_axis_ranges
from fidnet_runtime.streaming.online import count_max_section_rows
from fidnet_runtime.tiling.tiles import Tiling
from tests.support import (
    add_white_noise,
    assert_input_error,
    assert_plain_engine,
    compute_psnr,
    generate_random_tile,
    generate_scene,
    load_real_tensorrt,
    needs_tensorrt,
    run_fidnet,
)

pytestmark = needs_tensorrt
PAPER_INFO, BUNDLED = FIDNet().info, ModelFile.read(DEFAULT_MODEL)
MAX_SCRATCH_BYTES = 2**30  # all engines share one workspace


def measure_scratch_bytes(content, profile, caplog):
    """Build an engine, and return the memory that TensorRT reports for its largest shapes."""
    with caplog.at_level(logging.DEBUG, "fidnet_runtime"):
        assert load_real_tensorrt().build_engine(content, profile)[1:4] == b"trt"
    return int(re.findall(r"Total Activation Memory: (\d+)", caplog.text)[-1])


def derive_stream_ranges(tiling, band_count, column_count):
    row_count = count_max_section_rows(band_count, column_count, tiling.info)
    return derive_axis_ranges(tiling, (band_count, row_count, column_count))


@pytest.mark.parametrize("name", GRAPHS)
def test_each_graph_builds_within_the_memory_of_a_small_board(name, caplog):
    profile = derive_profile(name, derive_axis_ranges(Tiling(BUNDLED.info)))
    assert measure_scratch_bytes(read_graph(name), profile, caplog) < MAX_SCRATCH_BYTES


def test_the_bundled_network_builds_with_batches(caplog):
    profile = derive_network_profile(BUNDLED.info)
    assert profile == derive_network_profile(BUNDLED.info, BUNDLED.info.probe_shape)
    assert profile[INPUT_NAME][2][0] > 1
    assert measure_scratch_bytes(BUNDLED.content, profile, caplog) < MAX_SCRATCH_BYTES


def test_the_papers_network_builds_within_the_memory_of_a_small_board(exports, caplog):
    """pytorch/pytorch #188496."""
    model = ModelFile.read(exports["fp16"].path)
    profile = derive_network_profile(model.info)
    assert measure_scratch_bytes(model.content, profile, caplog) < 2 * MAX_SCRATCH_BYTES


@given(st.integers(1, 1024), st.integers(1, 8192))
def test_no_camera_has_an_input_above_600_megabytes(band_count, column_count):
    ranges = derive_stream_ranges(Tiling(BUNDLED.info), band_count, column_count)
    for name in GRAPHS:
        for shapes in derive_profile(name, ranges).values():
            assert 4 * math.prod(shapes[2]) < 600e6, name


@given(
    st.tuples(st.integers(1, 248), st.integers(1, 1300)),
    st.tuples(st.integers(1, 8), st.integers(1, 8)),
    st.sampled_from([(None, None), (None, 24), (16, 0), (96, None)]),
)
def test_the_ranges_hold_the_tiles_of_any_section(shape, correlation_length, options):
    tiling = Tiling(BUNDLED.info, *options)
    ranges = derive_stream_ranges(tiling, 8, shape[1])
    pixel_index, tile_index = build_tile_indices.__wrapped__(tiling, shape, correlation_length)
    assert pixel_index.size <= ranges["tile_pixels"][2]
    assert tile_index.size <= ranges["pixel_count"][2]
    assert max(pixel_index.shape[1:]) <= ranges["height"][2]


def test_an_oversized_tile_is_rejected_with_a_size_that_fits():
    """NVIDIA/TensorRT #4408."""
    with pytest.raises(BackendError, match="`tile=1200` or less"):
        derive_network_profile(PAPER_INFO, (31, 1204, 1204))
    assert derive_network_profile(PAPER_INFO, (31, 1200, 1200))[INPUT_NAME][2] == (
        1,
        31,
        1200,
        1200,
    )


@given(st.integers(1, 2000), st.integers(1, 3000), st.integers(1, 3000))
def test_default_tiles_of_any_cube_fit_the_default_profile(bands, rows, columns):
    axes = Tiling(PAPER_INFO).compute_spans((bands, rows, columns))
    shape = tuple(len(spans[0].weights) for spans in axes)
    assert derive_network_profile(PAPER_INFO, shape) == derive_network_profile(PAPER_INFO)


def test_tensorrts_own_error_is_quoted_and_nothing_is_printed(capfd):
    graph = onnx.load_from_string(BUNDLED.content)
    next(node for node in graph.graph.node if node.op_type == "Conv").op_type = "Unknown"
    with pytest.raises(BackendError, match=r"could not build the engine \(.*(Unknown|lugin)"):
        load_real_tensorrt().build_engine(graph.SerializeToString(), {})
    assert not capfd.readouterr().out


@pytest.mark.skipif(has_gpu(), reason="tests what happens without a GPU")
def test_fidnet_build_needs_a_gpu_and_advises_no_option_that_it_lacks():
    assert_input_error(result := run_fidnet("build"), "no NVIDIA GPU")
    assert "backend" not in result.output


def test_fidnet_build_writes_an_engine_file_and_replaces_no_other(in_tmp_path):
    assert "It takes shapes from (1, 8, 8, 8)" in run_fidnet("build", "-o", "a.engine").output
    assert_plain_engine(in_tmp_path / "a.engine")
    (in_tmp_path / "notes.txt").write_text("keep")
    assert_input_error(run_fidnet("build", "-o", "notes.txt"), "--overwrite")


def test_without_a_builder_the_remedy_is_named(in_tmp_path, monkeypatch):
    monkeypatch.setattr(export.importlib.util, "find_spec", lambda _: None)
    assert_input_error(run_fidnet("build", "-o", "a.engine"), "pip install")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorrt", "cuda"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_shipped_graph_matches_fp32_on_a_gpu(exports, network, backend, precision):
    """NVIDIA/TensorRT #4338 and #4756: no extra outputs are marked, and channel means differ."""
    if backend == "cuda" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    clean = generate_scene(128, 128, 31)
    noisy = add_white_noise(clean, 0.1)
    denoised = Denoiser(exports[precision].path, backend=backend, plain=True)(noisy)
    expected = Denoiser(TorchBackend(network), plain=True)(noisy)
    assert compute_psnr(denoised, expected) > 50
    assert compute_psnr(denoised, clean) == pytest.approx(compute_psnr(expected, clean), abs=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("corner", range(3))
def test_dynamic_shapes_match_a_static_engine(exports, corner):
    """NVIDIA/TensorRT #2869."""
    model = ModelFile.read(exports["fp16"].path)
    shape = derive_network_profile(model.info)[INPUT_NAME][corner]
    backend, tiles = (
        open_backend(model, "tensorrt"),
        import_cupy().asarray(generate_random_tile(*shape)),
    )
    static = backend.executor.load_onnx("static", model.content, {INPUT_NAME: [shape] * 3})
    backend.executor.run(
        static, [GraphCall({INPUT_NAME: tiles}, {OUTPUT_NAME: (outputs := 0 * tiles)})]
    )
    assert compute_psnr(backend.run(tiles).get(), outputs.get()) > 50
