"""What the export's rewrites gain on each CPU backend, over the plainest graph that exports."""

import copy
import importlib.util
from pathlib import Path

import click
import numpy as np
import onnx

import fidnet
from fidnet.network.fourier import FromPolar, ToPolar
from fidnet_export.graph import trace_network
from fidnet_export.probe import create_probe
from fidnet_export.rewrites import rewrite
from fidnet_export.rewrites.dft import MatrixFromPolar, MatrixToPolar
from fidnet_export.rewrites.replace import replace_layers
from fidnet_runtime.backends import open_backend
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.model.file import ModelFile, to_metadata
from measuring import describe_processor, format_target, measure_wall_seconds

TARGET_FOR_ONNX_RUNTIME = 2.0
_TILES = 8


@click.command(cls=Command)
@click.option("--ckpt", "checkpoint", type=PATH, default="default")
def main(checkpoint: Path) -> None:
    network = fidnet.load_checkpoint(checkpoint)
    info, plain = network.info, copy.deepcopy(network)
    replace_layers(plain, ToPolar, lambda _: MatrixToPolar())
    replace_layers(plain, FromPolar, lambda _: MatrixFromPolar())
    models = []
    for graph in (
        trace_network(plain.requires_grad_(False), info),
        trace_network(rewrite(network), info),
    ):
        onnx.helper.set_model_props(graph, to_metadata(info, create_probe(network)))
        models.append(ModelFile.parse(graph.SerializeToString(), Path("graph.onnx")))
    shape = (_TILES, info.training_bands, info.training_tile, info.training_tile)
    tiles = np.random.default_rng(0).random(shape, np.float32)

    def measure_seconds(model: ModelFile, name: str) -> float:
        backend = open_backend(model, name)
        return min(measure_wall_seconds(lambda: backend.run(tiles)) for _ in range(4)) / _TILES

    print(f"Measured on {describe_processor()}")
    for name in filter(importlib.util.find_spec, ("openvino", "onnxruntime")):
        before, after = (measure_seconds(model, name) for model in models)
        print(
            f"{name}: {1000 * before:.1f} ms a tile with only the DFT rewritten, "
            f"{1000 * after:.1f} with all"
        )
    gain = before / after
    print(
        format_target(
            f"{gain:.2f} times, target {TARGET_FOR_ONNX_RUNTIME}", gain >= TARGET_FOR_ONNX_RUNTIME
        )
    )


if __name__ == "__main__":
    main()
