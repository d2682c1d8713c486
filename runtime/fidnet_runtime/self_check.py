"""Runs a small cube through the whole pipeline on a GPU, and compares every engine with the CPU."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from fidnet_runtime.backends.base import Backend, get_min_parity_db, open_cpu_graphs
from fidnet_runtime.backends.graph_engine import Consumer, GraphCall, GraphEngine, Tensors
from fidnet_runtime.calibration.calibration import Calibration, Calibrator
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.core.errors import BackendError
from fidnet_runtime.core.thresholds import SIGMAS_PER_UNIT
from fidnet_runtime.inference.context_layout import MIN_CONTEXT_SIDE_TILES
from fidnet_runtime.pipeline.axis_ranges import MIN_BAND_COUNT
from fidnet_runtime.pipeline.components import ComponentPipeline
from fidnet_runtime.pipeline.selection import create_pipeline
from fidnet_runtime.tiling.tiles import Predictor, Tiling

NOISE_SIGMA = 0.03  # of the cube's range, which is 0 to 1
FULL_SCALE_COUNT = 4095
BAND_MODEL_SIDE = 32
# An output fails if more than this fraction of its values differ by this fraction of its RMS.
# Rounding moves a few samples across thresholds.
MAX_MISMATCH_FRACTION, RELATIVE_TOLERANCE = 0.02, 0.01
MAX_DIFFERENCE_SIGMA = 0.05  # of the result, besides what the network's precision allows


@dataclass
class EngineCheck:
    """One engine's calls during the check.

    Attributes:
        milliseconds: their total time, with that of the first call, which initializes the engine.
        parity_db: the lowest ratio of an output's RMS to that of its difference from the CPU's.
        problem: None if it passed.
    """

    name: str
    call_count: int = 0
    milliseconds: float = 0.0
    parity_db: float = 200.0
    problem: str | None = None


@dataclass
class PipelineCheck:
    """`difference_sigma` is the RMS difference of the result from the CPU's, over the noise."""

    engines: list[EngineCheck] = field(default_factory=list)
    difference_sigma: float | None = None
    problem: str | None = None


def check_pipeline(
    backend: Backend, reference: Backend, graph_names: Sequence[str]
) -> PipelineCheck:
    """Check a GPU `backend` and its prepared graphs against the CPU and a `reference` network."""
    tiling = Tiling(backend.info)
    with closing(open_cpu_graphs(1)) as cpu_graphs:
        comparison = _Comparison(backend, reference, cpu_graphs, graph_names)
        expected = _denoise_test_cube(tiling, cpu_graphs, reference.run)
        actual = _denoise_test_cube(tiling, comparison, comparison.run_network)
    checks = list(comparison.checks.values())
    for check in checks:
        check.problem = check.problem if check.call_count else "it was not run"
    is_finite = np.isfinite(expected)
    errors = np.nan_to_num(actual[is_finite] - expected[is_finite], nan=1, posinf=1, neginf=1)
    difference = float(np.sqrt(np.square(errors, dtype=float).mean()) / NOISE_SIGMA)
    sigmas_per_unit = SIGMAS_PER_UNIT if backend.info.domain == "components" else 1 / NOISE_SIGMA
    limit = MAX_DIFFERENCE_SIGMA + sigmas_per_unit * 10 ** (-get_min_parity_db(backend) / 20)
    problems = [f"the engine {check.name}: {check.problem}" for check in checks if check.problem]
    if difference > limit:
        problems.append(
            f"the result, which differs from the CPU's by {difference:.2f} of the noise"
        )
    return PipelineCheck(checks, round(difference, 5), next(iter(problems), None))


def _denoise_test_cube(tiling: Tiling, engine: GraphEngine, network: Predictor) -> Array:
    pipeline, side = create_pipeline(tiling), BAND_MODEL_SIDE
    if isinstance(pipeline, ComponentPipeline):  # large enough for the half resolution
        pipeline = replace(pipeline, annotate=True)
        side = 2 * math.ceil(MIN_CONTEXT_SIDE_TILES * tiling.tile) + 2
    counts, calibration = _create_test_cube(side)
    values = Calibrator(calibration, engine)(engine.to_device(counts))
    layers, _ = pipeline.start_run(lambda: engine, network)()(values)
    return to_host(layers[0])


def _create_test_cube(side: int) -> tuple[Array, Calibration]:
    """Return (bands, rows, columns) counts with every kind of defect, and their calibration."""
    rng, band_count = np.random.RandomState(0), MIN_BAND_COUNT  # a frozen stream
    rows, columns = np.indices((side, side))
    abundances = [np.sin(rows / 9) ** 2, np.cos(columns / 13) ** 2, rows + columns > side]
    spectra = 0.2 + 0.1 * np.sin(np.outer(np.linspace(1, 2, band_count), [1.5, 3, 5]))
    cube = rng.normal(np.tensordot(spectra, abundances, 1), NOISE_SIGMA)
    cube[3] += rng.normal(0, NOISE_SIGMA, side)  # stripes
    cube *= rng.normal(1, 0.03, side)  # gain errors that all bands share
    cube[7][rng.random_sample((side, side)) < 0.05] = 0.95  # a stuck value
    cube[rng.random_sample(cube.shape) < 0.002] += 0.5  # outliers
    cube[:, -2:, :4] = 2  # saturation
    cube[:, : side // 5, : side // 4] = cube[11, side // 2] = np.nan
    frame, zeros = np.ones((band_count, side), "f4"), np.zeros(band_count)
    is_bad = np.zeros(frame.shape, bool)
    is_bad[5, 9] = True
    dark, white = 100, 2500
    calibration = Calibration(dark * frame, frame / white, is_bad, zeros, zeros, white, math.inf)
    return np.minimum(dark + white * cube, FULL_SCALE_COUNT), calibration


class _Comparison(GraphEngine):
    """Runs each call on the GPU and on the CPU. A failed engine yields the CPU's outputs."""

    on_gpu = True

    def __init__(
        self, backend: Backend, reference: Backend, cpu_graphs: GraphEngine, names: Sequence[str]
    ) -> None:
        super().__init__()
        self._backend, self._reference, self._cpu_graphs = backend, reference, cpu_graphs
        self.checks = {name: EngineCheck(name) for name in ("network", *names)}

    def _execute(self, name: str, call: GraphCall) -> None:
        raise TypeError("the compared engines hold the buffers; call run")

    def run_network(self, tiles: Array) -> Array:
        return self.run("network", tiles=tiles)["denoised"]

    def run(self, name: str, consumer: Consumer | None = None, /, **tensors: Array) -> Tensors:
        outputs = self._compare_call(name, tensors)
        if consumer:
            consumer.function(slice(None), outputs.pop(consumer.name))
        return outputs

    def _compare_call(self, name: str, tensors: Tensors) -> Tensors:
        def run_on(network: Backend, graphs: GraphEngine) -> Tensors:
            if name == "network":
                return {"denoised": network.run(tensors["tiles"])}
            return graphs.run(name, **tensors)

        expected, check = run_on(self._reference, self._cpu_graphs), self.checks[name]
        check.call_count += 1
        start = time.perf_counter()
        try:
            actual = run_on(self._backend, self._backend.device_graphs)
            check.milliseconds = round(check.milliseconds + 1e3 * (time.perf_counter() - start), 2)
            for key, values in expected.items():
                _compare_output(check, key, to_host(actual[key]), to_host(values))
        except BackendError as error:
            check.problem = check.problem or str(error)
        if not check.problem:
            return actual
        # Sums are float64, and stay on the host.
        return {
            key: values if values.dtype == np.float64 else self.to_device(values)
            for key, values in expected.items()
        }


def _compare_output(check: EngineCheck, name: str, actual: Array, expected: Array) -> None:
    """Update `check`. The network is judged by the result, with its precision's tolerance."""
    is_number = abs(expected) < 1e30  # the graphs also mark nodata by the extremes of float32
    if not np.array_equal(abs(actual) < 1e30, is_number):
        check.problem = check.problem or f"its output {name} has other nodata than on the CPU"
        return
    expected = expected[is_number].astype(float)
    errors, energy = actual[is_number] - expected, expected @ expected + 1e-20
    parity = 10 * math.log10(energy / (errors @ errors + 1e-40))
    check.parity_db = round(min(check.parity_db, parity), 1)
    tolerance = RELATIVE_TOLERANCE * math.sqrt(energy / max(1, expected.size))
    mismatch_count = np.count_nonzero(abs(errors) > tolerance)
    if check.name != "network" and mismatch_count > MAX_MISMATCH_FRACTION * expected.size + 1:
        check.problem = check.problem or f"its output {name} differs from the CPU's"
