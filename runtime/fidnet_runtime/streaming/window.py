"""Applies fitted parameters to a stream's newest rows, and checks that they still describe them."""

import math
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.buffers import reuse_buffers
from fidnet_runtime.estimation.decoder import measure_cell_energy
from fidnet_runtime.findings import Findings, Layers
from fidnet_runtime.inference.annotation import annotate_rows
from fidnet_runtime.inference.parameters import PipelineParameters
from fidnet_runtime.inference.stages import (
    AppliedRows,
    apply_parameters,
    create_empty_lines,
    find_noisy_bands,
)
from fidnet_runtime.model.graphs import CELL_SIDE
from fidnet_runtime.model.tile_rules import round_up
from fidnet_runtime.pipeline.components import ComponentPipeline, find_source_pixels, sample_cells
from fidnet_runtime.pipeline.diagnostics import describe_repairs, mark_unchanged_bands
from fidnet_runtime.pipeline.repair import (
    MAX_EXCESS_OUTLIER_FRACTION,
    compute_excess_outliers,
    has_expected_noise,
)
from fidnet_runtime.pipeline.section import Section, gather_pixels
from fidnet_runtime.tiling.rows import RowQueue
from fidnet_runtime.tiling.tiles import Predictor

MIN_CONTEXT_ROWS = 7  # before a block, for the network
MAX_CELL_ENERGY_RATIO = 1.2  # over the fitted rows'; more is a material that the components lack


@dataclass(frozen=True)
class WindowResult:
    """The last rows of a stream. `needs_refit` says that the parameters did not describe them."""

    layers: Layers
    findings: Findings
    needs_refit: bool = False


@dataclass(frozen=True)
class EncodedRows:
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
        self._pipeline, self._engine, self._network = pipeline, engine, network
        self._block_height = block_height
        self.height = round_up(block_height + MIN_CONTEXT_ROWS, pipeline.tiling.info.size_multiple)
        self._tiling = pipeline.tiling.fit_to_side(self.height)
        self._encoded: EncodedRows | None = None
        self._buffers: deque[Array] = deque()

    def denoise(
        self, parameters: PipelineParameters, history: RowQueue, stop_row: int
    ) -> WindowResult:
        """Denoise at least the last block of `history`, which ends before the row `stop_row`."""
        context = self._get_context(parameters, stop_row)
        with reuse_buffers(self._buffers):
            rows = history.peek_last(self.height if context is None else self._block_height)
            section = Section.load(rows, self._engine)
            if not len(section.sample_index) or not len(section.varying_bands):
                fitted = self._pipeline.pass_through(section)
                return WindowResult((fitted.values, *fitted.annotations), fitted.findings)
            normalization = parameters.normalization
            values, graph_normalization = section.get_graph_values(normalization)
            applied = apply_parameters(
                self._engine,
                self._network,
                self._tiling,
                values,
                section.shape,
                replace(parameters, normalization=graph_normalization),
                find_source_pixels,
                context,
            )
        row_count = section.shape[0] + (0 if context is None else len(context))
        self._encoded = EncodedRows(applied.encoded[:row_count], stop_row, parameters)
        annotations: Layers = ()
        if self._pipeline.annotate:
            lines = (
                parameters.columns,
                create_empty_lines(section.shape, len(normalization.active))[1],
            )
            annotations = section.crop_annotations(
                annotate_rows(
                    self._engine,
                    values,
                    applied.output,
                    applied.decoded,
                    lines,
                    parameters,
                    graph_normalization,
                )
            )
        needs_refit = not _matches_parameters(section, parameters, applied)
        layers = (section.write_result(applied.output, values, normalization), *annotations)
        return WindowResult(layers, _describe_window(section, parameters, applied), needs_refit)

    def _get_context(self, parameters: PipelineParameters, stop_row: int) -> Array | None:
        """Return the components of the window's rows before its block, if they are cached."""
        encoded, row_count = self._encoded, self.height - self._block_height
        if encoded is None or encoded.parameters is not parameters or row_count % CELL_SIDE:
            return None
        start = stop_row - self.height - (encoded.stop_row - len(encoded.components))
        context = encoded.components[max(0, start) : start + row_count]
        return context if start >= 0 and len(context) == row_count else None


def _matches_parameters(
    section: Section, parameters: PipelineParameters, applied: AppliedRows
) -> bool:
    normalization = parameters.normalization
    decoder = parameters.decoder
    outliers = parameters.outliers
    cells = sample_cells(applied.cell_sums, applied.decoded, len(parameters.subspace.sigma))
    loadings = np.vstack([decoder.loadings, decoder.intercept])
    cell_energy = measure_cell_energy(cells, loadings, parameters.noise.mixed_sigma)
    spectra = gather_pixels(applied.repaired.filled, section.sample_index[::4])
    return (
        len(section.varying_bands) <= len(normalization.active) + len(normalization.dependent)
        and cell_energy <= MAX_CELL_ENERGY_RATIO * decoder.cell_energy
        and compute_excess_outliers(outliers, applied.repaired) <= MAX_EXCESS_OUTLIER_FRACTION
        and has_expected_noise(outliers, spectra)
    )


def _describe_window(
    section: Section, parameters: PipelineParameters, applied: AppliedRows
) -> Findings:
    normalization, noise, subspace = parameters.normalization, parameters.noise, parameters.subspace
    active, decoded = normalization.active, applied.decoded
    level = math.sqrt(decoded["level_energy"][0] / max(1, decoded["gram_matrix"][-1, -1]))
    lines = parameters.columns, create_empty_lines(section.shape, len(active))[1]
    findings = describe_repairs(
        section, normalization, lines, applied.repaired, applied.stuck_count, level * noise.sigma
    )
    findings.error_left[active] = findings.noise[active] * np.sqrt(
        parameters.decoder.error_fraction
    )
    findings.restored[active] = decoded["restored_count"]
    variances = subspace.variances @ noise.color_spectra(subspace.basis.T) ** 2
    findings.contrast[active] = np.sqrt(variances) * normalization.scale[active]
    mark_unchanged_bands(findings, ~find_noisy_bands(normalization, noise), parameters.is_rejected)
    return findings
