"""The pipeline of a model of components, as docs/method.md describes it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import match_device, to_device
from fidnet_runtime.core.quality import QualityFlag
from fidnet_runtime.findings import Findings, Layers, SectionTask
from fidnet_runtime.inference.annotation import Annotations, annotate_rows
from fidnet_runtime.inference.parameters import PipelineParameters
from fidnet_runtime.inference.reconstruction import Reconstruction
from fidnet_runtime.inference.sequence import PipelineSequence
from fidnet_runtime.inference.stages import pad_columns, pad_rows
from fidnet_runtime.pipeline.analysis import Analysis, WarmStart, analyze_section
from fidnet_runtime.pipeline.decoder_fit import fit_section_decoder
from fidnet_runtime.pipeline.diagnostics import describe_fit, describe_result, describe_unchanged
from fidnet_runtime.pipeline.section import Section, gather_pixels
from fidnet_runtime.pipeline.verification import verify_section
from fidnet_runtime.tiling.tiles import Predictor, Tiling
from fidnet_runtime.tiling.windows import WindowConfig

# A smaller area gives better components, and more sections to run in parallel.
MAX_SECTION_SIDE = 268
LEVEL_MARGIN = 1.2
SECTIONS_PER_START = 8  # these start from the same parameters, and so can run at once


@dataclass(frozen=True)
class SectionResult:
    """Finished rows. The parameters are None if they were not denoised.

    `layers` are the (bands, rows, columns) samples and, on request, their `Annotations`.
    """

    layers: Layers
    findings: Findings
    parameters: PipelineParameters | None = None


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
                result = self.denoise(engine, network, section, analysis)
            return tuple(match_device(layer, samples) for layer in result.layers), result.findings

        return self._chain_analyses(get_engine, denoise_section)

    def start_survey(self, engine: GraphEngine) -> Callable[[], SectionTask]:
        """Return the factory of tasks that give those findings which need no network."""

        def describe_section(
            _: Array, section: Section, analysis: Analysis | None
        ) -> tuple[Layers, Findings]:
            if analysis is None:
                return (), describe_unchanged(section)
            return (), describe_fit(section, analysis.parameters, analysis.rows.repaired.weight_sum)

        return self._chain_analyses(lambda: engine, describe_section)

    def _chain_analyses(
        self,
        get_engine: Callable[[], GraphEngine],
        finish: Callable[[Array, Section, Analysis | None], tuple[Layers, Findings]],
    ) -> Callable[[], SectionTask]:
        """Return a task factory, to be called in reading order. A task analyzes, then finishes.

        Which section another starts from depends on its number alone, not on the threads.
        """
        numbers, latest = count(), Future[WarmStart | None]()
        latest.set_result(None)

        def create_task() -> SectionTask:
            nonlocal latest
            source, published = latest, Future[WarmStart | None]()
            if next(numbers) % SECTIONS_PER_START == 0:
                latest = published

            def run_task(samples: Array) -> tuple[Layers, Findings]:
                try:
                    engine = get_engine()
                    section, initial = Section.load(samples, engine), source.result()
                    with engine.occupy_thread():
                        analysis = self.analyze(engine, section, initial, published.set_result)
                finally:
                    if not published.done():
                        published.set_result(None)
                return finish(samples, section, analysis)

            return run_task

        return create_task

    def analyze(
        self,
        engine: GraphEngine,
        section: Section,
        initial: WarmStart | None = None,
        publish: Callable[[WarmStart], None] = lambda _: None,
    ) -> Analysis | None:
        return analyze_section(
            engine, section, self.tiling.info.training_bands, initial, self.destripe, publish
        )

    def pass_through(self, section: Section, rows: slice = slice(None)) -> SectionResult:
        annotations: Layers = ()
        if self.annotate:
            bands = np.arange(section.values.shape[1])
            error = to_device(section.bound_noise(bands)[:, None], like=section.values)
            is_nodata = np.isnan(section.values)
            errors = np.where(is_nodata, np.float32(np.nan), error)
            annotations = section.crop_annotations(
                Annotations(errors, is_nodata * np.uint8(QualityFlag.NO_DATA))
            )
        layers = (section.crop_result(section.values), *annotations)
        findings = describe_unchanged(section)
        findings.rows = findings.rows[:, rows]
        return SectionResult(tuple(layer[:, rows] for layer in layers), findings)

    def denoise(
        self,
        engine: GraphEngine,
        network: Predictor,
        section: Section,
        analysis: Analysis | None,
        rows: slice = slice(None),
    ) -> SectionResult:
        """Run the network on a fitted section, fit the decoder to its output, and finish `rows`."""
        if analysis is None:
            return self.pass_through(section, rows)
        sequence = PipelineSequence(engine, network, self.tiling, self.annotate)
        components = sequence.denoise_components(analysis.rows, analysis.parameters)
        parameters = PipelineParameters(
            **vars(analysis.parameters),
            decoder=fit_section_decoder(section, analysis, components, self.keep_noise),
            is_rejected=np.zeros(section.values.shape[1], bool),
        )
        # In further rows, a residual above any noise of these may be an unknown material.
        levels = gather_pixels(components["level"], section.sample_index)
        max_level = LEVEL_MARGIN * float(np.quantile(levels, 0.99))
        parameters = replace(parameters, noise=replace(parameters.noise, max_level=max_level))
        result = sequence.reconstruct_rows(analysis.rows, components, parameters)
        return self.finish(engine, section, parameters, result, rows)

    def finish(
        self,
        engine: GraphEngine,
        section: Section,
        parameters: PipelineParameters,
        result: Reconstruction,
        rows: slice,
    ) -> SectionResult:
        """Check what was removed, return rejected bands to their input, and describe `rows`."""
        source = result.rows.source
        if not self.destripe:
            _restore_stripes(engine, parameters, result)
        check = verify_section(section, parameters, result, self.destripe)
        parameters = replace(parameters, is_rejected=parameters.is_rejected | check.has_failed)
        if len(rejected := np.flatnonzero(parameters.is_rejected)):
            result.output[:, rejected] = source.values[:, rejected]
        findings = describe_result(section, parameters, result, rows)
        findings.structure = check.structure * (findings.noiseless + findings.rejected == 0)
        findings.columns[check.is_striped & ~parameters.is_rejected & self.destripe] = True
        findings.leaves_lines = not self.destripe
        annotations: Layers = ()
        if self.annotate:
            unchanged = np.flatnonzero(~parameters.find_noisy_bands() | parameters.is_rejected)
            errors, flags = section.crop_annotations(
                annotate_rows(engine, result, parameters, unchanged, section.bound_noise(unchanged))
            )
            if not self.destripe:
                flags &= ~np.uint8(QualityFlag.FILLED | QualityFlag.DESTRIPED)
            annotations = errors, flags
        values = section.write_result(result.output, source.values, parameters.normalization)
        return SectionResult(
            tuple(layer[:, rows] for layer in (values, *annotations)), findings, parameters
        )


def _restore_stripes(
    engine: GraphEngine, parameters: PipelineParameters, result: Reconstruction
) -> None:
    """Put back the offsets and the dead lines that the repair has removed."""
    source, output = result.rows.source, result.output
    expansion = source.normalization.build_expansion() * parameters.find_noisy_bands()
    lines = parameters.get_lines(source.shape[0])
    for defects, pad in zip(lines, (pad_columns, pad_rows), strict=True):
        output += engine.to_device(pad(defects.offset @ expansion * source.normalization.scale))
    for axis, defects in zip((2, 0), lines, strict=True):
        dead = np.nonzero(defects.is_dead @ expansion)
        output.swapaxes(0, axis)[dead] = source.values.swapaxes(0, axis)[dead]
