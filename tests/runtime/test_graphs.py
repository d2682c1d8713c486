"""The bundled graphs: their source, their operators, and the engines that run them."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fidnet.pipeline import MODULES
from fidnet.pipeline.engine import TorchGraphs
from fidnet.pipeline.spatial import MAX_NETWORK_INPUT, TileFilters, rotate_components, rotate_tiles
from fidnet_export.camera import TracedGraphs
from fidnet_runtime import BackendError, Denoiser, InputError
from fidnet_runtime.backends import graph_engine
from fidnet_runtime.backends.base import open_cpu_graphs
from fidnet_runtime.inference import repair
from fidnet_runtime.inference.observation import mask_stuck_values
from fidnet_runtime.inference.tile_layout import build_tile_indices, round_to_cells
from fidnet_runtime.model.file import DEFAULT_MODEL
from fidnet_runtime.model.graphs import GRAPH_DIRECTORY, GRAPHS, read_graph
from fidnet_runtime.pipeline.section import Section
from fidnet_runtime.tiling.tiles import Tiling
from tests.degradations import DEGRADATIONS
from tests.fake_gpu import install_fake_gpu
from tests.support import FunctionBackend, add_white_noise, compute_psnr, generate_landscape
from tests.tensorrt_operators import find_unsupported_nodes


def test_each_module_has_a_signature_and_a_file():
    assert MODULES.keys() == GRAPHS.keys() == {path.stem for path in GRAPH_DIRECTORY.iterdir()}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_has_its_signature_and_only_operators_of_tensorrt_10_3(name):
    model = onnx.load_from_string(read_graph(name))
    onnx.checker.check_model(model)
    for tensors, declared in (
        (model.graph.input, GRAPHS[name].inputs),
        (model.graph.output, GRAPHS[name].outputs),
    ):
        actual = {
            tensor.name: tuple(
                axis.dim_param or str(axis.dim_value) for axis in tensor.type.tensor_type.shape.dim
            )
            for tensor in tensors
        }
        assert actual == declared
    assert find_unsupported_nodes(model) == []
    assert onnx.TensorProto.DOUBLE not in {tensor.data_type for tensor in model.graph.initializer}


def test_the_bundled_network_has_only_operators_of_tensorrt_10_3():
    assert find_unsupported_nodes(onnx.load(DEFAULT_MODEL)) == []


def test_the_bundled_graphs_match_their_pytorch_source(default, monkeypatch):
    """If this fails after a change to `fidnet.pipeline`, run `make graphs`."""
    engine, source, compared_names = open_cpu_graphs(1), TorchGraphs(), set()

    def run_both(name, consumer=None, /, **tensors):
        actual = type(engine).run(engine, name, **tensors)
        for key, expected in source.run(name, **tensors).items():
            scale = np.abs(expected[abs(expected) < 1e30]).max(initial=1e-6)
            is_close = np.isclose(actual[key], expected, 1e-3, 1e-3 * scale, equal_nan=True)
            # Rounding can move a sample over a threshold.
            assert is_close.mean() > 0.99, (name, key)
        compared_names.add(name)
        if consumer:
            consumer.function(slice(None), actual.pop(consumer.name))
        return actual

    monkeypatch.setattr(engine, "run", run_both)
    clean = generate_landscape(50, 46, 30)
    for options in ({}, {"dark": np.zeros((46, 30)), "bad_pixels": [(3, 4)]}):
        denoiser = Denoiser(default.backend, threads=1, **options)
        denoiser.processor.engines._host_graphs = engine
        for degrade in DEGRADATIONS if not options else list(DEGRADATIONS)[:1]:
            denoiser.run(degrade(clean, np.random.default_rng(0))[0].astype("f4"), uncertainty=True)
    unreferenced = Denoiser(default.backend, threads=1)
    unreferenced.processor.engines._host_graphs = engine
    unreferenced(add_white_noise(generate_landscape(120, 115, 5), 0.02))
    assert compared_names == GRAPHS.keys()


def test_block_sizes_change_nothing(default, monkeypatch):
    noisy = add_white_noise(generate_landscape(70, 45, 20), 0.02)
    noisy[9, 9, 9], noisy[40, 3, 5] = 5, np.nan
    expected = default(noisy)
    monkeypatch.setattr(graph_engine, "CPU_BLOCK_SAMPLE_COUNT", 1)
    monkeypatch.setattr(graph_engine, "MIN_CPU_BLOCK_TILE_COUNT", 1)
    assert compute_psnr(np.nan_to_num(default(noisy)), np.nan_to_num(expected)) > 70


@pytest.mark.parametrize("degrade", list(DEGRADATIONS), ids=lambda degrade: degrade.__name__)
def test_listed_and_masked_samples_get_the_same_repair(default, degrade, monkeypatch):
    """A camera's graph computes on whole buffers what a run computes on the flagged samples."""
    monkeypatch.setattr(repair, "MAX_REFINEMENT_COUNT", 0)  # which a trace cannot do
    rng, engine = np.random.default_rng(0), default.processor.graph_engine
    noisy = degrade(generate_landscape(50, 46, 30), rng)[0].astype("f4")
    noisy[rng.random(noisy.shape) < 0.002] += 1
    noisy[7, 20:23, 1] = noisy[30, 5] = np.nan
    section = Section.load(noisy.transpose(2, 0, 1), engine)
    parameters = default.processor.pipeline.analyze(engine, section).parameters
    rows = section.to_input_rows(engine, parameters.normalization)

    def run_repair(engine, rows):
        values = mask_stuck_values(engine, rows, parameters.stuck)
        lines = parameters.get_lines(rows.shape[0])
        return repair.Repair(engine, rows, values, lines, parameters.outliers).run()

    listed = run_repair(engine, rows)
    tensors = {name: torch.from_numpy(getattr(rows, name)) for name in ("values", "pixel_mask")}
    masked = run_repair(TracedGraphs(), replace(rows, has_data=None, **tensors))
    assert (listed.weight < 0.5).sum() > 20
    for name in ("filled", "weight", "residual_weight"):
        is_close = np.isclose(getattr(listed, name), getattr(masked, name), 1e-2, 1e-2)
        assert is_close.mean() > 0.9995, name


@given(
    st.tuples(st.integers(1, 150), st.integers(1, 150)),
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.sampled_from([None, 16, 32]),
)
def test_joining_the_tiles_returns_every_pixel(default, shape, correlation_length, tile):
    tiling = Tiling(default.backend.info, tile)
    pixel_index, tile_index = build_tile_indices(tiling, shape, correlation_length)
    pixels = np.arange(tile_index.size).reshape(tuple(map(round_to_cells, shape)))[
        : shape[0], : shape[1]
    ]
    np.testing.assert_array_equal(pixel_index.take(tile_index)[: shape[0], : shape[1]], pixels)
    assert np.isin(pixel_index, pixels).all()


def test_the_rotation_loses_nothing_and_bounds_any_contrast():
    tiles = torch.randn(3, 5, 16, 16, generator=torch.Generator().manual_seed(0))
    level, filters = torch.full((3, 1, 16, 16), 2.0), TileFilters.create(tiles)
    rotated = rotate_tiles(tiles, level, filters)
    restored = rotate_components(rotated.rotation.mT, sum(rotated.layers)) * level
    torch.testing.assert_close(restored, tiles - tiles.mean((2, 3), True), atol=1e-4, rtol=0)
    extreme = rotate_tiles(tiles * 1e7, level, filters).build_network_input(5)
    assert extreme.abs().max() < MAX_NETWORK_INPUT


def test_graphs_that_fail_on_the_gpu_fall_back_or_raise(default, caplog):
    backend = FunctionBackend(np.copy, default.backend.info)
    backend.on_gpu = True
    with install_fake_gpu():
        assert Denoiser(backend).description.endswith("for the network alone")
        assert "Only the network runs on the GPU" in caplog.text
        with pytest.raises(BackendError, match="does not run on a GPU"):
            Denoiser(backend, device="gpu")
    with pytest.raises(InputError, match="auto, cpu, gpu"):
        Denoiser(device="tpu")
