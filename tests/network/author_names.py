"""Renames weights as the paper's authors name them."""

import re

# Regular expression substitutions from this toolkit's parameter names to the authors', in order.
AUTHOR_NAME_SUBSTITUTIONS = {
    r"^stem": "up",
    r"^spatial_first": "enc.enc.0.conv",
    r"^spatial_second": "enc.enc.1.conv",
    r"^fourier\.(\d)\.mix": r"enc_fre.enc.\1.fpre",
    r"^fourier\.(\d)\.out": r"enc_fre.enc.\1.down",
    r"^fourier\.(\d)\.filter\.(amp|pha)[a-z]+": r"enc_fre.enc.\1.\2_fuse_1.0.conv",
    r"(into_\w+)\.out": r"\1.project_out",
    r"into_spatial": "att1",
    r"into_fourier": "att2",
    r"affinity\.": "",
    r"query\.expand": "q",
    r"key_value\.expand": "kv",
    r"query": "q_dwconv",
    r"key_value": "kv_dwconv",
    r"dwconv\.near": "dwconv.conv0",
    r"dwconv\.far": "dwconv.conv_spatial",
    r"dwconv\.mix": "dwconv.conv1",
    r"unet\.out": "unet.outc.conv",
    r"(unet\..+)\.out\.": r"\1.conv_1x1.",
    r"layers\.(\d)": r"dense_layers.\1.conv",
    r"encode_full\.0": "inc.0.conv.0",
    r"encode_full\.2": "inc.1.conv.0",
    r"encode_half": "encode1",
    r"encode_quarter": "encode2",
    r"encode(\d)\.0": r"down\1",
    r"encode(\d)\.1": r"conv\1.0.conv.0",
    r"encode(\d)\.3": r"conv\1.1",
    r"up_to_half": "up1.up",
    r"up_to_full": "up2.up",
    r"decode_half": "conv3.0",
    r"decode_full": "conv4.0",
    r"^evolution\.unet": "hid.net.main",
    r"^evolution": "hid.net",
    r"^restorer\.first": "dec.dec.0.conv",
    r"^restorer\.second": "dec.dec.1.conv",
    r"^restorer\.out": "dec.readout",
}


def to_author_names(weights):
    renamed = {}
    for name, weight in weights.items():
        key = name
        for pattern, replacement in AUTHOR_NAME_SUBSTITUTIONS.items():
            key = re.sub(pattern, replacement, key)
        renamed[f"fourierNet.{key}"] = weight
    return renamed
