"""One camera's whole job as one ONNX graph: the runtime's stages with constant parameters."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from fidnet.network import FIDNet
from fidnet.pipeline import MODULES
from fidnet_export.contracts import describe_camera
from fidnet_export.graph import to_onnx
from fidnet_export.rewrites import rewrite
from fidnet_runtime import InputError, ModelError
from fidnet_runtime.export_api import (
    CAMERA_INPUT_NAME,
    CAMERA_OUTPUT_NAME,
    GRAPHS,
    MIN_PARITY_DB,
    Camera,
    CameraProbe,
    InputRows,
    PipelineSequence,
    Tiling,
    create_probe_input,
    get_dtype,
    open_cpu_session,
    round_to_cells,
    round_up,
    select_probe_samples,
)
from fidnet_runtime.training_api import Array, GraphCall, GraphEngine, write_atomically


class TracedGraphs(GraphEngine):
    """Calls the modules on tensors. NumPy inputs become constants of the traced graph."""

    is_traced, array_module = True, torch

    def run(self, name: str, consumer: Any = None, /, **tensors: Any) -> dict[str, Any]:
        inputs = {key: self.to_device(tensors[key], get_dtype(key)) for key in GRAPHS[name].inputs}
        outputs = dict(zip(GRAPHS[name].outputs, MODULES[name](**inputs), strict=True))
        if consumer:
            consumer.function(slice(0, None), outputs.pop(consumer.name))
        return outputs

    def to_device(self, array: Any, dtype: str = "float32") -> Any:
        if isinstance(array, Tensor):
            return array.to(getattr(torch, dtype))
        return torch.from_numpy(np.array(array, dtype, order="C"))

    def take(self, buffer: Any, index: Array, axis: int = 0) -> Any:
        return buffer.index_select(axis, self.to_device(index, "int32"))

    def _execute(self, name: str, call: GraphCall) -> None:
        raise TypeError("traced graphs have no buffers; call run")


class CameraGraph(nn.Module):
    """Takes (rows, columns, bands) raw counts in float32, and returns them clean."""

    def __init__(self, camera: Camera, network: FIDNet, row_count: int, fp16: bool) -> None:
        super().__init__()
        self.network, self._camera = rewrite(network, fp16), camera
        height = round_up(row_count, network.info.size_multiple)
        self._tiling = Tiling(network.info).fit_to_side(height)

    def forward(self, raw: Tensor) -> Tensor:
        engine, (row_count, column_count, _) = TracedGraphs(), raw.shape
        values: Any = raw.mT
        if calibration := self._camera.calibration:
            if counts := calibration.full_scale_counts:
                values = mark_full_scale(values, counts)
            values = calibration.apply(engine, values, np.full(row_count, calibration.saturation))
        padding = [round_to_cells(size) - size for size in (column_count, row_count)]
        values = functional.pad(values, (0, padding[0], 0, 0, 0, padding[1]), value=math.inf)
        is_valid, parameters = values.abs() < math.inf, self._camera.parameters
        bounds: Any = [
            torch.where(is_valid, values, math.inf).amin((0, 2)),
            torch.where(is_valid, values, -math.inf).amax((0, 2)),
        ]
        pixel_mask: Any = is_valid.float().amax(1, True)
        shape = row_count, column_count
        rows = InputRows(values, shape, parameters.normalization, pixel_mask, *bounds)
        sequence = PipelineSequence(engine, self.network, self._tiling)
        output = sequence.apply_parameters(rows, parameters).output
        return torch.as_tensor(output[:row_count, :, :column_count]).mT


def mark_full_scale(counts: Tensor, full_scale_counts: list[int]) -> Tensor:
    """Return infinity at each row's highest count, if a converter's range ends there."""
    tops = torch.where(counts < math.inf, counts, 0).amax((1, 2), keepdim=True)
    distances = (tops - torch.tensor(full_scale_counts, dtype=counts.dtype)).abs()
    is_full_scale = distances.amin(2, keepdim=True) < 0.5
    return torch.where(is_full_scale & (tops - 0.5 < counts), math.inf, counts)


def export_camera(camera: Camera, network: FIDNet, path: Path, row_count: int, fp16: bool) -> None:
    """Write the graph if ONNX Runtime agrees with PyTorch in FP32."""
    if network.info.domain != "components":
        raise InputError("a camera file needs a network of components; drop --ckpt")
    row, row_sigma, sigma = simulate_row(camera)
    raw = torch.from_numpy(create_probe_input(row, row_sigma, row_count))
    with torch.no_grad():
        expected = CameraGraph(camera, network, row_count, False)(raw).numpy()
    expected_outputs = map(select_probe_samples, (expected, np.broadcast_to(sigma, expected.shape)))
    probe = CameraProbe(row, row_sigma, *expected_outputs)
    graph = to_onnx(
        CameraGraph(camera, network, row_count, fp16).eval(),
        {CAMERA_INPUT_NAME: raw},
        [CAMERA_OUTPUT_NAME],
    )
    metadata = probe.to_metadata() | describe_camera(camera, row_count).to_metadata()
    onnx.helper.set_model_props(graph, metadata)
    content = graph.SerializeToString()
    [actual] = open_cpu_session(content).run(None, {CAMERA_INPUT_NAME: raw.numpy()})
    if not (parity := probe.measure_parity(actual)) >= MIN_PARITY_DB:
        difference = 10 ** (-parity / 20)
        raise ModelError(f"the graph differs from PyTorch by {difference:.2f} sigmas; drop --fp16")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def simulate_row(camera: Camera) -> tuple[Array, Array, Array]:
    """Return a row of raw counts of the camera's own materials, and each band's noise.

    The noise is given in counts, and in the output's unit.
    """
    subspace, normalization = camera.parameters.subspace, camera.parameters.normalization
    noise, (column_count, band_count) = camera.parameters.noise, camera.frame_shape
    patches = np.random.RandomState(0).normal(size=(column_count, len(subspace.variances)))
    components = patches.repeat(8, axis=0)[:column_count] * np.sqrt(
        (subspace.variances - 1).clip(0)
    )
    normalized, sigma = np.zeros(camera.frame_shape), np.zeros(band_count)
    normalized[:, normalization.active] = subspace.mean + noise.color_spectra(
        components / 2 @ subspace.basis.T
    )
    sigma[normalization.active] = noise.sigma * normalization.scale[normalization.active]
    row, row_sigma = normalized * normalization.scale + normalization.center, sigma
    if calibration := camera.calibration:
        responses = np.nan_to_num(1 / calibration.gain.T)
        row, row_sigma = row * responses + calibration.dark.T, sigma * np.median(responses, axis=0)
    return row.astype("f4"), row_sigma.astype("f4"), sigma
