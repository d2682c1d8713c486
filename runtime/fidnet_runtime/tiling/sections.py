"""Processes a cube of any length in sections, as its rows arrive."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import synchronize_device, to_device
from fidnet_runtime.core.resources import Resources
from fidnet_runtime.tiling.pool import map_ordered
from fidnet_runtime.tiling.rows import RowQueue
from fidnet_runtime.tiling.windows import Extent, Window, WindowConfig, compute_max_length

Diagnostics = TypeVar("Diagnostics")

_WORKING_BYTES_PER_SAMPLE = 26
_NOMINAL_SAMPLE_COUNT = 13_500_000  # a larger section works in parts of this size


@dataclass(frozen=True)
class Rows(Generic[Diagnostics]):
    """Finished rows, as (bands, rows, columns).

    Attributes:
        original: the samples as they came, with any mask.
        denoised: floats, whose no-data samples are NaN.
        diagnostics: what was found in each section of these rows.
        annotations: the uncertainty and the quality mask, if they were requested.
    """

    original: Array
    denoised: Array
    diagnostics: list[tuple[Window, Diagnostics]]
    annotations: tuple[Array, ...] = ()


@dataclass(frozen=True)
class WindowTask:
    """A window of a strip, which is a run of whole rows."""

    strip: Array
    window: Window
    task: Callable[[Array], tuple[tuple[Array, ...], Any]]

    @property
    def samples(self) -> Array:
        return self.strip[..., self.window.columns.slice]

    def estimate_bytes(self) -> int:
        working = _WORKING_BYTES_PER_SAMPLE * min(self.samples.size, _NOMINAL_SAMPLE_COUNT)
        # The strip is held as it came and as joined, and the section as floats and as written.
        return working + 2 * (self.strip.nbytes + self.samples.nbytes)


def process_sections(
    blocks: Iterable[Array],
    create_task: Callable[[], Callable[[Array], tuple[tuple[Array, ...], Diagnostics]]],
    rules: WindowConfig,
    resources: Resources,
    queue_length: int = 0,
) -> Iterator[Rows[Diagnostics]]:
    """Cut (bands, rows, columns) blocks into sections, process those, and join the results.

    `create_task` is called once for each section, in reading order. The task runs on any thread,
    gets the section's samples, and returns new floats with NaN for no-data samples, and any
    annotations. Neither the blocks' heights nor the threads change the cuts. The blocks must stay
    as they are until their rows come back.
    """

    return _Joiner(map_sections(blocks, create_task, rules, resources, queue_length))


def map_sections(
    blocks: Iterable[Array],
    create_task: Callable[[], Callable[[Array], tuple[tuple[Array, ...], Diagnostics]]],
    rules: WindowConfig,
    resources: Resources,
    queue_length: int = 0,
) -> Iterator[tuple[WindowTask, tuple[Array, ...], Diagnostics]]:
    """Yield each section with its task's result, as `process_sections` does before joining."""

    def run_task(section: WindowTask) -> tuple[WindowTask, tuple[Array, ...], Diagnostics]:
        layers, diagnostics = section.task(section.samples)
        synchronize_device(section.strip)
        return section, layers, diagnostics

    resources = resources if rules.is_parallel else replace(resources, threads=1)
    sections = _iterate_sections(blocks, rules, create_task)
    return map_ordered(run_task, sections, WindowTask.estimate_bytes, resources, queue_length)


def _iterate_sections(
    blocks: Iterable[Array], rules: WindowConfig, create_task: Callable[[], Any]
) -> Iterator[WindowTask | None]:
    """Yield the sections in reading order, and the pool's heartbeat after each block."""
    pending, top = RowQueue(), 0

    def cut(nominal: int) -> list[WindowTask]:
        nonlocal top
        lookahead = pending.peek_blocks(compute_max_length(nominal))
        rows = rules.find_next_extent(top, nominal, pending.rows, lookahead)
        strip, top = pending.peek(rows.size), rows.next_start
        synchronize_device(strip)
        pending.drop(rows.size - rows.overlap)
        return [
            WindowTask(strip, Window(rows, columns), create_task())
            for columns in rules.split_columns(strip)
        ]

    for block in blocks:
        pending.add(block)
        nominal = rules.choose_height(len(block), block.shape[2])
        while pending.rows > compute_max_length(nominal):
            yield from cut(nominal)
        yield None
    while pending.rows:
        yield from cut(nominal)


class _Joiner(Generic[Diagnostics]):
    """Blends the sections of each strip into each other, and each strip into the one above."""

    def __init__(
        self, results: Iterator[tuple[WindowTask, tuple[Array, ...], Diagnostics]]
    ) -> None:
        self._results = results
        self._above: list[Array] = []

    def __iter__(self) -> "_Joiner[Diagnostics]":
        return self

    def __next__(self) -> Rows[Diagnostics]:
        section, layers, diagnostics = next(self._results)
        strip, columns = section.strip, section.window.columns
        joined, findings = layers, [(section.window, diagnostics)]
        if columns.size < strip.shape[2]:
            joined = tuple(np.empty_like(layer, shape=strip.shape, order="K") for layer in layers)
            for target, layer in zip(joined, layers, strict=True):
                target[..., columns.slice] = layer
        while columns.next_start < strip.shape[2]:
            section, layers, diagnostics = next(self._results)
            overlap, columns = Extent(columns.next_start, columns.overlap), section.window.columns
            for target, layer in zip(joined, layers, strict=True):
                _blend_overlap(target[..., overlap.slice], layer, axis=2)
                target[..., columns.slice] = layer
            findings.append((section.window, diagnostics))
        for above, layer in zip(self._above, joined, strict=False):
            _blend_overlap(above, layer, axis=1)
        finished = section.window.rows.size - section.window.rows.overlap
        self._above = [layer[:, finished:].copy(order="K") for layer in joined]
        values, *annotations = (layer[:, :finished] for layer in joined)
        return Rows(strip[:, :finished], values, findings, tuple(annotations))


def _blend_overlap(earlier: Array, later: Array, axis: int) -> None:
    """Blend `earlier` into the start of `later`. Samples on which both agree stay exactly equal.

    Flags are combined instead.
    """
    earlier, later = earlier.swapaxes(axis, 2), later.swapaxes(axis, 2)
    shared = later[..., : earlier.shape[2]]
    if later.dtype == np.uint8:
        shared |= earlier
        return
    weights = to_device(np.linspace(1, 0, shared.shape[2] + 2)[1:-1], like=later, dtype=later.dtype)
    shared += (earlier - shared) * weights
