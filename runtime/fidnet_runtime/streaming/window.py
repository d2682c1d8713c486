"""Applies fitted parameters to a stream's newest rows, and checks that they still describe them."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.buffers import reuse_buffers
from fidnet_runtime.inference.parameters import PipelineParameters
from fidnet_runtime.inference.sequence import PipelineSequence
from fidnet_runtime.model.graphs import CELL_SIDE
from fidnet_runtime.model.tile_rules import round_up
from fidnet_runtime.pipeline.components import ComponentPipeline, SectionResult
from fidnet_runtime.pipeline.section import Section
from fidnet_runtime.pipeline.staleness import Staleness, check_staleness, find_vanished_stripes
from fidnet_runtime.tiling.rows import RowQueue
from fidnet_runtime.tiling.tiles import Predictor

MIN_CONTEXT_ROWS = 7  # before a block, for the network


@dataclass(frozen=True)
class ContextRows:
    """The components of the rows before `stop_row`, under `parameters`."""

    components: Array
    stop_row: int
    parameters: PipelineParameters


class WindowDenoiser:
    """Denoises blocks of `block_height` rows. The rows before them are kept as components."""

    def __init__(
        self,
        pipeline: ComponentPipeline,
        engine: GraphEngine,
        network: Predictor,
        block_height: int,
    ) -> None:
        self._pipeline, self._engine = pipeline, engine
        self._block_height = block_height
        self.height = round_up(block_height + MIN_CONTEXT_ROWS, pipeline.tiling.info.size_multiple)
        tiling = pipeline.tiling.fit_to_side(self.height)
        self._sequence = PipelineSequence(engine, network, tiling, pipeline.annotate)
        self._encoded: ContextRows | None = None
        self._buffers: deque[Array] = deque()

    def denoise(
        self, parameters: PipelineParameters, history: RowQueue, stop_row: int, rows: slice
    ) -> tuple[SectionResult, Staleness | None]:
        """Denoise the end of `history`, which stops before `stop_row`, and finish its `rows`.

        Bands that stale parameters could harm pass through. Flat rows have no staleness.
        """
        context = self._get_context(parameters, stop_row)
        with reuse_buffers(self._buffers):
            samples = history.peek_last(self.height if context is None else self._block_height)
            section = Section.load(samples, self._engine)
            if not len(section.varying_bands):
                return self._pipeline.pass_through(section, rows), None
            source = section.to_input_rows(self._engine, parameters.normalization)
            result = self._sequence.apply_parameters(source, parameters, context)
            if (has_vanished := find_vanished_stripes(parameters, result)).any():
                parameters = replace(
                    parameters, columns=parameters.columns.drop_bands(has_vanished)
                )
                result = self._sequence.apply_parameters(source, parameters, context)
        encoded = result.rows.encoded[: section.shape[0]]
        encoded = encoded if context is None else np.concatenate([context, encoded])
        self._encoded = ContextRows(encoded, stop_row, parameters)
        staleness = check_staleness(section, parameters, result)
        checked = replace(parameters, is_rejected=parameters.is_rejected | staleness.is_harmed)
        finished = self._pipeline.finish(self._engine, section, checked, result, rows)
        assert finished.parameters
        has_failed = finished.parameters.is_rejected > checked.is_rejected
        is_harmed = staleness.is_harmed | parameters.normalization.build_expansion()[
            has_vanished
        ].any(axis=0)
        return finished, Staleness(
            is_harmed, staleness.needs_refit or bool((is_harmed | has_failed).any())
        )

    def _get_context(self, parameters: PipelineParameters, stop_row: int) -> Array | None:
        """Return the components of the window's rows before its block, if they are cached."""
        encoded, row_count = self._encoded, self.height - self._block_height
        if encoded is None or encoded.parameters is not parameters or row_count % CELL_SIDE:
            return None
        start = stop_row - self.height - (encoded.stop_row - len(encoded.components))
        context = encoded.components[max(0, start) : start + row_count]
        return context if start >= 0 and len(context) == row_count else None
