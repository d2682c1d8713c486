"""The one sequence of stages that files, streams and a camera's exported graph go through.

No stage needs to read a buffer, so the camera export can trace it with PyTorch. A fit runs the
first stages while it estimates their parameters, and then joins the sequence with their output.
"""

from dataclasses import dataclass

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine, Tensors
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.inference.observation import mask_stuck_values
from fidnet_runtime.inference.parameters import EncoderParameters, PipelineParameters
from fidnet_runtime.inference.reconstruction import Reconstruction, Reconstructor
from fidnet_runtime.inference.repair import Repair
from fidnet_runtime.inference.rows import EncodedRows, InputRows
from fidnet_runtime.inference.spatial import SpatialDenoiser
from fidnet_runtime.inference.stages import encode_rows
from fidnet_runtime.inference.tile_layout import map_nodata_pixels
from fidnet_runtime.tiling.tiles import Predictor, Tiling


@dataclass(frozen=True)
class PipelineSequence:
    """With `needs_flags`, a reconstruction holds every sample's flags."""

    engine: GraphEngine
    network: Predictor
    tiling: Tiling
    needs_flags: bool = False

    def apply_parameters(
        self, rows: InputRows, parameters: PipelineParameters, context: Array | None = None
    ) -> Reconstruction:
        """Run all stages. `context` holds the encoded rows before `rows`, in whole cells."""
        values, lines = (
            mask_stuck_values(self.engine, rows, parameters.stuck),
            parameters.get_lines(rows.shape[0]),
        )
        repaired = Repair(self.engine, rows, values, lines, parameters.outliers).run()
        encoded = encode_rows(
            self.engine, rows, repaired, parameters, self.tiling.info.training_bands
        )
        components = self.denoise_components(encoded, parameters, context)
        return self.reconstruct_rows(encoded, components, parameters)

    def denoise_components(
        self, rows: EncodedRows, parameters: EncoderParameters, context: Array | None = None
    ) -> Tensors:
        """Return the outputs of `join_tiles`."""
        encoded, shape, has_data = rows.encoded, rows.source.shape, rows.source.has_data
        if context is not None and has_data is not None:
            encoded, shape = np.concatenate([context, encoded]), (len(context) + shape[0], shape[1])
            has_data = np.vstack([to_host(context[..., -3]) > 0, has_data])  # the constant channel
        source_pixels = None
        if has_data is not None and has_data.any() and not has_data[: shape[0], : shape[1]].all():
            source_pixels = map_nodata_pixels(has_data)
        denoiser = SpatialDenoiser(
            self.engine, self.network, self.tiling, parameters.noise, parameters.subspace
        )
        return denoiser.denoise(
            encoded, rows.repaired.filled, rows.source.pixel_mask, shape, source_pixels
        )

    def reconstruct_rows(
        self, rows: EncodedRows, components: Tensors, parameters: PipelineParameters
    ) -> Reconstruction:
        return Reconstructor(self.engine, rows, components, parameters).reconstruct(
            self.needs_flags
        )
