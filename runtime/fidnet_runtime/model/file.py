"""The exported model: an ONNX graph whose metadata says how to run and check it."""

import base64
import hashlib
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from fidnet_runtime.core.arrays import Float32Array
from fidnet_runtime.core.errors import ModelError
from fidnet_runtime.model.engine_file import ENGINE_SUFFIXES, EngineTarget, read_engine_description

FORMAT_VERSION = 3
DEFAULT_MODEL = Path(__file__).parents[1] / "bundled" / "default.onnx"
INPUT_NAME, OUTPUT_NAME = "noisy", "denoised"
CAMERA_VERSION_KEY = "fidnet.camera_graph_version"
_REMEDY = "make one with fidnet-export --ckpt CHECKPOINT"
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
_MAX_FILE_BYTES = 2**31  # protobuf's limit

Precision = Literal["fp32", "fp16", "int8"]
Domain = Literal["bands", "components"]


@dataclass(frozen=True)
class ModelInfo:
    """What the runtime must know of a network.

    Attributes:
        size_multiple: rows and columns of a tile must be multiples of this.
        training_tile: the side of the patches that it was trained on.
        band_reach: how many bands away an output band can still be influenced.
        widest_channels: values per input sample in its largest tensor.
        precision: the arithmetic written into the graph.
        domain: whether it denoises a cube's bands, or the spectral stage's components.
        training_bands: the bands or components in each patch that it was trained on.
        folded: it takes exactly that many, as channels. Zeros stand for missing ones.
    """

    size_multiple: int
    training_tile: int
    band_reach: int
    widest_channels: int
    precision: Precision = "fp32"
    domain: Domain = "bands"
    training_bands: int = 31
    folded: bool = False

    @property
    def probe_shape(self) -> tuple[int, int, int]:
        """A folded network's default tile, so that the self-check compiles no further shape.

        Other networks depend on phases, which the residue of PyTorch's FFT flips unless the sides
        are powers of two.
        """
        side = -(-self.training_tile // self.size_multiple) * self.size_multiple
        return (self.training_bands, side, side) if self.folded else (6, 16, 32)


@dataclass(frozen=True)
class Probe:
    """A small noisy (bands, rows, columns) tile, and PyTorch's FP32 output for it."""

    noisy: Float32Array
    expected_output: Float32Array

    def measure_parity(self, output: Float32Array) -> float:
        """Return the PSNR in dB, with a peak of 1, of `output` against `expected_output`."""
        with np.errstate(divide="ignore"):
            return float(
                -10 * np.log10(np.mean((output - self.expected_output) ** 2, dtype=np.float64))
            )


@dataclass(frozen=True)
class ModelFile:
    """`content` is an ONNX graph or, with an `engine_target`, a serialized TensorRT engine."""

    content: bytes
    info: ModelInfo
    probe: Probe
    engine_target: EngineTarget | None = None

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @classmethod
    def read(cls, path: Path) -> "ModelFile":
        return cls.parse(read_model_content(path), path)

    @classmethod
    def parse(cls, content: bytes, path: Path) -> "ModelFile":
        with parse_metadata(content, path) as (metadata, engine_target):
            if CAMERA_VERSION_KEY in metadata:
                raise ModelError(
                    f"{path} is a camera's whole job, for other programs; give its camera file "
                    "to `camera` instead"
                )
            if "fidnet.format_version" not in metadata:
                raise ModelError(f"{path} has no FIDNet metadata; {_REMEDY}")
            version = int(metadata["fidnet.format_version"])
            if version > FORMAT_VERSION:
                raise ModelError(
                    f"{path} has model format {version}, but this release reads up to "
                    f"{FORMAT_VERSION}; upgrade fidnet"
                )
            info = ModelInfo(**json.loads(metadata["fidnet.info"]))
            probe = Probe(
                decode_array(metadata["fidnet.probe_noisy"]),
                decode_array(metadata["fidnet.probe_answer"]),
            )
            if not engine_target:
                from fidnet_runtime.model.onnx_message import embed_external_data

                content = embed_external_data(content, path.parent)
        return cls(content, info, probe, engine_target)


def read_model_content(path: Path) -> bytes:
    if not path.is_file():
        raise ModelError(f"there is no model file at {path}; check the path, or {_REMEDY}")
    with path.open("rb") as file:
        is_archive = file.read(4) == b"PK\x03\x04" and path.suffix != ".npz"  # as torch.save writes
    if is_archive or path.suffix.lower() in _CHECKPOINT_SUFFIXES:
        raise ModelError(f"{path} is a checkpoint; convert it with fidnet-export --ckpt {path}")
    if path.stat().st_size >= _MAX_FILE_BYTES:
        raise ModelError(f"{path} is too large to be an ONNX model; {_REMEDY}")
    return path.read_bytes()


@contextmanager
def parse_metadata(
    content: bytes, path: Path
) -> Iterator[tuple[dict[str, str], EngineTarget | None]]:
    """Yield the metadata of an ONNX or engine file, and the target of an engine.

    A failure to decode them in the block raises ModelError.
    """
    # Imported here because training needs ModelInfo on machines that have no protobuf.
    from google.protobuf.message import DecodeError

    from fidnet_runtime.model.onnx_message import read_metadata

    try:
        if path.suffix in ENGINE_SUFFIXES or content[1:4] == b"trt":  # its magic tag
            yield read_engine_description(path, content)
        else:
            yield read_metadata(content), None
    except (DecodeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"{path} is cut off, damaged or not an ONNX model; copy it again, or {_REMEDY}"
        ) from error


def to_metadata(info: ModelInfo, probe: Probe) -> dict[str, str]:
    return {
        "fidnet.format_version": str(FORMAT_VERSION),
        "fidnet.info": json.dumps(asdict(info)),
        "fidnet.probe_noisy": encode_array(probe.noisy),
        "fidnet.probe_answer": encode_array(probe.expected_output),
    }


def encode_array(values: Float32Array) -> str:
    buffer = io.BytesIO()
    np.save(buffer, values)
    return base64.b64encode(buffer.getvalue()).decode()


def decode_array(text: str) -> Float32Array:
    values: Float32Array = np.load(io.BytesIO(base64.b64decode(text)))
    return values
