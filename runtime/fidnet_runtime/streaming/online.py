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
from fidnet_runtime.findings import Findings
from fidnet_runtime.inference.parameters import PipelineParameters
from fidnet_runtime.model.file import ModelInfo
from fidnet_runtime.model.graphs import CELL_SIDE
from fidnet_runtime.model.tile_rules import round_up
from fidnet_runtime.pipeline.components import ComponentPipeline, SectionResult
from fidnet_runtime.pipeline.section import Section
from fidnet_runtime.streaming.window import MIN_CONTEXT_ROWS, WindowDenoiser
from fidnet_runtime.tiling.rows import RowQueue
from fidnet_runtime.tiling.sections import Rows
from fidnet_runtime.tiling.tiles import Predictor
from fidnet_runtime.tiling.windows import Extent, Window

LOOKAHEAD_ROWS = 2  # that the network needs
MAX_DELAY_ROWS = 80  # more gains nothing
HISTORY_SAMPLE_COUNT, HISTORY_ROW_RANGE = 9_000_000, (32, 248)
HISTORIES_PER_REFIT = 24  # periodic refits then take a tenth of the time
INLINE_FIT_SAMPLE_COUNT = 1_500_000  # a stream can wait for a fit of so many: about 0.2 s
MIN_RESTART_ROW_COUNT = 48  # a band that is harmed for so long has changed, and not the scene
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
    """The last rows of a fitted history, and the row at which to fit again."""

    result: SectionResult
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
        self._harmed_row_counts: Array | int = 0  # for each band, up to the newest row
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
        pending_count = self._received_count - self._finished_count
        rows, count = slice(-pending_count, -held_count or None), pending_count - held_count
        original = self._history.peek_last(pending_count)[:, rows]
        result = self._denoise_pending(rows)
        findings = result.findings
        if self._parameters:  # a pixel that died among these rows looks like a partial stripe
            active = self._parameters.normalization.active
            findings.dead[active] = self._parameters.columns.is_dead.T
        extent = Window(Extent(self._finished_count, count), Extent(0, original.shape[2]))
        self._finished_count += count
        values, *annotations = (match_device(layer, original) for layer in result.layers)
        return Rows(original, values, [(extent, findings)], tuple(annotations))

    def _denoise_pending(self, rows: slice) -> SectionResult:
        """Denoise these last `rows` of the history, and start or apply a fit if one is due."""
        row = self._received_count
        if self._background_fit and row >= self._background_fit[0]:
            self._adopt(self._background_fit[1].result())
        result, has_changed, is_harmed = None, False, False
        if self._parameters and (self._count_lag_rows() or row < self._refit_row):
            result, staleness = self._window.denoise(self._parameters, self._history, row, rows)
            if has_changed := bool(staleness and staleness.needs_refit):
                assert staleness
                is_harmed = bool(staleness.is_harmed.any())
                self._shorten_history(staleness.is_harmed)
            else:
                self._harmed_row_counts = 0
        lag = self._count_lag_rows() if result else 0
        if has_changed and self._background_fit and row + 2 * lag < self._background_fit[0]:
            self._background_fit = None  # a fit of the shortened history is due much sooner
        if result and (self._background_fit or not (has_changed or row >= self._refit_row)):
            return result
        if result and lag:
            pool = ThreadPoolExecutor(1)
            future = pool.submit(self._refit, self._history.copy(), row, rows, has_changed, False)
            self._background_fit = row + lag, future
            pool.shutdown(wait=False)
            return result
        refit = self._refit(self._history, row, rows, has_changed, True)
        self._parameters = None
        self._adopt(refit)
        # A history that spans a change of the sensor describes neither side of it.
        return result if result and is_harmed else refit.result

    def _adopt(self, refit: Refit) -> None:
        self._background_fit, self._refit_row = None, refit.next_row
        if fitted := refit.result.parameters:
            self._parameters = replace(fitted, rows=None, pattern=None)

    def _shorten_history(self, is_harmed: Array) -> None:
        """Keep as many rows as a stream can wait for, or only those since the sensor changed."""
        band_count, _, column_count = self._history.blocks[0].shape
        row_count = max(
            HISTORY_ROW_RANGE[0], INLINE_FIT_SAMPLE_COUNT // (band_count * column_count)
        )
        pending_count = self._received_count - self._finished_count
        self._harmed_row_counts = (self._harmed_row_counts + pending_count) * is_harmed
        if np.max(self._harmed_row_counts) >= MIN_RESTART_ROW_COUNT:
            row_count, self._harmed_row_counts = HISTORY_ROW_RANGE[0], 0
        self._history.drop(max(0, self._history.rows - max(row_count, self._window.height)))

    def _count_lag_rows(self) -> int:
        """Return how many rows later a fit of the history takes effect."""
        band_count, _, column_count = self._history.blocks[0].shape
        excess = self._history.rows - INLINE_FIT_SAMPLE_COUNT / (band_count * column_count)
        return max(0, int(LAG_PER_FITTED_ROW * excess)) * self._is_live

    def _refit(
        self, history: RowQueue, row: int, rows: slice, has_changed: bool, is_inline: bool
    ) -> Refit:
        """Fit and denoise the `history` that ends at `row`.

        The next fit is due when the history has doubled, when it has been renewed after a change,
        or else much later.
        """
        with one_blas_thread(), self._engine.occupy_thread():
            samples = history.peek(history.rows)
            section = Section.load(samples, self._engine)
            analysis = self._pipeline.analyze(self._engine, section)
            fitted = self._pipeline.denoise(self._engine, self._network, section, analysis, rows)
        row_count, capacity = samples.shape[1], count_history_rows(len(samples), samples.shape[2])
        interval = capacity * (1 if has_changed else HISTORIES_PER_REFIT)
        if row_count < 0.9 * capacity:
            interval = min(row_count, capacity - row_count)
        # Parameters cannot hold stripes that change from row to row; only a fit removes them.
        parameters = fitted.parameters
        if (
            is_inline
            and parameters
            and (parameters.pattern or parameters.get_lines(0)[1].is_striped.any())
        ):
            interval = 0
        return Refit(fitted, row + interval)
