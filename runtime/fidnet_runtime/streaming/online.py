"""Denoises rows a few at a time, with the parameters of the rows before them.

If a check says that those no longer describe the newest rows, the recent ones are fitted as a
section of a file would be. A large fit runs on another thread. Its parameters take effect a fixed
number of rows later, whenever it finishes, so that the result does not depend on timing.
"""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import match_device
from fidnet_runtime.core.resources import one_blas_thread
from fidnet_runtime.findings import COUNT_FIELDS, Findings
from fidnet_runtime.inference.parameters import PipelineParameters
from fidnet_runtime.model.file import ModelInfo
from fidnet_runtime.model.graphs import CELL_SIDE
from fidnet_runtime.model.tile_rules import round_up
from fidnet_runtime.pipeline.components import ComponentPipeline
from fidnet_runtime.pipeline.section import Section
from fidnet_runtime.streaming.window import MIN_CONTEXT_ROWS, WindowDenoiser, WindowResult
from fidnet_runtime.tiling.rows import RowQueue
from fidnet_runtime.tiling.sections import Rows
from fidnet_runtime.tiling.tiles import Predictor
from fidnet_runtime.tiling.windows import Extent, Window

LOOKAHEAD_ROWS = 2  # that the network needs
MAX_DELAY_ROWS = 80  # more gains nothing
HISTORY_SAMPLE_COUNT, HISTORY_ROW_RANGE = 9_000_000, (32, 248)
HISTORIES_PER_REFIT = 24  # periodic refits then take a tenth of the time
INLINE_FIT_SAMPLE_COUNT = 1_500_000  # a stream can wait for a fit of so many: about 0.2 s
LAG_PER_FITTED_ROW = 4.0  # fitting a row takes as long as denoising so many


def count_history_rows(band_count: int, column_count: int) -> int:
    """Return how many rows the parameters are fitted to."""
    return int(np.clip(HISTORY_SAMPLE_COUNT // (band_count * column_count), *HISTORY_ROW_RANGE))


def count_max_section_rows(band_count: int, column_count: int, info: ModelInfo) -> int:
    """Return the most rows that a stream denoises at once, whatever its delay."""
    window_height = round_up(MAX_DELAY_ROWS + 1 + MIN_CONTEXT_ROWS, info.size_multiple)
    return max(count_history_rows(band_count, column_count), window_height)


@dataclass(frozen=True)
class Refit:
    """The denoised history, its parameters if it could be fitted, and when to fit again."""

    result: WindowResult
    parameters: PipelineParameters | None
    next_row: float


class OnlineDenoiser:
    """The state of one stream. At most `delay` rows are pending whenever it asks for more.

    A `delay` of None is for a file, which waits for every fit.
    """

    def __init__(
        self,
        pipeline: ComponentPipeline,
        engine: GraphEngine,
        network: Predictor,
        delay: int | None,
        parameters: PipelineParameters | None = None,
    ) -> None:
        self._pipeline, self._engine, self._network = pipeline, engine, network
        self._is_live, delay = delay is not None, MAX_DELAY_ROWS if delay is None else delay
        height = min(delay, MAX_DELAY_ROWS) + 1
        self._block_height = height - height % CELL_SIDE if height > 2 * CELL_SIDE else height
        self._lookahead_count = min(LOOKAHEAD_ROWS, delay // 4)
        self._window = WindowDenoiser(pipeline, engine, network, self._block_height)
        self._parameters = parameters
        self._history = RowQueue()  # it ends at row `_received_count`
        self._received_count = self._finished_count = 0
        self._refit_row = math.inf if parameters else 0
        self._background_fit: tuple[int, Future[Refit]] | None = None  # with its first row

    def run(self, blocks: Iterable[Array]) -> Iterator[Rows[Findings]]:
        """Denoise (bands, rows, columns) blocks to their last row. A later run goes on from it."""
        arriving, is_last = RowQueue(blocks), False
        while not is_last:
            requested = self._finished_count + self._block_height - self._received_count
            is_last = not arriving.fill(requested)
            if arriving.rows:
                self._append_rows(arriving.take(min(requested, arriving.rows)))
            if self._received_count > self._finished_count:
                with one_blas_thread(), self._engine.occupy_thread():
                    rows = self._finish_rows(0 if is_last else self._lookahead_count)
                yield rows

    def _append_rows(self, rows: Array) -> None:
        self._history.add(rows)
        self._received_count += rows.shape[1]
        capacity = max(count_history_rows(len(rows), rows.shape[2]), self._window.height)
        self._history.drop(max(0, self._history.rows - capacity))

    def _finish_rows(self, held_count: int) -> Rows[Findings]:
        """Return all pending rows but the last `held_count`."""
        pending_count, result = self._received_count - self._finished_count, self._denoise_pending()
        original, findings = self._history.peek_last(pending_count), result.findings
        if self._parameters:  # a pixel that died among these rows looks like a partial stripe
            active = self._parameters.normalization.active
            findings.dead[active] = self._parameters.columns.is_dead.T
        finished, count = np.s_[:, -pending_count : -held_count or None], pending_count - held_count
        fraction = count / result.layers[0].shape[1]
        counts = {name: np.rint(getattr(findings, name) * fraction) for name in COUNT_FIELDS}
        findings = replace(findings, rows=findings.rows[finished], **counts)
        extent = Window(Extent(self._finished_count, count), Extent(0, original.shape[2]))
        self._finished_count += count
        values, *annotations = (match_device(layer[finished], original) for layer in result.layers)
        return Rows(original[finished], values, [(extent, findings)], tuple(annotations))

    def _denoise_pending(self) -> WindowResult:
        row = self._received_count
        if self._background_fit and row >= self._background_fit[0]:
            refit, self._background_fit = self._background_fit[1].result(), None
            self._parameters, self._refit_row = refit.parameters or self._parameters, refit.next_row
        lag, is_due, has_changed = self._count_lag_rows(), row >= self._refit_row, False
        if self._parameters and (lag or not is_due):
            result = self._window.denoise(self._parameters, self._history, row)
            has_changed = result.needs_refit
            if lag and (is_due or has_changed) and not self._background_fit:
                pool = ThreadPoolExecutor(1)
                future = pool.submit(self._refit, self._history.copy(), row, has_changed, False)
                self._background_fit = row + lag, future
                pool.shutdown(wait=False)
            if lag or not has_changed:
                return result
        refit = self._refit(self._history, row, has_changed, not lag)
        self._parameters, self._refit_row = refit.parameters, refit.next_row
        return refit.result

    def _count_lag_rows(self) -> int:
        """Return how many rows later a fit of the history takes effect."""
        band_count, _, column_count = self._history.blocks[0].shape
        excess = self._history.rows - INLINE_FIT_SAMPLE_COUNT / (band_count * column_count)
        return max(0, int(LAG_PER_FITTED_ROW * excess)) * self._is_live

    def _refit(self, history: RowQueue, row: int, has_changed: bool, is_inline: bool) -> Refit:
        """Fit and denoise the `history` that ends at `row`.

        The next fit is due when the history has doubled, when it has been renewed after a change,
        or else much later.
        """
        with one_blas_thread(), self._engine.occupy_thread():
            samples = history.peek(history.rows)
            section = Section.load(samples, self._engine)
            analysis = self._pipeline.analyze(self._engine, section)
            fitted = self._pipeline.denoise(self._engine, self._network, section, analysis)
        row_count, capacity = samples.shape[1], count_history_rows(len(samples), samples.shape[2])
        interval = capacity * (1 if has_changed else HISTORIES_PER_REFIT)
        if row_count < 0.9 * capacity:
            interval = min(row_count, capacity - row_count)
        # Parameters cannot hold stripes that change from row to row; only a fit removes them.
        if (
            is_inline
            and analysis
            and (analysis.oblique_angles or analysis.lines[1].is_striped.any())
        ):
            interval = 0
        result = WindowResult((fitted.values, *fitted.annotations), fitted.findings)
        return Refit(result, fitted.parameters, row + interval)
