"""What makes training fast on each device. None of it changes the recipe."""

import ctypes
import platform

import torch

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_PAPER_PATCH = 31 * 64 * 64
_GPU_BYTES_PER_SAMPLE = 10_000  # activations in FP32, with a margin


def tune_for_training(network: torch.nn.Module, device: torch.device) -> None:
    for weight in network.parameters():
        if layout := _CHANNELS_LAST.get(weight.dim()):
            weight.data = weight.data.to(memory_format=layout)
    if device.type == "cuda":
        torch.backends.cudnn.deterministic = True  # or a resumed run would drift
    else:
        _keep_freed_memory()


def count_samples_per_pass(device: torch.device) -> int:
    """Return the micro-batch size in samples: small on a CPU, and all that fits on a GPU."""
    if device.type == "cpu":
        return _PAPER_PATCH
    return int(torch.cuda.get_device_properties(device).total_memory) // _GPU_BYTES_PER_SAMPLE


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than FP32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


def _keep_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the kernel, which must then clear them again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
