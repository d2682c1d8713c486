"""Timing and memory, measured in fresh processes so that runs cannot affect each other."""

import multiprocessing
import platform
import re
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fidnet_runtime.core.resources import count_cpu_cores

Result = TypeVar("Result")
_MEASURING_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_GPU_WARM_UPS = 4  # the last records a CUDA graph
_VECTOR_FLAGS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16")


@dataclass(frozen=True)
class Latency:
    median_s: float
    p99_s: float
    fastest_s: float
    slowest_s: float

    @classmethod
    def from_seconds(cls, seconds: Sequence[float]) -> "Latency":
        return cls(
            statistics.median(seconds),
            float(np.quantile(seconds, 0.99)),
            min(seconds),
            max(seconds),
        )

    def __str__(self) -> str:
        """Return the median, the 99th percentile and the worst."""
        return f"{self.median_s:.3f}, {self.p99_s:.3f}, {self.slowest_s:.3f}"


def measure_wall_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_gpu_seconds(work: Callable[[], object], repeats: int) -> Latency:
    """Time `work` with CUDA events, after warm-up.

    The default stream orders them around all threads' work.
    """
    import torch

    seconds = []
    for _ in range(_GPU_WARM_UPS + repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1000)
    return Latency.from_seconds(seconds[_GPU_WARM_UPS:])


def get_peak_megabytes() -> float:
    """Return this process's largest resident size."""
    if sys.platform == "linux":  # its getrusage would count the parent's peak too
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def run_in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_command(program: str, *arguments: object) -> tuple[float, float]:
    """Seconds and peak megabytes of one of this environment's commands, mapped pages included."""
    command = [str(Path(sys.executable).with_name(program)), *map(str, arguments)]
    # From a small process: a child's peak starts at the size of its parent.
    printed = subprocess.run(
        [sys.executable, "-c", _MEASURING_SCRIPT, *command], check=True, stdout=subprocess.PIPE
    )
    seconds, peak = map(float, printed.stdout.split())
    return seconds, peak * (1024 if sys.platform == "linux" else 1) / 1e6


def measure_median_run(repeats: int, program: str, *arguments: object) -> tuple[float, float]:
    seconds, megabytes = zip(
        *(run_command(program, *arguments) for _ in range(repeats)), strict=True
    )
    return statistics.median(seconds), max(megabytes)


def format_target(claim: str, is_met: bool) -> str:
    return f"{'met' if is_met else 'MISSED'}: {claim}"


def describe_processor() -> str:
    name = platform.processor() or platform.machine()
    if sys.platform == "linux":  # where the above is only the architecture
        metadata = Path("/proc/cpuinfo").read_text()
        name = " ".join(re.findall(r"model name\s*: (.*)", metadata)[:1]) or name
        name += "".join(f", {flag}" for flag in _VECTOR_FLAGS if flag in metadata.split())
    return f"{name}, {count_cpu_cores()} cores"
