"""The thread count and the memory budget of a denoiser."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from fidnet_runtime.core.errors import InputError

_MEGABYTES_PER_THREAD = 500  # what one section needs
_MEMORY_FRACTION = 0.25
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def count_cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_default_memory_mb(threads: int | None = None) -> float:
    """Return enough for a section on each thread, within a quarter of the machine or container."""
    sizes = []
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such container, or no limit
            sizes.append(int(Path(path).read_text()))
    requested = _MEGABYTES_PER_THREAD * max(2, threads or count_cpu_cores())
    return min([requested, *(_MEMORY_FRACTION * size / 1e6 for size in sizes)])


@dataclass(frozen=True)
class Resources:
    """`memory_mb` is shared by the sections, or the tiles, that are worked on at once."""

    threads: int = field(default_factory=count_cpu_cores)
    memory_mb: float = field(default_factory=choose_default_memory_mb)

    def __post_init__(self) -> None:
        if self.threads < 1:
            raise InputError(f"`threads` must be at least 1, got {self.threads}")
        if not 0 < self.memory_mb < float("inf"):
            raise InputError(f"`memory_mb` must be finite and above 0, got {self.memory_mb}")

    def count_fitting(self, bytes_each: float) -> int:
        """Return how many items of this size fit the memory budget, and at least 1."""
        return max(1, int(self.memory_mb * 1e6 // bytes_each))

    def count_concurrent(self, bytes_each: float) -> int:
        return min(self.threads, self.count_fitting(bytes_each))


def _run_on_temporary_thread(action: Callable[[], Any]) -> Any:
    """threadpoolctl lets only one living thread change OpenBLAS, and ignores the others."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


@lru_cache(1)
def _find_thread_pools(module_count: int) -> Any:
    """Return threadpoolctl's controller.

    It is cached by `module_count`, since only an import can load another BLAS.
    """
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


class _BlasLimit:
    """A reference-counted limit of one BLAS thread, since the setting is process-wide."""

    def __init__(self) -> None:
        self._lock, self._reference_count = threading.Lock(), 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        limit = partial(_find_thread_pools(len(sys.modules)).limit, limits=1, user_api="blas")
        with self._lock:
            if not self._reference_count:
                self._restore_limits = _run_on_temporary_thread(limit).restore_original_limits
            self._reference_count += 1
        try:
            with limit():  # for builds of BLAS in which each thread has its own setting
                yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    _run_on_temporary_thread(self._restore_limits)


# BLAS's idle threads spin, on the cores that other sections and the network need.
one_blas_thread = _BlasLimit()
