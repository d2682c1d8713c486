"""The operators and attributes that our graphs may use, all of which TensorRT 10.3 parses.

It is the oldest release that we support, in JetPack 6. TensorRT for RTX accepts more, so a build
does not show this. Check docs/operators.md of onnx/onnx-tensorrt before adding an entry.
"""

import onnx

ANY = None
_REDUCTION = {"keepdims": ANY, "noop_with_empty_axes": 0}
_WITHOUT_ATTRIBUTES = """Abs Add And Clip Cos Div Equal Expand Greater Less Log MatMul Max Min Mul
Neg Not Or Pow Range Reciprocal Relu Round Sigmoid Sign Sin Slice Sqrt Squeeze Sub Unsqueeze
Where"""
# For each attribute, the only value that is allowed, or ANY.
ATTRIBUTES = {name: {} for name in _WITHOUT_ATTRIBUTES.split()} | {
    "Cast": {"to": ANY},
    "Concat": {"axis": ANY},
    "Conv": dict.fromkeys(["auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"]),
    "DepthToSpace": {"blocksize": ANY, "mode": ANY},
    "Gather": {"axis": ANY},
    "LeakyRelu": {"alpha": ANY},
    "Mod": {"fmod": 0},
    "Pad": {"mode": b"constant"},
    "ReduceMax": _REDUCTION,
    "ReduceMean": _REDUCTION,
    "ReduceMin": _REDUCTION,
    "ReduceSum": _REDUCTION,
    "Reshape": {"allowzero": ANY},
    "Resize": {
        "antialias": 0,
        "coordinate_transformation_mode": b"asymmetric",
        "cubic_coeff_a": ANY,
        "exclude_outside": 0,
        "extrapolation_value": 0.0,
        "keep_aspect_ratio_policy": b"stretch",
        "mode": b"nearest",
        "nearest_mode": b"floor",
    },
    "Shape": {"start": ANY, "end": ANY},
    "Softmax": {"axis": ANY},
    "Split": {"axis": ANY, "num_outputs": ANY},
    "Transpose": {"perm": ANY},
}


def find_unsupported_nodes(model):
    """Return the operators, or operators and attributes, of `model` that the table lacks."""
    unsupported = {node.op_type for node in model.graph.node if node.op_type not in ATTRIBUTES}
    for node in model.graph.node:
        for attribute in node.attribute:
            allowed = ATTRIBUTES.get(node.op_type, {}).get(attribute.name, "nothing")
            if allowed not in (ANY, onnx.helper.get_attribute_value(attribute)):
                unsupported.add(f"{node.op_type}.{attribute.name}")
    return sorted(unsupported)
