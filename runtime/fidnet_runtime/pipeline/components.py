"""The pipeline of a model of components, as docs/method.md describes it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine, Tensors
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import match_device, to_host
from fidnet_runtime.estimation.decoder import (
    ComponentSums,
    ResidualSample,
    find_line_signal,
    fit_decoder,
)
from fidnet_runtime.estimation.images import sample_pixels
from fidnet_runtime.estimation.outliers import correct_for_predictions
from fidnet_runtime.estimation.point_targets import estimate_target_floor, select_target_components
from fidnet_runtime.findings import Findings, Layers, SectionTask
from fidnet_runtime.inference.annotation import annotate_rows
from fidnet_runtime.inference.parameters import (
    DecoderParameters,
    PipelineParameters,
)
from fidnet_runtime.inference.spatial import SpatialDenoiser
from fidnet_runtime.inference.stages import (
    Lines,
    create_empty_lines,
    decode_rows,
    denormalize_rows,
    destripe_rows,
    find_noisy_bands,
    sum_lines,
)
from fidnet_runtime.inference.tile_layout import map_nodata_pixels
from fidnet_runtime.model.graphs import CELL_SIDE
from fidnet_runtime.pipeline.analysis import Analysis, InitialParameters, analyze_section
from fidnet_runtime.pipeline.diagnostics import (
    describe_analysis,
    describe_unchanged,
    mark_unchanged_bands,
)
from fidnet_runtime.pipeline.section import Section, gather_pixels
from fidnet_runtime.pipeline.verification import verify_section
from fidnet_runtime.tiling.tiles import Predictor, Tiling
from fidnet_runtime.tiling.windows import WindowConfig

# A smaller area gives better components, and more sections to run in parallel.
MAX_SECTION_SIDE = 268
SECTIONS_PER_START = 8  # these start from the same parameters, and so can run at once
RESIDUAL_SAMPLE_COUNT = 512


@dataclass(frozen=True)
class FittedSection:
    """A section's (bands, rows, columns) result. The parameters are None if it was not denoised.

    `annotations` are `Annotations` of the same shape, or empty unless they were requested.
    """

    values: Array
    findings: Findings
    annotations: tuple[Array, ...]
    parameters: PipelineParameters | None = None
    initial: InitialParameters | None = None


def find_source_pixels(pixel_mask: Array, shape: tuple[int, int]) -> Array | None:
    """Return the substitute of each pixel of a padded buffer, or None if all have data."""
    mask = to_host(pixel_mask)[:, 0] > 0
    return None if mask[: shape[0], : shape[1]].all() or not mask.any() else map_nodata_pixels(mask)


def sample_cells(cell_sums: Array, components: Tensors, component_count: int) -> ResidualSample:
    """Return cells that have data in all pixels, from the outputs of `join_tiles`."""
    sizes = to_host(components["cell_components"][..., -1])
    index = sample_pixels(sizes >= min(CELL_SIDE**2, sizes.max()), RESIDUAL_SAMPLE_COUNT)
    sums, denoised, level = (
        to_host(buffer.reshape(-1, buffer.shape[2])[index])
        for buffer in (cell_sums, components["cell_components"], components["cell_level"])
    )
    return ResidualSample(sums, denoised[:, np.r_[:component_count, -1]], level)


def _restore_lines(
    engine: GraphEngine, analysis: Analysis, clean: Array, keeps_stripes: bool
) -> Array:
    """Add back what was removed along rows and columns if it is signal, or if stripes are kept."""
    shape = analysis.section.shape
    noise = analysis.initial.noise.parameters
    repaired = analysis.repaired
    before, after = (sum_lines(engine, buffer, shape) for buffer in (repaired.filled, clean))
    lines = list(create_empty_lines(shape, len(noise.sigma)))
    for axis, defects in enumerate(analysis.lines):
        removed = (before[axis] - after[axis])[:, 0]
        counts = analysis.valid_pixel_mask.sum(axis=axis)
        bias = find_line_signal(removed, counts, noise.mixed_sigma, analysis.subspace.skewness)
        lines[axis] = replace(
            lines[axis], bias=bias + noise.mix_spectra(defects.offset) * keeps_stripes
        )
    return destripe_rows(engine, replace(repaired, filled=clean), (lines[0], lines[1])).filled


def _restore_dead_lines(analysis: Analysis, output: Array) -> None:
    expansion = analysis.initial.normalization.build_expansion()
    for axis, defects in zip((2, 0), analysis.lines, strict=True):
        dead = np.nonzero(defects.is_dead @ expansion)
        output.swapaxes(0, axis)[dead] = analysis.graph_values.swapaxes(0, axis)[dead]


def _get_corrected_lines(analysis: Analysis, destripe: bool) -> Lines:
    """Return the lines to flag. Oblique stripes cross all columns of their bands."""
    columns, rows = analysis.lines
    if not destripe:
        return create_empty_lines(analysis.section.shape, columns.offset.shape[1])
    is_oblique = np.isin(np.arange(columns.offset.shape[1]), list(analysis.oblique_angles))
    return replace(columns, is_striped=columns.is_striped | is_oblique), rows


@dataclass(frozen=True)
class ComponentPipeline:
    """`keep_noise` is the fraction of the noise to keep; None sizes it by the remaining error.

    With `annotate`, each sample also gets a standard error and quality flags.
    """

    tiling: Tiling
    destripe: bool = True
    keep_noise: float | None = None
    annotate: bool = False

    @property
    def sections(self) -> WindowConfig:
        tiles = self.tiling.rules
        return WindowConfig(
            MAX_SECTION_SIDE,
            tiles.side,
            tiles.max_uncut_side,
            tiles.overlap,
            ends_at_changes=True,
            is_parallel=True,
        )

    def start_run(
        self, get_engine: Callable[[], GraphEngine], network: Predictor
    ) -> Callable[[], SectionTask]:
        """Return the factory of the tasks that denoise one cube's sections."""

        def denoise_section(
            samples: Array, section: Section, analysis: Analysis | None
        ) -> tuple[Layers, Findings]:
            with (engine := get_engine()).occupy_thread():
                fitted = self.denoise(engine, network, section, analysis)
            layers = (fitted.values, *fitted.annotations)
            return tuple(match_device(layer, samples) for layer in layers), fitted.findings

        return self._chain_analyses(get_engine, denoise_section)

    def start_survey(self, engine: GraphEngine) -> Callable[[], SectionTask]:
        """Return the factory of tasks that give those findings which need no network."""

        def describe_section(
            _: Array, section: Section, analysis: Analysis | None
        ) -> tuple[Layers, Findings]:
            return (), describe_analysis(analysis) if analysis else describe_unchanged(section)

        return self._chain_analyses(lambda: engine, describe_section)

    def _chain_analyses(
        self,
        get_engine: Callable[[], GraphEngine],
        finish: Callable[[Array, Section, Analysis | None], tuple[Layers, Findings]],
    ) -> Callable[[], SectionTask]:
        """Return a task factory, to be called in reading order. A task analyzes, then finishes.

        Which section another starts from depends on its number alone, not on the threads.
        """
        numbers, latest = count(), Future[InitialParameters | None]()
        latest.set_result(None)

        def create_task() -> SectionTask:
            nonlocal latest
            source, published = latest, Future[InitialParameters | None]()
            if next(numbers) % SECTIONS_PER_START == 0:
                latest = published

            def run_task(samples: Array) -> tuple[Layers, Findings]:
                analysis = None
                try:
                    engine = get_engine()
                    section, initial = Section.load(samples, engine), source.result()
                    with engine.occupy_thread():
                        analysis = self.analyze(engine, section, initial)
                finally:
                    published.set_result(analysis.initial if analysis else None)
                return finish(samples, section, analysis)

            return run_task

        return create_task

    def analyze(
        self, engine: GraphEngine, section: Section, initial: InitialParameters | None = None
    ) -> Analysis | None:
        return analyze_section(
            engine, section, self.tiling.info.training_bands, initial, self.destripe
        )

    def pass_through(self, section: Section) -> FittedSection:
        annotations = section.crop_annotations(None) if self.annotate else ()
        return FittedSection(
            section.crop_result(section.values), describe_unchanged(section), annotations
        )

    def denoise(
        self, engine: GraphEngine, network: Predictor, section: Section, analysis: Analysis | None
    ) -> FittedSection:
        """Run the network, fit the decoder to its output, and rebuild the section."""
        if analysis is None:
            return self.pass_through(section)
        initial = analysis.initial
        repaired = analysis.repaired
        subspace = analysis.subspace.parameters
        normalization = initial.normalization
        noise = initial.noise.parameters
        active = initial.normalization.active
        source_pixels = find_source_pixels(repaired.pixel_mask, section.shape)
        components = SpatialDenoiser(engine, network, self.tiling, noise, subspace).denoise(
            analysis.encoded, repaired.filled, repaired.pixel_mask, section.shape, source_pixels
        )
        decoder = self._fit_decoder(analysis, components)
        decoded = decode_rows(engine, repaired, analysis.cell_sums, components, decoder)
        graph_normalization = section.get_graph_normalization(normalization)
        clean = _restore_lines(engine, analysis, decoded["clean"], keeps_stripes=not self.destripe)
        output = denormalize_rows(engine, analysis.graph_values, clean, graph_normalization, noise)
        if not self.destripe:
            _restore_dead_lines(analysis, output)
        check = verify_section(analysis, output, self.destripe)
        if len(rejected := np.flatnonzero(check.has_failed)):
            output[:, rejected] = analysis.graph_values[:, rejected]
        findings = describe_analysis(analysis)
        sources = normalization.find_main_sources()
        findings.error_left = findings.noise * np.sqrt(decoder.error_fraction[sources])
        findings.restored[active] = np.rint(decoded["restored_count"])
        findings.structure = check.structure
        mark_unchanged_bands(findings, ~find_noisy_bands(normalization, noise), check.has_failed)
        findings.leaves_lines = not self.destripe
        parameters = PipelineParameters(
            normalization,
            analysis.lines[0],
            analysis.stuck,
            initial.outliers,
            noise,
            subspace,
            decoder,
            check.has_failed,
        )
        annotations: tuple[Array, ...] = ()
        if self.annotate:
            lines = _get_corrected_lines(analysis, self.destripe)
            annotations = section.crop_annotations(
                annotate_rows(
                    engine,
                    analysis.graph_values,
                    output,
                    decoded,
                    lines,
                    parameters,
                    graph_normalization,
                )
            )
        values = section.write_result(output, analysis.graph_values, normalization)
        return FittedSection(values, findings, annotations, parameters, initial)

    def _fit_decoder(self, analysis: Analysis, components: Tensors) -> DecoderParameters:
        subspace, repaired = analysis.subspace.parameters, analysis.repaired
        used, index = np.r_[: len(subspace.sigma), -1], analysis.section.sample_index
        gram_matrix = components["gram_matrix"][np.ix_(used, used)]
        products = components["cross_products"][used]
        if analysis.initial.noise.parameters.whitening is None:
            products = correct_for_predictions(analysis.initial.outliers, products, gram_matrix[-1])
        sums = ComponentSums(
            gram_matrix,
            products,
            components["removed_energy"][used] / (components["level_energy"] + 1e-30),
        )
        index = index[:: max(1, len(index) // RESIDUAL_SAMPLE_COUNT)]
        spectra, denoised, level, weight = (
            gather_pixels(buffer, index).T
            for buffer in (
                repaired.filled,
                components["denoised"],
                components["level"],
                repaired.weight,
            )
        )
        pixels = ResidualSample(spectra, denoised[:, used], level, weight)
        cells = sample_cells(analysis.cell_sums, components, len(subspace.sigma))
        min_floor = 0.0
        if self.keep_noise is None and len(selected := select_target_components(subspace)):
            row_count, column_count = analysis.section.shape
            scores = to_host(analysis.encoded[:row_count, :column_count, selected])
            scores *= (subspace.sigma / subspace.tails)[selected].astype("f4")
            scores /= to_host(components["level"][:row_count, :, :column_count]).swapaxes(1, 2)
            min_floor = estimate_target_floor(
                scores, int(analysis.valid_pixel_mask.sum()), len(subspace.basis)
            )
        noise = analysis.initial.noise.parameters
        return fit_decoder(
            sums, pixels, cells, noise, analysis.subspace, self.keep_noise, min_floor
        )
