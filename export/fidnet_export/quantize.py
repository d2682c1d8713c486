"""INT8 for the UNet's convolutions, as Q/DQ nodes that TensorRT and OpenVINO both take."""

import io
import logging
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import onnx

from fidnet_runtime import Backend, Denoiser, InputError, ModelInfo, read_cube
from fidnet_runtime.export_api import INPUT_NAME, Tiling, create_pipeline, open_cube
from fidnet_runtime.training_api import Domain, Float32Array

# Over all calibration tiles. Percentiles hold every activation of them all.
_MAX_SAMPLE_COUNTS: dict[Domain, int] = {"bands": 1_500_000, "components": 250_000}
_MAX_BAND_COUNT = 16  # of a tile: calibration holds every activation of it at once
_RANK_OF_3D_KERNELS = 5
_FOLDED_BLOCKS = (".first.weight", ".second.weight")
_KEPT_PERCENT = 99.7


class _TileRecorder(Backend):
    """Records the tiles that the runtime passes to the network."""

    description = "calibration"

    def __init__(self, info: ModelInfo) -> None:
        self.info = info
        self.tiles: list[Float32Array] = []

    def _run(self, tiles: Float32Array) -> Float32Array:
        self.tiles += list(tiles.copy())
        return tiles.copy()


def collect_calibration_tiles(cubes: Sequence[Path], info: ModelInfo) -> list[Float32Array]:
    """Return equally many tiles from the middle section of each noisy cube."""
    chosen, rng = [], np.random.RandomState(0)
    for path in cubes:
        recorder = _TileRecorder(info)
        with open_cube(path) as source:
            bands, rows, columns = source.shape
            height = create_pipeline(Tiling(info)).sections.choose_height(bands, columns)
        middle = slice(max(0, (rows - height) // 2), (rows + height + 1) // 2)
        Denoiser(recorder)(read_cube(path, rows=middle).values)
        remaining_count = _MAX_SAMPLE_COUNTS[info.domain] // len(cubes)
        for index in rng.permutation(len(recorder.tiles)):
            tile = recorder.tiles[index]
            depth = len(tile) if info.folded else min(len(tile), _MAX_BAND_COUNT)
            first = rng.randint(len(tile) - depth + 1)
            chosen.append(tile[first : first + depth])
            if (remaining_count := remaining_count - chosen[-1].size) <= 0:
                break
    if not any(map(np.ptp, chosen)):
        raise InputError("the cubes to calibrate on are blank; give real, noisy ones")
    return chosen


def quantize_model(
    model: onnx.ModelProto, tiles: Sequence[Float32Array], domain: Domain
) -> onnx.ModelProto:
    """Symmetric, with the biases left in FP32: TensorRT takes nothing else."""
    from onnxruntime import quantization

    class Tiles(quantization.CalibrationDataReader):  # type: ignore[misc]
        def __init__(self) -> None:
            self._feeds = ({INPUT_NAME: tile[None]} for tile in tiles)

        def get_next(self) -> dict[str, Float32Array] | None:
            return next(self._feeds, None)

    ranks = {weight.name: len(weight.dims) for weight in model.graph.initializer}
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    options: dict[str, object] = {
        "ActivationSymmetric": True,
        "QuantizeBias": False,
        "OpTypesToExcludeOutputQuantization": ["Conv"],
    }
    method = quantization.CalibrationMethod.MinMax
    if domain == "components":
        # Rare edges of thousands of sigmas would otherwise make the steps coarser than the noise.
        method = quantization.CalibrationMethod.Percentile
        options["CalibPercentile"] = _KEPT_PERCENT
        common = tuple(map(slice, np.min([tile.shape for tile in tiles], axis=0)))
        tiles = [tile[common] for tile in tiles]  # that method stacks them
    # The quantiser prints its progress.
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        source, target = Path(directory, "fp32.onnx"), Path(directory, "int8.onnx")
        onnx.save(model, source)
        logging.disable(logging.WARNING)  # it advises steps that the rewrites have already taken
        try:
            quantization.quantize_static(
                source,
                target,
                Tiles(),
                op_types_to_quantize=["Conv"],
                nodes_to_quantize=[
                    node.name
                    for node in convolutions
                    if ranks.get(node.input[1]) == _RANK_OF_3D_KERNELS
                    or node.input[1].endswith(_FOLDED_BLOCKS)
                ],
                calibrate_method=method,
                per_channel=True,
                # Processors without VNNI overflow on sums of products of two full bytes.
                reduce_range=True,
                extra_options=options,
            )
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(target)
