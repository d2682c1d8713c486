"""All per-sample work of the default pipeline, with its estimated parameters as inputs.

No shape or branch depends on the data. `fidnet_runtime.model.graphs` declares each module's
tensors, and `make graphs` exports them to the ONNX files that the runtime bundles.
"""

from torch import nn

from fidnet.pipeline.annotate import EstimateErrors, FlagSamples, MeasureActivity
from fidnet.pipeline.context import MergeNoise, PoolPixels
from fidnet.pipeline.normalize import (
    Calibrate,
    Denormalize,
    Destripe,
    MaskStuckValues,
    MixBands,
    Normalize,
)
from fidnet.pipeline.repair import Repair
from fidnet.pipeline.spatial import DecodeTiles, EncodeTiles
from fidnet.pipeline.statistics import CountMaxima, SumCells, SumLines
from fidnet.pipeline.subspace import Decode, DetectSignal, Encode, JoinTiles

MODULES: dict[str, nn.Module] = {
    "calibrate": Calibrate(),
    "count_maxima": CountMaxima(),
    "mask_stuck_values": MaskStuckValues(),
    "normalize": Normalize(),
    "repair": Repair(),
    "destripe": Destripe(),
    "mix_bands": MixBands(),
    "sum_lines": SumLines(),
    "sum_cells": SumCells(),
    "encode": Encode(),
    "encode_tiles": EncodeTiles(),
    "decode_tiles": DecodeTiles(),
    "pool_pixels": PoolPixels(),
    "merge_noise": MergeNoise(),
    "join_tiles": JoinTiles(),
    "detect_signal": DetectSignal(),
    "decode": Decode(),
    "measure_activity": MeasureActivity(),
    "flag_samples": FlagSamples(),
    "estimate_errors": EstimateErrors(),
    "denormalize": Denormalize(),
}
