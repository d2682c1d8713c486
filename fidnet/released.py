"""Reads the weights that the paper's authors released, which name every layer differently."""

import re
from collections.abc import Mapping

from torch import Tensor

PREFIX = "fourierNet."

# Their file holds these parameters, but their code never applies them.
_UNUSED = re.compile(r"_fuse_1\.0\.norm\.")

# Applied in order, each to the result of the one before.
_RENAMES = (
    (r"^up\.", "stem."),
    (r"^enc\.enc\.0\.conv\.", "spatial_first."),
    (r"^enc\.enc\.1\.conv\.", "spatial_second."),
    (r"^enc_fre\.enc\.", "fourier."),
    (r"\.fpre\.", ".mix."),
    (r"\.amp_fuse_1\.0\.conv\.", ".filter.amplitude."),
    (r"\.pha_fuse_1\.0\.conv\.", ".filter.phase."),
    (r"\.down\.", ".out."),
    (r"\.att1\.", ".into_spatial."),
    (r"\.att2\.", ".into_fourier."),
    (r"\.temperature$", ".affinity.temperature"),
    (r"\.q\.", ".query.expand."),
    (r"\.kv\.", ".key_value.expand."),
    (r"\.q_dwconv\.", ".query."),
    (r"\.kv_dwconv\.", ".key_value."),
    (r"(query|key_value)\.conv0\.", r"\1.near."),
    (r"(query|key_value)\.conv_spatial\.", r"\1.far."),
    (r"(query|key_value)\.conv1\.", r"\1.mix."),
    (r"\.(project_out|conv_1x1|outc\.conv)\.", ".out."),
    (r"^hid\.net\.main\.", "evolution.unet."),
    (r"^hid\.net\.", "evolution."),
    (r"\.inc\.0\.conv\.0\.", ".encode_full.0."),
    (r"\.inc\.1\.conv\.0\.", ".encode_full.2."),
    (r"\.down1\.", ".encode_half.0."),
    (r"\.conv1\.0\.conv\.0\.", ".encode_half.1."),
    (r"\.conv1\.1\.", ".encode_half.3."),
    (r"\.down2\.", ".encode_quarter.0."),
    (r"\.conv2\.0\.conv\.0\.", ".encode_quarter.1."),
    (r"\.conv2\.1\.", ".encode_quarter.3."),
    (r"\.up1\.up\.", ".up_to_half."),
    (r"\.conv3\.0\.", ".decode_half."),
    (r"\.up2\.up\.", ".up_to_full."),
    (r"\.conv4\.0\.", ".decode_full."),
    (r"\.dense_layers\.(\d)\.conv\.", r".layers.\1."),
    (r"^dec\.dec\.0\.conv\.", "restorer.first."),
    (r"^dec\.dec\.1\.conv\.", "restorer.second."),
    (r"^dec\.readout\.", "restorer.out."),
)


def rename_released(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_translate_key(key): value for key, value in weights.items() if not _UNUSED.search(key)}


def _translate_key(key: str) -> str:
    name = key.removeprefix(PREFIX)
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
