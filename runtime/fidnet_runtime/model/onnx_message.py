"""The few ONNX fields that the runtime touches, so that it does not need the onnx package.

Field numbers are those of onnx.proto. Protobuf carries every other field through unchanged.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message_factory

from fidnet_runtime.core.errors import ModelError

_FLOAT, _UINT8, _FLOAT16 = 1, 2, 10  # TensorProto.DataType
_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"int": _Field.TYPE_INT64, "bytes": _Field.TYPE_BYTES}
_SCHEMA = {
    "Model": [("graph", 7, "Graph"), ("metadata_props", 14, "*Entry")],
    "Entry": [("key", 1, "bytes"), ("value", 2, "bytes")],
    "Graph": [("node", 1, "*Node"), ("initializer", 5, "*Tensor"), ("value_info", 13, "*bytes")],
    "Node": [("input", 1, "*bytes"), ("op_type", 4, "bytes"), ("attribute", 5, "*Attribute")],
    "Attribute": [("name", 1, "bytes"), ("i", 3, "int")],
    "Tensor": [
        ("data_type", 2, "int"),
        ("int32_data", 5, "*int"),
        ("name", 8, "bytes"),
        ("raw_data", 9, "bytes"),
        ("external_data", 13, "*Entry"),
        ("data_location", 14, "int"),
    ],
}


@cache
def _create_model_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="fidnet_onnx.proto")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, number, declared in fields:
            type_name = declared.removeprefix("*")
            label = _Field.LABEL_OPTIONAL if type_name == declared else _Field.LABEL_REPEATED
            field = message.field.add(name=name, number=number, label=label)
            field.type = _SCALARS.get(type_name, _Field.TYPE_MESSAGE)
            if type_name not in _SCALARS:
                field.type_name = type_name
    return message_factory.GetMessages([file])["Model"]


def read_metadata(content: bytes) -> dict[str, str]:
    entries = _create_model_class().FromString(content).metadata_props
    return {entry.key.decode(): entry.value.decode() for entry in entries}


def embed_external_data(content: bytes, directory: Path) -> bytes:
    """Return the model with the weights that it keeps in other files of `directory`."""
    model = _create_model_class().FromString(content)
    tensors = [tensor for tensor in model.graph.initializer if tensor.external_data]
    for tensor in tensors:
        fields = {entry.key.decode(): entry.value.decode() for entry in tensor.external_data}
        location = Path(fields["location"])
        if location.is_absolute() or ".." in location.parts or not (directory / location).is_file():
            raise ModelError(
                f"the model's weights are in {location}, which is no file in {directory}; "
                "copy it there"
            )
        with (directory / location).open("rb") as file:
            file.seek(int(fields.get("offset", 0)))
            tensor.raw_data = file.read(length := int(fields.get("length", -1)))
        if len(tensor.raw_data) < length:
            raise ModelError(f"{directory / location} is cut off; copy it again")
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return bytes(model.SerializeToString()) if tensors else content


def convert_for_cpu(content: bytes) -> bytes:
    """Return the same graph in the types that a CPU has.

    It would only emulate FP16. OpenVINO gets signed INT8 activations wrong on AVX2, so they
    become unsigned ones around 128, which stand for the same numbers.
    """
    model = _create_model_class().FromString(content)
    zero_points = {node.input[2] for node in model.graph.node if node.op_type == b"QuantizeLinear"}
    for tensor in model.graph.initializer:
        if tensor.name in zero_points:
            tensor.ClearField("int32_data")
            tensor.data_type, tensor.raw_data = _UINT8, bytes([128])
        if tensor.data_type == _FLOAT16:
            tensor.data_type = _FLOAT
            tensor.raw_data = np.frombuffer(tensor.raw_data, "<f2").astype("<f4").tobytes()
    for node in model.graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name, attribute.i) == (b"Cast", b"to", _FLOAT16):
                attribute.i = _FLOAT
    model.graph.ClearField("value_info")
    return bytes(model.SerializeToString())
