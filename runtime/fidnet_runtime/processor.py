"""Denoises blocks of rows: owns the engines, the calibration and the pipeline."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from fidnet_runtime.backends import Backend, gpu, open_backend
from fidnet_runtime.backends.base import open_cpu_graphs
from fidnet_runtime.backends.device_selection import check_device, open_gpu_graphs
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
from fidnet_runtime.findings import Findings
from fidnet_runtime.inference.tile_layout import build_tile_indices
from fidnet_runtime.model.file import DEFAULT_MODEL, ModelFile
from fidnet_runtime.options import DenoiserOptions
from fidnet_runtime.pipeline.components import MAX_SECTION_SIDE, ComponentPipeline
from fidnet_runtime.pipeline.selection import create_pipeline
from fidnet_runtime.streaming.online import OnlineDenoiser
from fidnet_runtime.tiling.rows import RowQueue
from fidnet_runtime.tiling.sections import Rows, process_sections
from fidnet_runtime.tiling.tiles import Tiling

_Run = Callable[[Iterable[Array]], Iterator[Rows[Findings]]]
ANNOTATION_DTYPES = {"uncertainty": "f4", "quality_mask": "u1"}


class RowProcessor:
    """What arrays, streams and files share. All its blocks are (bands, rows, columns)."""

    def __init__(self, options: DenoiserOptions, wait: bool) -> None:
        model = options.model
        backend = options.backend
        device = options.device
        camera = options.camera
        self.options = options
        check_device(device)
        self.may_use_gpu = device == "gpu" or (device == "auto" and gpu.has_gpu())
        threads = count_cpu_cores() if options.threads is None else options.threads
        memory_mb = (
            choose_default_memory_mb(threads) if options.memory_mb is None else options.memory_mb
        )
        self._resources = Resources(threads, memory_mb)
        self._owns_backend, self.is_closed = not isinstance(model, Backend), False
        self._backend_future: Future[Backend] = Future()
        if not isinstance(model, Backend):
            path = Path(DEFAULT_MODEL if model is None or str(model) == "default" else model)
            file = ModelFile.read(path)
            self.model_name = f"{path.name} (SHA-256 {file.digest[:16]})"
            self.files, info = [path], file.info
        elif backend is not None:
            raise InputError("the model is already a backend; drop the backend argument")
        else:
            self.model_name, self.files, info = model.description, [], model.info
        self._references = References.create(
            options.dark, options.white, options.bad_pixels, options.saturation
        )
        self._camera = None if camera is None else Camera.read(Path(camera))
        self.files += self._references.files if self._references else []
        if camera is not None:
            self.files.append(Path(camera))
        self.pipeline = create_pipeline(
            Tiling(info, options.tile, options.overlap),
            plain=options.plain,
            destripe=options.destripe,
            keep_noise=options.keep_noise,
        )
        if isinstance(model, Backend):
            self._backend_future.set_result(model)
        elif wait:
            self._backend_future.set_result(open_backend(file, backend, self._resources))
        else:
            pool = ThreadPoolExecutor(1)
            self._backend_future = pool.submit(open_backend, file, backend, self._resources)
            pool.shutdown(wait=False)
        if wait:
            _ = self.graph_engine

    @property
    def backend(self) -> Backend:
        return self._backend_future.result()

    @cached_property
    def graph_engine(self) -> GraphEngine:
        is_required = self.options.device == "gpu"
        prefers_gpu = self.may_use_gpu and (is_required or self.backend.on_gpu)
        if prefers_gpu and (engine := open_gpu_graphs(self.backend, is_required)):
            return engine
        if self._owns_backend:  # the first cube need not wait for the network's engine
            return open_cpu_graphs(self._resources.threads)
        return self.backend.open_host_graphs(self._resources.threads)

    def close(self) -> None:
        """Free the engine. A backend that was passed in stays open."""
        self.is_closed = True
        if (engine := vars(self).get("graph_engine")) and not engine.on_gpu:
            engine.close()
        if self._owns_backend and not self._backend_future.exception():
            self.backend.close()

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
        return bool(self._references or (self._camera and self._camera.calibration))

    def get_calibration(self, scan: Scan) -> Calibration | None:
        if self._references:
            return self._references.get_calibration(scan)
        calibration = self._camera.calibration if self._camera else None
        return calibration and calibration.scale_to_exposure(scan.acquisition.exposure)

    def get_component_pipeline(self) -> ComponentPipeline:
        """Return the pipeline if its parameters can carry over to other rows."""
        if not (isinstance(self.pipeline, ComponentPipeline) and self.pipeline.destripe):
            raise InputError("a delay or a camera file needs a model of components, and destriping")
        return self.pipeline

    def _create_online_denoiser(self, delay: int | None, annotate: bool) -> OnlineDenoiser:
        if delay is not None and (not isinstance(delay, int | np.integer) or delay < 0):
            raise InputError(f"`delay` must be a row count of 0 or more, got {delay}")
        pipeline = replace(self.get_component_pipeline(), annotate=annotate)
        parameters = self._camera.parameters if self._camera else None
        return OnlineDenoiser(
            pipeline, self.graph_engine, self.run_network, delay and int(delay), parameters
        )

    def create_run(
        self,
        layout: str | None,
        delay: int | None = None,
        annotate: bool = False,
        acquisition: Acquisition = UNKNOWN_ACQUISITION,
    ) -> _Run:
        """Return a function that denoises blocks.

        It may be called again, for the rows after a pause.
        """
        if self.is_closed:
            raise InputError("this Denoiser is closed; make another")
        pipeline = self.pipeline
        if annotate:
            if not isinstance(pipeline, ComponentPipeline):
                raise InputError("an uncertainty or a quality mask needs a model of components")
            pipeline = replace(pipeline, annotate=True)
        denoise: _Run = partial(
            process_sections,
            create_task=pipeline.start_run(lambda: self.graph_engine, self.run_network),
            rules=self.pipeline.sections,
            resources=self._resources,
        )
        if delay is not None or self._camera:
            denoise = self._create_online_denoiser(delay, annotate).run
        calibrate: Calibrator | None = None  # the first block tells the frame's shape

        def prepare_block(block: Array) -> Array:
            nonlocal calibrate
            check_size(block.shape)
            if self._camera:
                self._camera.check_shape(block.shape)
            scan = Scan(len(block), block.shape[2], layout, acquisition)
            if calibrate is None and (calibration := self.get_calibration(scan)):
                calibrate = Calibrator(calibration, self.graph_engine)
            return calibrate(block) if calibrate else block

        def mark_bad_pixels(rows: Rows[Findings]) -> Rows[Findings]:
            self._backend_future.result()  # an engine that did not open must fail blank cubes too
            if calibrate:
                for window, findings in rows.diagnostics:
                    calibrate.calibration.mark_findings(findings, window.columns.slice)
            if annotate:
                _complete_quality_mask(rows, calibrate.calibration if calibrate else None)
            return rows

        return lambda blocks: map(mark_bad_pixels, denoise(map(prepare_block, blocks)))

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
        needs_upload = self.may_use_gpu and self.graph_engine.on_gpu and not is_on_gpu(block)
        return upload_rows(block) if needs_upload else block

    def warm_up(self, row_count: int, column_count: int) -> None:
        """Queue a tile of such a cube's shape behind the engine's start-up, if unfinished."""
        pipeline = self.pipeline
        if self._backend_future.done() or not isinstance(pipeline, ComponentPipeline):
            return
        shape = min(row_count, MAX_SECTION_SIDE), min(column_count, MAX_SECTION_SIDE)
        tile_shape = build_tile_indices(pipeline.tiling, shape, (1, 1))[0].shape[1:]

        def run_blank_tile(_: object) -> None:
            with suppress(FIDNetError, MemoryError):  # the cube's own tiles will raise it again
                self.run_network(
                    np.zeros((1, pipeline.tiling.info.training_bands, *tile_shape), "f4")
                )

        self._backend_future.add_done_callback(run_blank_tile)

    def run_network(self, tiles: Array) -> Array:
        return self.backend.run(tiles)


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
