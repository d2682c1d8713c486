"""The interface through which the pipeline runs its bundled graphs."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fidnet_runtime.backends.gpu import import_cupy
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.buffers import allocate_array
from fidnet_runtime.core.devices import is_on_gpu, synchronize_device, to_host
from fidnet_runtime.core.errors import (
    translate_engine_errors,
)
from fidnet_runtime.model.graphs import (
    CELL_SIDE,
    GRAPHS,
    Axes,
    GraphSignature,
    get_dtype,
    resolve_shape,
)

Tensors = dict[str, Array]

MAX_GPU_BLOCK_SIZES = {"rows": 96, "tiles": 64}
CPU_BLOCK_SAMPLE_COUNT = 200_000  # a block's temporaries then stay in the cache
MIN_CPU_BLOCK_TILE_COUNT = 4


class GraphCall(NamedTuple):
    """One run of a graph, on contiguous buffers of the engine's device."""

    inputs: Tensors
    outputs: Tensors


class GraphEngine(ABC):
    """Runs the graphs of `GRAPHS`. It may be called from several threads.

    Attributes:
        on_gpu: its buffers are CuPy arrays. Otherwise they are NumPy arrays.
        is_traced: its runs are being exported, so nothing may depend on their outputs' values.
    """

    on_gpu: bool = False
    is_traced: bool = False

    def __init__(self, thread_count: int = 1) -> None:
        self._thread_count, self._task_ids = thread_count, set[int]()
        self._pool = ThreadPoolExecutor(thread_count) if thread_count > 1 else None

    @property
    def skips_rows(self) -> bool:
        """Whether the host reads outputs to skip rows, which is faster only on a CPU."""
        return not (self.on_gpu or self.is_traced)

    @contextmanager
    def occupy_thread(self) -> Iterator[None]:
        """Mark the calling thread as busy, so that other runs schedule no blocks on its core."""
        is_nested = (identifier := threading.get_ident()) in self._task_ids
        self._task_ids.add(identifier)
        try:
            yield
        finally:
            if not is_nested:
                self._task_ids.discard(identifier)

    def close(self) -> None:
        """Free the compiled graphs and the threads."""
        if self._pool:
            self._pool.shutdown(wait=False)
        self._pool = None

    @abstractmethod
    def _execute(self, name: str, calls: Sequence[GraphCall]) -> None:
        """Run the graph `name` once for each call, and return when its outputs are written."""

    def run(self, name: str, /, **tensors: Array) -> Tensors:
        """Run the graph `name` on those of `tensors` that are its inputs.

        Returns:
            Its outputs by name, on the engine's device. The sums of a graph that runs in blocks
            are float64 arrays on the host.
        """
        signature = GRAPHS[name]
        inputs = {key: self.to_device(tensors[key], get_dtype(key)) for key in signature.inputs}
        sizes = signature.bind_axes({key: array.shape for key, array in inputs.items()})
        blocks, like = self._split_blocks(signature, sizes), next(iter(inputs.values()))
        outputs, sum_names = {}, set()
        for key, axes in signature.outputs.items():
            shape = resolve_shape(axes, sizes)
            if signature.split_axis and _get_block_divisor(axes, signature) is None:
                shape = (len(blocks), *shape)
                sum_names.add(key)
            outputs[key] = allocate_array(like, shape)

        def select_block(arrays: Tensors, declared: Mapping[str, Axes], index: int) -> Tensors:
            selected = dict(arrays)
            for key, array in arrays.items():
                if divisor := _get_block_divisor(declared[key], signature):
                    start, stop = blocks[index]
                    selected[key] = array[start // divisor : stop // divisor]
                elif arrays is outputs and key in sum_names:
                    selected[key] = array[index]
            return selected

        calls = [
            GraphCall(
                select_block(inputs, signature.inputs, index),
                select_block(outputs, signature.outputs, index),
            )
            for index in range(len(blocks))
        ]
        synchronize_device(like)
        with translate_engine_errors(f"the graph {name}", "try another `backend`"):
            self._execute_in_parallel(name, calls)
        return outputs | {key: to_host(outputs[key]).sum(axis=0, dtype=float) for key in sum_names}

    def to_device(self, array: Array, dtype: str = "float32") -> Array:
        """Return `array` as a contiguous buffer on the engine's device, without needless copies."""
        if is_on_gpu(array) and self.on_gpu:
            return array.astype(dtype, order="C", copy=False)
        array = np.ascontiguousarray(to_host(array), dtype)
        return import_cupy().asarray(array) if self.on_gpu else array

    def _split_blocks(
        self, signature: GraphSignature, sizes: dict[str, int]
    ) -> list[tuple[int, int]]:
        """Return the start and stop of each block. They do not depend on the thread count."""
        if signature.split_axis is None:
            return [(0, 0)]
        if self.on_gpu:
            step = MAX_GPU_BLOCK_SIZES[signature.split_axis]
        elif signature.split_axis == "tiles":
            tile_size = sizes["height"] * sizes["width"] * sizes["spatial"]
            step = max(MIN_CPU_BLOCK_TILE_COUNT, CPU_BLOCK_SAMPLE_COUNT // tile_size)
        else:
            row_size = sizes["columns"] * max(sizes["bands"], sizes.get("components", 0))
            step = CELL_SIDE * max(1, CPU_BLOCK_SAMPLE_COUNT // (CELL_SIDE * row_size))
        size = sizes[signature.split_axis]
        return [(start, min(start + step, size)) for start in range(0, size, step)]

    def _execute_in_parallel(self, name: str, calls: list[GraphCall]) -> None:
        free_count = self._thread_count - len(self._task_ids - {threading.get_ident()})
        size = math.ceil(len(calls) / max(1, free_count)) if self._pool else len(calls)
        first, *others = (calls[start : start + size] for start in range(0, len(calls), size))
        futures = [self._pool.submit(self._execute, name, group) for group in others if self._pool]
        try:
            self._execute(name, first)
        finally:
            wait(futures)
        for future in futures:
            future.result()


def _get_block_divisor(axes: Axes, signature: GraphSignature) -> int | None:
    """Return how many steps of the split axis one step of a tensor's first axis spans, if any."""
    if axes[0] == signature.split_axis:
        return 1
    return CELL_SIDE if (axes[0], signature.split_axis) == ("cell_rows", "rows") else None
