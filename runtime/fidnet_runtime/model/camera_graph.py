"""The exported graph of a camera's whole job, and the probe by which an engine is checked."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.errors import BackendError, ModelError
from fidnet_runtime.model.contract import CONTRACT_KEY
from fidnet_runtime.model.engine_file import EngineTarget
from fidnet_runtime.model.file import (
    CAMERA_VERSION_KEY,
    ModelFile,
    decode_array,
    encode_array,
    parse_metadata,
    read_model_content,
)

FORMAT_VERSION = 2
PROBE_KEYS = {  # the stored key of each field of `CameraProbe`
    "row": "fidnet.probe_row",
    "row_sigma": "fidnet.probe_row_sigma",
    "expected_output": "fidnet.probe_answer",
    "output_sigma": "fidnet.probe_answer_sigma",
}
CAMERA_INPUT_NAME, CAMERA_OUTPUT_NAME = "raw", "clean"
MIN_PARITY_DB = 26.0  # an RMS difference of 0.05 of the noise
PROBE_SAMPLE_COUNT = 20_000


def create_probe_input(row: Array, row_sigma: Array, row_count: int) -> Array:
    """Return (rows, columns, bands) counts: `row` with seeded noise of `row_sigma`."""
    noise = np.random.RandomState(0).standard_normal((row_count, *row.shape))  # a frozen stream
    return np.asarray(row + row_sigma * noise, np.float32)


def select_probe_samples(block: Array) -> Array:
    index = np.random.RandomState(0).randint(block.size, size=PROBE_SAMPLE_COUNT)
    return np.asarray(block[np.unravel_index(index, block.shape)], np.float32)


@dataclass(frozen=True)
class CameraProbe:
    """The arguments of `create_probe_input`, and samples of PyTorch's output and of its noise."""

    row: Array
    row_sigma: Array
    expected_output: Array
    output_sigma: Array

    def measure_parity(self, output: Array) -> float:
        """Return the noise over the RMS difference from `expected_output`, in dB."""
        is_compared = np.isfinite(self.expected_output) & (self.output_sigma > 0)
        errors = select_probe_samples(output)[is_compared] - self.expected_output[is_compared]
        return float(
            -10 * np.log10(np.mean((errors / self.output_sigma[is_compared]) ** 2) + 1e-20)
        )

    def to_metadata(self) -> dict[str, str]:
        arrays = {key: encode_array(getattr(self, name)) for name, key in PROBE_KEYS.items()}
        return arrays | {CAMERA_VERSION_KEY: str(FORMAT_VERSION)}


@dataclass(frozen=True)
class CameraGraphFile:
    """`shape` is that of its input and its output: rows, columns and bands."""

    content: bytes
    shape: tuple[int, ...]
    probe: CameraProbe
    engine_target: EngineTarget | None = None

    def create_input(self) -> Array:
        return create_probe_input(self.probe.row, self.probe.row_sigma, self.shape[0])

    def check_output(self, output: Array, description: str) -> float:
        """Return the parity of an engine's output for `create_input`, if it is high enough."""
        if not (parity := self.probe.measure_parity(output)) >= MIN_PARITY_DB:
            raise BackendError(
                f"{description} failed its self-check, at {parity:.0f} dB of the "
                f"{MIN_PARITY_DB:.0f} needed; export the camera again without --fp16"
            )
        return parity


ExportedFile = ModelFile | CameraGraphFile


def read_exported_file(path: Path) -> ExportedFile:
    """Return either kind of file that fidnet-export writes."""
    content = read_model_content(path)
    with parse_metadata(content, path) as (metadata, engine_target):
        if CAMERA_VERSION_KEY not in metadata:
            return ModelFile.parse(content, path)
        if (version := int(metadata[CAMERA_VERSION_KEY])) != FORMAT_VERSION:
            remedy = "upgrade fidnet" if version > FORMAT_VERSION else "export the camera again"
            raise ModelError(f"{path} has graph format {version}, not {FORMAT_VERSION}; {remedy}")
        arrays = {name: decode_array(metadata[key]) for name, key in PROBE_KEYS.items()}
        shape = tuple(json.loads(metadata[CONTRACT_KEY])["input"]["shape"])
    return CameraGraphFile(content, shape, CameraProbe(**arrays), engine_target)
