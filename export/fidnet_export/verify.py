"""The checks that a model file passes before it is written."""

import numpy as np
import onnx

from fidnet.pipeline.spatial import MAX_NETWORK_INPUT
from fidnet_export.exact_arithmetic import compute_all_tensors, find_first_non_finite
from fidnet_runtime import ModelError, ModelInfo
from fidnet_runtime.export_api import OUTPUT_NAME, UNIT_LIMIT, ModelFile, open_unchecked
from fidnet_runtime.training_api import Array

REQUIRED_PARITY = {"fp32": 80.0, "fp16": 50.0, "int8": 35.0}


def create_extreme_tiles(info: ModelInfo, shape: tuple[int, ...]) -> dict[str, Array]:
    """Return tiles with the most extreme values that the model's pipeline can give it."""
    limit = UNIT_LIMIT if info.domain == "bands" else MAX_NETWORK_INPUT
    signs = np.random.RandomState(0).choice([-1, 1], shape)
    tiles = {"zero": 0, "flat": 0.5, "bright": limit, "dark": -limit, "harsh": limit * signs}
    return {name: np.full(shape, level, np.float32) for name, level in tiles.items()}


def verify_model(model: ModelFile) -> float:
    """Return the parity with PyTorch in dB: the lower of ONNX Runtime's and exact arithmetic's."""
    graph = onnx.load_from_string(model.content)
    probe = model.probe
    precision = model.info.precision
    remedy = (
        "check the checkpoint's weights" if precision == "fp32" else f"export without --{precision}"
    )
    for name, tile in create_extreme_tiles(model.info, probe.noisy.shape).items():
        if tensor := find_first_non_finite(compute_all_tensors(graph, tile)):
            raise ModelError(f"the tensor {tensor} overflows on a {name} tile; {remedy}")

    outputs = [
        compute_all_tensors(graph, probe.noisy)[OUTPUT_NAME][0],
        *open_unchecked(model, "onnxruntime").run(probe.noisy[None]),
    ]
    parity = float(np.min([probe.measure_parity(output) for output in outputs]))
    if not parity >= REQUIRED_PARITY[precision]:  # NaN must fail too
        raise ModelError(
            f"the {precision} graph matches PyTorch to only {parity:.1f} dB, "
            f"short of {REQUIRED_PARITY[precision]:.0f}; {remedy}"
        )
    return parity
