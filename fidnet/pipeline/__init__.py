"""All per-sample work of the default pipeline, with its estimated parameters as inputs.

No shape or branch depends on the data. `fidnet_runtime.model.graphs` declares each module's
tensors, and `make graphs` exports them to the ONNX files that the runtime bundles.
"""

from torch import nn

from fidnet.pipeline.annotate import EstimateErrors
from fidnet.pipeline.calibrate import Calibrate
from fidnet.pipeline.restore import Restore
from fidnet.pipeline.spatial import DecodeTiles, EncodeTiles
from fidnet.pipeline.statistics import SumSamples
from fidnet.pipeline.subspace import DetectSignal, Encode, JoinTiles, Predict, Reconstruct

MODULES: dict[str, nn.Module] = {
    "calibrate": Calibrate(),
    "predict": Predict(),
    "encode": Encode(),
    "sum_samples": SumSamples(),
    "encode_tiles": EncodeTiles(),
    "decode_tiles": DecodeTiles(),
    "join_tiles": JoinTiles(),
    "detect_signal": DetectSignal(),
    "reconstruct": Reconstruct(),
    "restore": Restore(),
    "estimate_errors": EstimateErrors(),
}
