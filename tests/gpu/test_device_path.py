"""The whole job on a GPU: on TensorRT, CUDA and PyTorch with a card, and on the fake without."""

import numpy as np
import onnxruntime
import pytest
import torch

import fidnet
from fidnet.backend import TorchBackend
from fidnet_runtime import Denoiser, denoise_file, fit_camera
from fidnet_runtime.backends import gpu, open_backend
from fidnet_runtime.model.file import DEFAULT_MODEL, ModelFile
from simulated_camera import SimulatedCamera
from tests.degradations import DEGRADATIONS, compute_gain_db
from tests.fake_gpu import install_fake_gpu
from tests.support import ROOT, add_white_noise, generate_landscape

CLEAN = generate_landscape(64, 72, 32)


REAL_BACKENDS = [
    pytest.param(name, marks=pytest.mark.gpu) for name in ("pytorch", "cuda", "tensorrt")
]


@pytest.fixture(scope="module", params=["fake", *REAL_BACKENDS])
def backend(request):
    model = ModelFile.read(DEFAULT_MODEL)
    if request.param == "fake":
        with install_fake_gpu():
            yield Denoiser(backend="tensorrt").backend
    elif request.param == "pytorch":
        torch.backends.cudnn.allow_tf32 = False
        yield TorchBackend(fidnet.load_checkpoint("default").cuda())
    else:
        if request.param == "tensorrt":
            pytest.importorskip("tensorrt")
        elif "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            pytest.skip("needs onnxruntime-gpu")
        yield open_backend(model, request.param)


def create_denoisers(backend, **options):
    """Return one Denoiser wholly on the host, and one wholly on the device."""
    return Denoiser(backend="onnxruntime", **options), Denoiser(backend, device="gpu", **options)


@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_the_device_agrees_with_the_host(backend, degradation):
    noisy, truth = degradation(CLEAN, np.random.default_rng(1))
    gains = [
        compute_gain_db(noisy, run(noisy.astype("f4")), truth) for run in create_denoisers(backend)
    ]
    assert gains[1] == pytest.approx(gains[0], abs=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("bands", [2, 9])
def test_a_network_of_bands_agrees_too(plain, bands):
    noisy = add_white_noise(truth := CLEAN[..., :bands], 0.1)
    noisy[3, 4] = np.nan
    networks = (
        fidnet.load_checkpoint(ROOT / "tests/stored/checkpoint_v1.pt").to(device)
        for device in ("cpu", "cuda")
    )
    runs = [Denoiser(TorchBackend(network), plain=plain) for network in networks]
    gains = [compute_gain_db(noisy, run(noisy), truth) for run in runs]
    assert gains[1] == pytest.approx(gains[0], abs=0.1)


@pytest.mark.parametrize("dtype", ["<u2", ">i2", "f8"])
def test_arrays_streams_and_files_of_several_sections_agree(backend, dtype, tmp_path):
    counts = add_white_noise(1000 * generate_landscape(400, 400, 3), 20).astype(dtype)
    masked = np.ma.masked_where(np.indices(counts.shape).sum(axis=0) == 300, counts)
    host, device = create_denoisers(backend, destripe=False)
    expected, actual = host(masked), device(masked)
    assert np.array_equal(actual.data[masked.mask], counts[masked.mask])
    assert np.std(actual - expected) < 0.5
    streamed = np.concatenate(list(device.stream(np.array_split(masked, 7))))
    assert np.std(streamed - actual.data) < 0.1
    np.save(tmp_path / "in.npy", counts)
    denoise_file(tmp_path / "in.npy", tmp_path / "out.npy", device, dtype="f4")
    assert np.std(np.load(tmp_path / "out.npy") - host(counts)) < 0.5


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 2, 9), (3, 40, 2), (1, 69, 50), (9, 7, 369)])
def test_tiny_and_blank_cubes_agree(backend, shape):
    host, device = create_denoisers(backend)
    for cube in (
        add_white_noise(generate_landscape(*shape), 0.02),
        np.zeros(shape),
        np.full(shape, np.nan),
    ):
        np.testing.assert_allclose(device(cube), host(cube), atol=0.01)


def test_a_calibrated_stream_with_a_delay_agrees(backend):
    camera, truth = SimulatedCamera(72, 32, 900), np.concatenate([CLEAN, CLEAN[..., ::-1]])
    raw = camera.take(truth).astype("f4")
    raw[70, 3, 5:9] = np.nan
    scores = [
        np.nanmean((np.concatenate(list(run.stream(raw[:, None], delay=16))) - truth) ** 2)
        for run in create_denoisers(backend, **camera.capture_references())
    ]
    assert scores[1] == pytest.approx(scores[0], rel=0.012)


def test_a_device_array_returns_a_device_array(backend):
    noisy = add_white_noise(CLEAN, 0.02)
    noisy[0, 0, 0] = -9999
    host, device = create_denoisers(backend)
    device_cube = gpu.import_cupy().asarray(noisy)
    for result in (device(device_cube), *device.stream([device_cube[:20], device_cube[20:]])):
        assert isinstance(result, gpu.import_cupy().ndarray)
        np.testing.assert_allclose(result.get(), host(noisy), atol=0.01)


def test_annotations_agree(backend):
    noisy = add_white_noise(CLEAN, 0.02)
    noisy[5, 6, 7] = np.nan
    host, device = create_denoisers(backend)
    expected = host.run(noisy, uncertainty=True, quality_mask=True)
    actual = device.run(gpu.import_cupy().asarray(noisy), uncertainty=True, quality_mask=True)
    np.testing.assert_allclose(actual.uncertainty.get(), expected.uncertainty, atol=0.002)
    assert np.mean(actual.quality_mask.get() != expected.quality_mask) < 0.001


def test_repeated_calls_on_several_threads_agree(backend):
    noisy = add_white_noise(generate_landscape(600, 600, 8), 0.02)
    denoiser = Denoiser(backend, device="gpu", threads=4)
    first, *others = (denoiser(noisy) for _ in range(4))
    for other in others:
        assert np.std(other - first) < 1e-4


@pytest.mark.parametrize("backend", REAL_BACKENDS, indirect=True)
def test_a_cuda_tensor_returns_a_cuda_tensor(backend):
    noisy = add_white_noise(CLEAN, 0.02)
    host, device = create_denoisers(backend)
    result = device(torch.from_numpy(noisy).cuda())
    assert result.is_cuda
    np.testing.assert_allclose(result.cpu().numpy(), host(noisy), atol=0.01)


def test_a_camera_file_is_fitted_on_the_device(backend, tmp_path):
    noisy = add_white_noise(CLEAN, 0.02)
    np.save(tmp_path / "rows.npy", noisy)
    fit_camera([tmp_path / "rows.npy"], tmp_path / "camera.npz", create_denoisers(backend)[1])
    for denoiser in create_denoisers(backend, camera=tmp_path / "camera.npz"):
        assert compute_gain_db(noisy, denoiser(noisy), CLEAN) > 10


def test_a_device_array_is_denoised_on_the_host_if_asked(backend):
    noisy, denoiser = add_white_noise(CLEAN, 0.02), Denoiser(backend, device="cpu")
    result = denoiser(gpu.import_cupy().asarray(noisy))
    np.testing.assert_allclose(result.get(), denoiser(noisy), atol=1e-5)
