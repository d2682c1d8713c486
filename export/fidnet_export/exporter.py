"""From a network to a checked model file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from fidnet.network import FIDNet
from fidnet_export.contracts import describe_network
from fidnet_export.graph import trace_network
from fidnet_export.probe import create_probe
from fidnet_export.quantize import collect_calibration_tiles, quantize_model
from fidnet_export.rewrites import rewrite
from fidnet_export.verify import verify_model
from fidnet_runtime.export_api import ModelFile, to_metadata
from fidnet_runtime.training_api import write_atomically


def export_model(
    network: FIDNet, path: Path, fp16: bool = False, calibration: Sequence[Path] = ()
) -> float:
    """Write the model file if it passes its checks, and return its parity with PyTorch in dB.

    With noisy cubes for `calibration`, the model is INT8.
    """
    tiles = collect_calibration_tiles(calibration, network.info) if calibration else []
    graph = trace_network(rewrite(network, fp16), network.info)
    info = replace(network.info, precision="fp16" if fp16 else "fp32")
    if tiles:
        graph, info = quantize_model(graph, tiles, info.domain), replace(info, precision="int8")
    metadata = to_metadata(info, create_probe(network)) | describe_network(info).to_metadata()
    onnx.helper.set_model_props(graph, metadata)
    model = ModelFile.parse(graph.SerializeToString(), path)
    parity = verify_model(model)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(model.content)
    return parity
