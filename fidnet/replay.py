"""CUDA graphs. Launching a small network's kernels one by one takes longer than running them."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
_WARM_UP_CALL_COUNT = 3  # libraries choose their kernels and allocate their workspace in these


class Replayed(Generic[Result]):
    """A function of tensors that keep their shapes. On a GPU it is captured once, then replayed.

    It must not wait for the GPU, and each replay overwrites the tensors that it returned before.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function = function
        self._graph: torch.cuda.CUDAGraph | None = None
        # cuDNN's handles and plans belong to a thread, and cannot be created during a capture.
        self._thread_state = threading.local()

    def __call__(self, *inputs: Tensor) -> Result:
        if not inputs[0].is_cuda:
            return self._function(*inputs)
        if self._graph is None:
            self._thread_state.call_count = getattr(self._thread_state, "call_count", 0) + 1
            if self._thread_state.call_count <= _WARM_UP_CALL_COUNT:
                return self._function(*inputs)
            self._inputs, graph = [part.clone() for part in inputs], torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._result = self._function(*self._inputs)
            self._graph = graph
        for captured, part in zip(self._inputs, inputs, strict=True):
            captured.copy_(part)
        self._graph.replay()
        return self._result
