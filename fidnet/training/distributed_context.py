"""The processes that train together under torchrun, or the one that trains alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, distributed
from torch.utils.data import DataLoader, Dataset

from fidnet_runtime import InputError
from fidnet_runtime.training_api import count_cpu_cores

_PROCESS_GROUP_TIMEOUT = timedelta(hours=6)  # the others wait while the leader packs the data
_MAX_READER_COUNT, _PREFETCH_FACTOR = 16, 6


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        """Only the leader validates, writes and reports."""
        return self.rank == 0

    def sum_over_processes(self, values: Tensor) -> list[float]:
        """Return the sum over all processes, which also makes them wait for each other."""
        if self.size > 1:
            distributed.all_reduce(values)
        return list(values.tolist())

    def get_sample_range(self, step: int, batch_size: int) -> range:
        """Return this process's samples in a step, as indices into the whole run's samples."""
        start, stop = (batch_size * rank // self.size for rank in (self.rank, self.rank + 1))
        return range(step * batch_size + start, step * batch_size + stop)

    def read(self, items: Dataset[Tensor], numbers: range) -> Iterator[Tensor]:
        """Yield these items in order, on the device. Worker processes prefetch them for a GPU."""
        on_gpu = self.device.type == "cuda"
        readers = min(_MAX_READER_COUNT, count_cpu_cores() // self.size - 1) if on_gpu else 0
        loader = DataLoader(
            items,
            None,
            sampler=numbers,
            num_workers=max(0, readers),
            pin_memory=on_gpu,
            worker_init_fn=_use_one_thread,
            prefetch_factor=_PREFETCH_FACTOR if readers > 0 else None,
        )
        return (item.to(self.device, non_blocking=True) for item in loader)

    def is_set_in_any_process(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        return self.sum_over_processes(torch.tensor([float(flag)], device=self.device))[0] > 0

    def wait_for_all(self) -> None:
        self.is_set_in_any_process(False)


def _use_one_thread(_worker: int) -> None:
    threadpool_limits(1)


@contextmanager
def join_process_group(requested_device: str) -> Iterator[DistributedContext]:
    if requested_device == "cuda" and not torch.cuda.is_available():
        raise InputError("PyTorch sees no CUDA device; install its CUDA build, or drop --device")
    device = torch.device("cpu")
    if requested_device != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext(device)
        return
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=_PROCESS_GROUP_TIMEOUT
    )
    try:
        yield DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
