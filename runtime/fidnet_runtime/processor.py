"""Denoises blocks of rows: owns the engines, the calibration and the pipeline."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from fidnet_runtime.backends import Backend
from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.calibration.acquisition import UNKNOWN_ACQUISITION, Acquisition, Scan
from fidnet_runtime.calibration.calibration import Calibration, Calibrator
from fidnet_runtime.calibration.camera_file import Camera
from fidnet_runtime.calibration.references import References
from fidnet_runtime.core.arrays import (
    Array,
    check_size,
)
from fidnet_runtime.core.devices import copy_rows, is_on_gpu, match_device, to_host, upload_rows
from fidnet_runtime.core.errors import FIDNetError, InputError
from fidnet_runtime.core.quality import QualityFlag
from fidnet_runtime.core.resources import Resources, choose_default_memory_mb, count_cpu_cores
from fidnet_runtime.engines import Engines, Progress
from fidnet_runtime.findings import Findings
from fidnet_runtime.inference.tile_layout import build_tile_indices
from fidnet_runtime.model.file import DEFAULT_MODEL, ModelFile
from fidnet_runtime.model.tile_rules import MAX_BANDS_PER_TILE, round_up
from fidnet_runtime.options import DenoiserOptions
from fidnet_runtime.pipeline.components import MAX_SECTION_SIDE, ComponentPipeline
from fidnet_runtime.pipeline.selection import create_pipeline
from fidnet_runtime.streaming.online import OnlineDenoiser, count_max_section_rows
from fidnet_runtime.tiling.rows import RowQueue
from fidnet_runtime.tiling.sections import Rows, process_sections
from fidnet_runtime.tiling.tiles import Tiling
from fidnet_runtime.tiling.windows import compute_max_length

_Run = Callable[[Iterable[Array]], Iterator[Rows[Findings]]]
ANNOTATION_DTYPES = {"uncertainty": "f4", "quality_mask": "u1"}


class RowProcessor:
    """What arrays, streams and files share. All its blocks are (bands, rows, columns)."""

    def __init__(self, options: DenoiserOptions, wait: bool, progress: Progress = iter) -> None:
        model, camera, self.options = options.model, options.camera, options
        threads = count_cpu_cores() if options.threads is None else options.threads
        memory_mb = (
            choose_default_memory_mb(threads) if options.memory_mb is None else options.memory_mb
        )
        self.resources = Resources(threads, memory_mb)
        self.is_closed = False
        if not isinstance(model, Backend):
            path = Path(DEFAULT_MODEL if model is None or str(model) == "default" else model)
            source: ModelFile | Backend = (file := ModelFile.read(path))
            self.model_name, self.files = f"{path.name} (SHA-256 {file.digest[:16]})", [path]
        elif options.backend is not None:
            raise InputError("the model is already a backend; drop the backend argument")
        else:
            source, self.model_name, self.files = model, model.description, []
        self._references = References.create(
            options.dark, options.white, options.bad_pixels, options.saturation
        )
        self.camera = None if camera is None else Camera.read(Path(camera))
        self.files += self._references.files if self._references else []
        if camera is not None:
            self.files.append(Path(camera))
        self.pipeline = create_pipeline(
            tiling := Tiling(source.info, options.tile, options.overlap),
            plain=options.plain,
            destripe=options.destripe,
            keep_noise=options.keep_noise,
        )
        self.engines = Engines(
            source, options.backend, options.device, tiling, self.resources, wait, progress
        )

    @property
    def backend(self) -> Backend:
        return self.engines.backend

    @property
    def graph_engine(self) -> GraphEngine:
        return self.engines.graphs

    def close(self) -> None:
        """Free the engine. A backend that was passed in stays open."""
        self.is_closed = True
        self.engines.close()

    def prepare_engines(
        self, band_count: int, column_count: int, is_online: bool, row_count: int = 0
    ) -> None:
        """Build and check the GPU's engines for frames of this size, unless they are loaded.

        Args:
            is_online: the rows are denoised with a delay, so a section spans the whole frame.
            row_count: the height of such a section, if it is not a stream's.
        """
        tiling, info = self.pipeline.tiling, self.pipeline.tiling.info
        height = compute_max_length(self.pipeline.sections.choose_height(band_count, column_count))
        tile_shape = (info.training_bands, tiling.max_side, tiling.max_side)
        if info.domain == "bands":  # its tiles shrink to fit a section
            sides = (
                min(tiling.max_side, round_up(size, info.size_multiple))
                for size in (height, column_count)
            )
            tile_shape = (min(band_count, MAX_BANDS_PER_TILE), next(sides), next(sides))
        section_shape = (band_count, 1, 1)
        if is_online or self.camera or self.is_calibrated:  # graphs then run on whole frames
            row_count = row_count or count_max_section_rows(band_count, column_count, info)
            section_shape = (band_count, row_count, column_count)
        self.engines.prepare(section_shape, tile_shape)

    def denoise_rows(
        self,
        blocks: Iterable[Array],
        layout: str | None = None,
        annotate: bool = False,
        acquisition: Acquisition = UNKNOWN_ACQUISITION,
    ) -> Iterator[Rows[Findings]]:
        """Denoise (bands, rows, columns) blocks, which may be masked. The rows come in order.

        `layout` is the user's, and also applies to references that do not state theirs.
        """
        return self.run_from_host(self.create_run(layout, None, annotate, acquisition), blocks)

    @property
    def is_calibrated(self) -> bool:
        """Whether results are calibrated, and so no longer in the unit of the input."""
        return bool(self._references or (self.camera and self.camera.calibration))

    def get_calibration(self, scan: Scan) -> Calibration | None:
        if self._references:
            return self._references.get_calibration(scan)
        calibration = self.camera.calibration if self.camera else None
        return calibration and calibration.scale_to_exposure(scan.acquisition.exposure)

    def get_component_pipeline(self) -> ComponentPipeline:
        """Return the pipeline if its parameters can carry over to other rows."""
        if not (isinstance(self.pipeline, ComponentPipeline) and self.pipeline.destripe):
            raise InputError("a delay or a camera file needs a model of components, and destriping")
        return self.pipeline

    def create_run(
        self,
        layout: str | None,
        delay: int | None = None,
        annotate: bool = False,
        acquisition: Acquisition = UNKNOWN_ACQUISITION,
        is_live: bool = False,
    ) -> _Run:
        """Return a function that denoises blocks.

        It may be called again, for the rows after a pause. Unless `is_live`, it reads ahead more.
        """
        if self.is_closed:
            raise InputError("this Denoiser is closed; make another")
        return Run(self, layout, delay, annotate, acquisition, is_live)

    def run_from_host(self, run: _Run, blocks: Iterable[Array]) -> Iterator[Rows[Findings]]:
        """Run on `blocks`, and return the rows to the host if they came from there."""
        on_host = RowQueue()

        def upload_copy(block: Array) -> Array:
            block = block.copy(order="K")  # a camera may use its buffer again
            if (uploaded := self.upload_block(block)) is not block:
                on_host.add(block)
            return uploaded

        def download_rows(rows: Rows[Findings]) -> Rows[Findings]:
            if not on_host.rows:
                return rows
            original = on_host.take(rows.original.shape[1])
            denoised = np.empty_like(original, rows.denoised.dtype, subok=False)
            copy_rows(rows.denoised, denoised)
            original = to_host(rows.original) if self.is_calibrated else original
            return Rows(original, denoised, rows.diagnostics, tuple(map(to_host, rows.annotations)))

        return map(download_rows, run(map(upload_copy, blocks)))

    def upload_block(self, block: Array) -> Array:
        needs_upload = (
            self.engines.may_use_gpu and self.graph_engine.on_gpu and not is_on_gpu(block)
        )
        return upload_rows(block) if needs_upload else block

    def warm_up(self, row_count: int, column_count: int) -> None:
        """Queue a tile of such a cube's shape behind the engine's start-up, if unfinished."""
        pipeline = self.pipeline
        if not isinstance(pipeline, ComponentPipeline):
            return
        shape = min(row_count, MAX_SECTION_SIDE), min(column_count, MAX_SECTION_SIDE)

        def run_blank_tile() -> None:
            tile_shape = build_tile_indices(pipeline.tiling, shape, (1, 1))[0].shape[1:]
            with suppress(FIDNetError, MemoryError):  # the cube's own tiles will raise it again
                self.run_network(
                    np.zeros((1, pipeline.tiling.info.training_bands, *tile_shape), "f4")
                )

        self.engines.call_when_open(run_blank_tile)

    def run_network(self, tiles: Array) -> Array:
        return self.backend.run(tiles)


class Run:
    """The state of one cube or stream. Its first block selects the engines and the calibration."""

    def __init__(
        self,
        processor: RowProcessor,
        layout: str | None,
        delay: int | None,
        annotate: bool,
        acquisition: Acquisition,
        is_live: bool,
    ) -> None:
        self._queue_length = 0 if is_live else 1
        self._processor, self._layout, self._acquisition = processor, layout, acquisition
        self._delay, self._annotate, self._pipeline = delay, annotate, processor.pipeline
        if delay is not None and (not isinstance(delay, int | np.integer) or delay < 0):
            raise InputError(f"`delay` must be a row count of 0 or more, got {delay}")
        if annotate:
            if not isinstance(self._pipeline, ComponentPipeline):
                raise InputError("an uncertainty or a quality mask needs a model of components")
            self._pipeline = replace(self._pipeline, annotate=True)
        self._is_online = delay is not None or processor.camera is not None
        if self._is_online:
            processor.get_component_pipeline()
        self._denoise: _Run | None = None
        self._calibrator: Calibrator | None = None

    def __call__(self, blocks: Iterable[Array]) -> Iterator[Rows[Findings]]:
        blocks = iter(blocks)
        if (first := next(blocks, None)) is None:
            return
        self._denoise = self._denoise or self._start(first.shape)
        blocks = chain([first], blocks)
        del first
        calibrated = map(self._calibrator, blocks) if self._calibrator else blocks
        yield from map(self._mark_calibration, self._denoise(calibrated))

    def _start(self, shape: tuple[int, ...]) -> _Run:
        processor, pipeline, camera = self._processor, self._pipeline, self._processor.camera
        check_size(shape)
        if camera:
            camera.check_shape(shape)
        band_count, _, column_count = shape
        scan = Scan(band_count, column_count, self._layout, self._acquisition)
        calibration = processor.get_calibration(scan)
        processor.prepare_engines(band_count, column_count, self._is_online)
        engine, network = processor.graph_engine, processor.run_network
        self._calibrator = Calibrator(calibration, engine) if calibration else None
        if self._is_online and isinstance(pipeline, ComponentPipeline):
            delay, parameters = self._delay and int(self._delay), camera and camera.parameters
            return OnlineDenoiser(pipeline, engine, network, delay, parameters or None).run
        return partial(
            process_sections,
            create_task=pipeline.start_run(lambda: engine, network),
            rules=pipeline.sections,
            resources=processor.resources,
            queue_length=self._queue_length,
        )

    def _mark_calibration(self, rows: Rows[Findings]) -> Rows[Findings]:
        _ = self._processor.backend  # an engine that did not open must fail blank cubes too
        calibration = self._calibrator.calibration if self._calibrator else None
        if calibration:
            for window, findings in rows.diagnostics:
                calibration.mark_findings(findings, window.columns.slice)
        if self._annotate:
            _complete_quality_mask(rows, calibration)
        return rows


def get_annotation(rows: Rows[Findings], name: str) -> Array:
    return rows.annotations[list(ANNOTATION_DTYPES).index(name)]


def _complete_quality_mask(rows: Rows[Findings], calibration: Calibration | None) -> None:
    """Add the flags that only the joined sections and the calibration can tell."""
    flags, original = get_annotation(rows, "quality_mask"), rows.original
    original = original.data if isinstance(original, np.ma.MaskedArray) else original
    flags |= (rows.denoised == original) * np.uint8(QualityFlag.UNCHANGED)
    if calibration:
        is_bad = match_device(calibration.bad[:, None], flags) & np.isfinite(rows.denoised)
        flags[is_bad] = QualityFlag.FILLED
        flags[original == np.inf] = QualityFlag.SATURATED
