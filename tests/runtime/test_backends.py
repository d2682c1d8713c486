import importlib.util
import logging
import threading

import numpy as np
import pytest

from fidnet_runtime import BackendError, Denoiser, backends
from fidnet_runtime.backends import base, open_backend
from fidnet_runtime.backends import onnxruntime as onnxruntime_backend
from fidnet_runtime.backends.gpu import Gpu, has_gpu
from fidnet_runtime.core import resources
from fidnet_runtime.core.resources import Resources
from fidnet_runtime.model.file import ModelFile
from tests.support import compute_psnr, generate_random_tile

CPU_BACKENDS = [name for name in ("openvino", "onnxruntime") if importlib.util.find_spec(name)]
without_gpu = pytest.mark.skipif(has_gpu(), reason="tests what happens without a GPU")


@pytest.fixture
def model(exports):
    return ModelFile.read(exports["fp16"].path)


@pytest.mark.parametrize("name", CPU_BACKENDS)
@pytest.mark.parametrize(("precision", "parity"), [("fp32", 80), ("fp16", 60)])
def test_backends_match_pytorch_tile_for_tile(exports, run_pytorch, name, precision, parity):
    backend = open_backend(ModelFile.read(exports[precision].path), name)
    assert backend.description.startswith(name)
    for shape in [(5, 3, 16, 24), (1, 1, 4, 4)]:
        tiles = generate_random_tile(*shape)
        reached = compute_psnr(backend.run(tiles), [run_pytorch(tile) for tile in tiles])
        assert reached > (40 if "bf16" in backend.description else parity)


@pytest.mark.parametrize("name", CPU_BACKENDS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 7, 425), (3, 101, 17)])
def test_any_size_and_band_count(exports, name, shape):
    cube = generate_random_tile(*shape)
    denoised = Denoiser(exports["fp16"].path, backend=name)(cube)
    assert denoised.shape == shape
    assert abs(denoised - cube).max() < 2


@pytest.mark.skipif("openvino" not in CPU_BACKENDS, reason="needs OpenVINO")
def test_openvino_is_driven_from_one_thread(model, monkeypatch):
    """Its bindings can deadlock when two threads reach one of their first calls together."""
    monkeypatch.delattr(threading.Thread, "start")
    assert len(open_backend(model, "openvino").run(generate_random_tile(9, 2, 8, 8))) == 9


@without_gpu
def test_default_is_the_fastest_present(model):
    assert open_backend(model).description.startswith(CPU_BACKENDS[0])


@without_gpu
@pytest.mark.parametrize("name", ["tensorrt", "cuda", "metal"])
def test_a_named_backend_never_falls_back(model, name):
    with pytest.raises(BackendError, match=name):
        open_backend(model, name)


@without_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_cuda_that_is_listed_but_does_not_load_is_an_error(model, monkeypatch):
    library = onnxruntime_backend.onnxruntime
    monkeypatch.setattr(library, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime_backend, "find_gpu", lambda: Gpu("Orin", "8.7", 2**33, "12.6"))
    with pytest.raises(BackendError, match="could not load CUDA"):
        open_backend(model, "cuda")


@without_gpu
def test_an_unused_gpu_logs_its_cause(model, monkeypatch, caplog):
    monkeypatch.setattr(backends, "has_gpu", lambda: True)
    with caplog.at_level(logging.INFO, "fidnet_runtime"):
        assert "CPU" in open_backend(model).description
    assert "cannot use tensorrt" in caplog.text
    assert "onnxruntime-gpu" in caplog.text


def test_the_memory_budget_sets_how_many_tiles_run_at_once(model):
    large, small = (np.broadcast_to(np.float32(0), (99, *s)) for s in [(256, 96, 96), (3, 16, 16)])
    assert base.count_cpu_workers(large, model.info, Resources(64, 1000)) == 1
    assert base.count_cpu_workers(small, model.info, Resources(64, 1000)) == 64
    for budget, size in ((1000, 33), (9, 20)):
        assert base.choose_gpu_batch_size(small, model.info, Resources(1, budget)) == size


def test_batches_keep_one_shape():
    tiles, shapes = generate_random_tile(7, 2, 4, 4), set()

    def infer(batch, outputs):
        shapes.add(batch.shape)
        outputs[...] = 2 * batch

    np.testing.assert_array_equal(base.run_in_batches(tiles, 3, infer), 2 * tiles)
    assert shapes == {(3, 2, 4, 4)}


def test_the_default_budget_follows_the_threads_within_a_fraction_of_a_container(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(resources, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    monkeypatch.setattr("os.sysconf", lambda name: 2**18)
    for limit, threads, budget in (("max", 16, 8000), ("max", 1, 1000), (2 * 10**9, 16, 500)):
        (tmp_path / "memory.max").write_text(f"{limit}\n")
        assert resources.choose_default_memory_mb(threads) == budget
