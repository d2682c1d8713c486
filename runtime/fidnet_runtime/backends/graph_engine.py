"""The interface through which the pipeline runs its bundled graphs."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fidnet_runtime.backends.gpu import import_cupy
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.buffers import allocate_array
from fidnet_runtime.core.devices import is_on_gpu, synchronize_device, to_host
from fidnet_runtime.core.errors import (
    translate_engine_errors,
)
from fidnet_runtime.model.graphs import (
    GRAPHS,
    AxisRanges,
    GraphSignature,
    get_dtype,
    resolve_shape,
)

Tensors = dict[str, Array]
Block = TypeVar("Block")
Result = TypeVar("Result")

# Of a block's largest tensor. A graph's scratch memory is up to about 15 times that, or 1 GB.
GPU_BLOCK_ELEMENT_COUNT = 18_000_000
CPU_BLOCK_SAMPLE_COUNT = 200_000  # a block's temporaries then stay in the cache
MIN_CPU_BLOCK_TILE_COUNT = 4


class GraphCall(NamedTuple):
    """One run of a graph, on contiguous buffers of the engine's device."""

    inputs: Tensors
    outputs: Tensors


class Consumer(NamedTuple):
    """Takes each block of the output `name` while it is in the cache, so that it is never stored.

    `function` gets the block's rows and its values, on any thread.
    """

    name: str
    function: Callable[[slice, Array], None]


class GraphEngine(ABC):
    """Runs the graphs of `GRAPHS`. It may be called from several threads.

    Attributes:
        on_gpu: its buffers are CuPy arrays. Otherwise they are NumPy arrays.
        is_traced: its runs are being exported, so nothing may depend on their outputs' values.
        array_module: has the functions for its buffers. NumPy's dispatch to CuPy's.
    """

    on_gpu: bool = False
    is_traced: bool = False
    array_module: Any = np

    def __init__(self, thread_count: int = 1) -> None:
        self._thread_count, self._task_ids = thread_count, set[int]()
        self._pool = ThreadPoolExecutor(thread_count) if thread_count > 1 else None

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

    def prepare(self, name: str, ranges: AxisRanges) -> str:
        """Build the graph `name` for axes within `ranges`, and return the digest of that build."""
        return name

    @abstractmethod
    def _execute(self, name: str, call: GraphCall) -> None:
        """Run the graph `name`, and return when its outputs are written."""

    def run(self, name: str, consumer: Consumer | None = None, /, **tensors: Array) -> Tensors:
        """Run the graph `name` on those of `tensors` that are its inputs.

        Returns:
            Its outputs by name, on the engine's device. The sums of a graph that runs in blocks
            are float64 arrays on the host.
        """
        signature = GRAPHS[name]
        inputs = {key: self.to_device(tensors[key], get_dtype(key)) for key in signature.inputs}
        sizes = signature.bind_axes({key: array.shape for key, array in inputs.items()})
        blocks, like = self._split_blocks(name, sizes), next(iter(inputs.values()))
        shapes = {key: resolve_shape(axes, sizes) for key, axes in signature.outputs.items()}
        sum_names = shapes.keys() - signature.block_divisors
        outputs = {
            key: allocate_array(like, (len(blocks), *shape) if key in sum_names else shape)
            for key, shape in shapes.items()
            if not (consumer and key == consumer.name)
        }

        def run_block(index: int) -> None:
            start, stop = blocks[index]
            first, last = (
                max(0, start - signature.halo[0]),
                min(blocks[-1][1], stop + signature.halo[1]),
            )
            call = GraphCall(dict(inputs), {key: outputs[key][index] for key in sum_names})
            for key, divisor in signature.block_divisors.items():
                extent = slice(first // divisor, last // divisor)
                if key in inputs:
                    call.inputs[key] = inputs[key][extent]
                elif key in outputs and (first, last) == (start, stop):
                    call.outputs[key] = outputs[key][extent]
                else:
                    call.outputs[key] = allocate_array(
                        like, ((last - first) // divisor, *shapes[key][1:])
                    )
            synchronize_device(like)
            with translate_engine_errors(f"the graph {name}", "try another `backend`"):
                self._execute(name, call)
            for key in outputs.keys() - sum_names if (first, last) != (start, stop) else ():
                divisor = signature.block_divisors[key]
                target = outputs[key][start // divisor : stop // divisor]
                target[...] = call.outputs[key][(start - first) // divisor :][: len(target)]
            if consumer:
                consumer.function(slice(start, stop), call.outputs[consumer.name])

        self.map_blocks(run_block, range(len(blocks)))
        return outputs | {key: to_host(outputs[key]).sum(axis=0, dtype=float) for key in sum_names}

    def to_device(self, array: Array, dtype: str = "float32") -> Array:
        """Return `array` as a contiguous buffer on the engine's device, without needless copies."""
        if is_on_gpu(array) and self.on_gpu:
            return array.astype(dtype, order="C", copy=False)
        array = np.ascontiguousarray(to_host(array), dtype)
        return import_cupy().asarray(array) if self.on_gpu else array

    def take(self, buffer: Array, index: Array, axis: int = 0) -> Array:
        """Return the elements of `buffer` at the host's `index` along `axis`."""
        return buffer.take(self.to_device(index, "int32") if self.on_gpu else index, axis)

    def _split_blocks(self, name: str, sizes: Mapping[str, int]) -> list[tuple[int, int]]:
        """Return the start and stop of each block. They do not depend on the thread count."""
        axis, step = GRAPHS[name].split_axis, self._choose_block_size(name, sizes)
        return [(start, min(start + step, sizes[axis])) for start in range(0, sizes[axis], step)]

    def _choose_block_size(self, name: str, sizes: Mapping[str, int]) -> int:
        signature = GRAPHS[name]
        if self.on_gpu:
            return choose_gpu_block_size(signature, sizes)
        if signature.split_axis == "tiles":
            tile_size = sizes["height"] * sizes["width"] * sizes["spatial"]
            return max(MIN_CPU_BLOCK_TILE_COUNT, CPU_BLOCK_SAMPLE_COUNT // tile_size)
        if not signature.is_split_on_cpu:
            return sizes["rows"]
        row_size = sizes["columns"] * max(sizes["bands"], sizes.get("components", 0))
        # A block is at least four times as high as its halo.
        row_count = max(4 * sum(signature.halo), CPU_BLOCK_SAMPLE_COUNT // row_size)
        return signature.block_unit * max(1, row_count // signature.block_unit)

    def map_blocks(
        self, function: Callable[[Block], Result], blocks: Sequence[Block]
    ) -> list[Result]:
        """Return `function` of each block, computed on the threads that have no other work."""

        def map_group(group: Sequence[Block]) -> list[Result]:
            return list(map(function, group))

        free_count = self._thread_count - len(self._task_ids - {threading.get_ident()})
        if self.on_gpu or not self._pool or free_count < 2 or len(blocks) < 2:
            return map_group(blocks)
        size = math.ceil(len(blocks) / free_count)
        first, *others = (blocks[start : start + size] for start in range(0, len(blocks), size))
        futures = [self._pool.submit(copy_context().run, map_group, group) for group in others]
        try:
            results = map_group(first)
        finally:
            wait(futures)
        return results + [result for future in futures for result in future.result()]


def choose_gpu_block_size(signature: GraphSignature, sizes: Mapping[str, int]) -> int:
    """Return the length along the split axis at which the largest tensor fills a GPU's block."""
    tensors, unit = {**signature.inputs, **signature.outputs}, signature.block_unit
    unit_size = max(
        math.prod(resolve_shape(tensors[name][1:], sizes)) * unit // divisor
        for name, divisor in signature.block_divisors.items()
    )
    return unit * max(1, GPU_BLOCK_ELEMENT_COUNT // unit_size)
