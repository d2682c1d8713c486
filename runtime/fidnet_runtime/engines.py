"""Opens the engines of the network and of the graphs, and prepares and checks those on a GPU."""

import importlib.util
import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cached_property

from fidnet_runtime.backends import Backend, gpu, open_backend, open_unchecked
from fidnet_runtime.backends.base import open_cpu_graphs
from fidnet_runtime.backends.cache import load_or_build
from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.calibration.calibration import CALIBRATION_GRAPH_NAMES
from fidnet_runtime.core.errors import BackendError, InputError, translate_engine_errors
from fidnet_runtime.core.resources import Resources
from fidnet_runtime.model.file import ModelFile
from fidnet_runtime.model.graphs import GRAPHS, AxisRanges, Shape
from fidnet_runtime.pipeline.axis_ranges import derive_axis_ranges
from fidnet_runtime.self_check import PipelineCheck, check_pipeline
from fidnet_runtime.tiling.tiles import Tiling
from fidnet_runtime.version import VERSION

logger = logging.getLogger(__name__)

DEVICES = ("auto", "cpu", "gpu")
Progress = Callable[[Sequence[str]], Iterable[str]]  # wraps the names of the graphs being prepared
_passed_checks = weakref.WeakKeyDictionary[Backend, set[str]]()  # of backends without a model file


def prepare_graphs(
    backend: Backend, ranges: AxisRanges, progress: Progress = iter
) -> dict[str, str]:
    """Load or build the GPU engine of each graph that the model needs, and return their digests."""
    names = list(GRAPHS if backend.info.domain == "components" else CALIBRATION_GRAPH_NAMES)
    with translate_engine_errors(backend.description, "try another `backend`"):
        return {name: backend.device_graphs.prepare(name, ranges) for name in progress(names)}


def check_gpu(backend: Backend, model: ModelFile | None, names: Sequence[str]) -> PipelineCheck:
    """Run the self-check. Without an ONNX `model`, the backend is its own reference network."""
    with ExitStack() as exit_stack:
        exit_stack.enter_context(translate_engine_errors("the self-check", "run fidnet doctor"))
        reference = backend
        if model and not model.engine_target:
            reference = exit_stack.enter_context(closing(open_unchecked(model, "onnxruntime")))
        return check_pipeline(backend, reference, names)


class Engines:
    """The engines of one denoiser.

    Args:
        model: a file to open on the backend `name`, or a backend that is open, and stays so.
        wait: False opens the backend on another thread.
    """

    def __init__(
        self,
        model: ModelFile | Backend,
        name: str | None,
        device: str,
        tiling: Tiling,
        resources: Resources,
        wait: bool = True,
        progress: Progress = iter,
    ) -> None:
        if device not in DEVICES:
            raise InputError(f"unknown device {device!r}; choose from {', '.join(DEVICES)}")
        self._model = model if isinstance(model, ModelFile) else None
        self._tiling, self._resources, self._progress = tiling, resources, progress
        self._may_fall_back = device == "auto" and name is None
        self._needs_gpu, self._lock = device == "gpu", threading.RLock()
        self.may_use_gpu = device == "gpu" or (device == "auto" and gpu.has_gpu())
        self._checked_ranges: list[AxisRanges] = []
        self._future: Future[Backend] = Future()
        if wait:
            self._future.set_result(self._open_backend(model, name))
        else:
            pool = ThreadPoolExecutor(1)
            self._future = pool.submit(self._open_backend, model, name)
            pool.shutdown(wait=False)

    @property
    def backend(self) -> Backend:
        """The network's engine. This waits for it, and raises its error if it did not open."""
        return self._future.result()

    @property
    def graphs(self) -> GraphEngine:
        if self.may_use_gpu and self.backend.on_gpu and self._checked_ranges:
            return self.backend.device_graphs
        return self._host_graphs

    @cached_property
    def _host_graphs(self) -> GraphEngine:
        if self._model:  # the first cube need not wait for the network's engine
            return open_cpu_graphs(self._resources.threads)
        return self.backend.open_host_graphs(self._resources.threads)

    def call_when_open(self, callback: Callable[[], None]) -> None:
        """Have the thread that is opening the backend call `callback`, if it is still at work."""
        if not self._future.done():
            self._future.add_done_callback(lambda _: callback())

    def close(self) -> None:
        if engine := vars(self).get("_host_graphs"):
            engine.close()
        if self._model and not self._future.exception():
            self.backend.close()

    def prepare(self, section_shape: Shape, tile_shape: Shape) -> None:
        """Build and check what sections and tiles up to these (bands, rows, columns) need."""
        if not gpu.has_gpu() or not self.backend.on_gpu:
            return
        with self._lock:
            self.backend.prepare(tile_shape)
            if self.graphs.on_gpu:
                self._prepare_or_fall_back(self.backend, section_shape, self._may_fall_back)

    def _open_backend(self, model: ModelFile | Backend, name: str | None) -> Backend:
        if isinstance(model, ModelFile):
            backend = open_backend(model, name, self._resources, self._prepare_default)
        else:
            self._prepare_default(backend := model)
        if self._needs_gpu and not backend.on_gpu:
            raise BackendError(f"cannot work on the GPU: the backend is {backend.description}")
        return backend

    def _prepare_default(self, backend: Backend) -> None:
        """After a failure, a file tries the next backend, and an open one runs only the network."""
        if self._tiling.rules.has_few_shapes:  # an engine file may lack the tile, so fail early
            backend.prepare((backend.info.training_bands, *[self._tiling.max_side] * 2))
        if not (backend.on_gpu and self.may_use_gpu):
            return
        if self._needs_gpu or importlib.util.find_spec("cupy"):
            self._prepare_or_fall_back(backend, (1, 1, 1), self._may_fall_back and not self._model)
        else:
            logger.warning("Only the network runs on the GPU, since CuPy is not installed.")

    def _prepare_or_fall_back(self, backend: Backend, shape: Shape, may_fall_back: bool) -> None:
        if (ranges := derive_axis_ranges(self._tiling, shape)) in self._checked_ranges:
            return
        try:
            self._check_once(backend, prepare_graphs(backend, ranges, self._progress))
            self._checked_ranges.append(ranges)
        except BackendError as error:
            if not may_fall_back:
                raise
            logger.warning("Only the network runs on the GPU, and the rest on the CPU: %s.", error)
            self._checked_ranges.clear()

    def _check_once(self, backend: Backend, digests: dict[str, str]) -> None:
        """Raise BackendError if the self-check fails. The cache records a pass of these engines."""

        def run_check() -> bytes:
            if problem := check_gpu(backend, self._model, list(digests)).problem:
                raise BackendError(f"{backend.description} failed its self-check, in {problem}")
            return b"passed"

        identity = f"{VERSION} {backend.prepare(backend.info.probe_shape)} {digests}"
        if self._model:
            load_or_build(
                "checks", f"{identity} {self._model.digest} {gpu.find_gpu()}", run_check, bytes
            )
        elif identity not in _passed_checks.setdefault(backend, set()):
            run_check()
            _passed_checks[backend].add(identity)
