"""The ways to run the network that the benchmarks time. Each gets a process of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import fidnet
from cubes import generate_noisy_cube
from fidnet_runtime import Backend, Denoiser
from fidnet_runtime.backends import open_backend
from fidnet_runtime.core.arrays import Float32Array
from fidnet_runtime.model.file import ModelFile
from measuring import Latency, get_peak_megabytes, measure_gpu_seconds, measure_wall_seconds

# On a CPU, a corner warms the code up as well as a minute spent on the whole cube.
_WARM_UP_SIDE = 64
PYTORCH_BACKENDS = ("tuned", "compiled")


@dataclass(frozen=True)
class Measurement:
    name: str
    latency: Latency
    peak_host_mb: float
    peak_gpu_mb: float | None = None


def create_whole_cube_runner(
    checkpoint: Path, device: str
) -> Callable[[Float32Array], Float32Array]:
    """Return the authors' way of running: FP32 on all of (rows, columns, bands) at once."""
    import torch

    network = fidnet.load_checkpoint(checkpoint).to(device)
    torch.backends.cudnn.benchmark = True

    def denoise(cube: Float32Array) -> Float32Array:
        batch = torch.from_numpy(cube).permute(2, 0, 1)[None].contiguous().to(device)
        with torch.inference_mode():
            denoised: Float32Array = network(batch)[0].permute(1, 2, 0).cpu().numpy()
        return denoised

    return denoise


def time_pytorch(
    checkpoint: Path, device: str, shape: tuple[int, ...], repeats: int
) -> Measurement:
    import torch

    denoise, cube = create_whole_cube_runner(checkpoint, device), _generate_random_cube(shape)
    denoise(cube[:_WARM_UP_SIDE, :_WARM_UP_SIDE] if device == "cpu" else cube)
    latency = _measure_latency(lambda: denoise(cube), repeats, on_gpu=device != "cpu")
    if device == "cpu":
        return Measurement("plain pytorch (CPU, fp32)", latency, get_peak_megabytes())
    name = f"plain pytorch ({torch.cuda.get_device_name()}, fp32)"
    return Measurement(name, latency, get_peak_megabytes(), torch.cuda.max_memory_allocated() / 1e6)


def create_tuned_backend(checkpoint: Path | str, compiled: bool = False) -> "fidnet.TorchBackend":
    """Return a backend that replays the export's FP16 rewrite as a CUDA graph."""
    import torch

    from fidnet.training.tuning import tune_for_training
    from fidnet_export.rewrites import rewrite

    network = fidnet.load_checkpoint(checkpoint).cuda()
    portable = rewrite(network, fp16=True).cuda()
    tune_for_training(portable, torch.device("cuda"))
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = True, False
    backend = fidnet.TorchBackend(
        network, torch.compile(portable, dynamic=False) if compiled else portable
    )
    backend.description = (
        f"{'compiled' if compiled else 'tuned'} pytorch ({torch.cuda.get_device_name()}, fp16)"
    )
    return backend


def time_backend(model: Path, backend: str, shape: tuple[int, ...], repeats: int) -> Measurement:
    """`model` is a checkpoint for the PyTorch backends, and a model file for the others."""
    if backend in PYTORCH_BACKENDS:
        opened: Backend = create_tuned_backend(model, compiled=backend == "compiled")
    else:
        opened = open_backend(ModelFile.read(model), backend)
    is_paper, cube = opened.info.domain == "bands", _generate_random_cube(shape)
    denoiser = Denoiser(opened, plain=is_paper)
    if not is_paper:  # its time depends on what it finds
        cube = generate_noisy_cube(*shape).astype(np.float32)
    denoiser(cube)
    latency = _measure_latency(
        lambda: denoiser(cube), repeats, opened.on_gpu and _has_cuda_events()
    )
    name = denoiser.description if is_paper else f"default model, {denoiser.description}"
    return Measurement(name, latency, get_peak_megabytes())


def _has_cuda_events() -> bool:
    import torch

    return torch.cuda.is_available()


def _measure_latency(work: Callable[[], object], repeats: int, on_gpu: bool) -> Latency:
    if on_gpu:
        return measure_gpu_seconds(work, repeats)
    return Latency.from_seconds([measure_wall_seconds(work) for _ in range(repeats)])


def _generate_random_cube(shape: tuple[int, ...]) -> Float32Array:
    return np.random.default_rng(0).random(shape, np.float32)
