"""A plain TensorRT engine file, and the JSON file beside it that describes it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from fidnet_runtime.core.atomic import PendingOutputs
from fidnet_runtime.core.errors import BackendError, ModelError

ENGINE_SUFFIXES = (".engine", ".plan")
FORMAT_VERSION, VERSION_KEY = 1, "fidnet_engine_version"
_REMEDY = "run fidnet build --model FILE.onnx -o FILE.engine on this machine"


@dataclass(frozen=True)
class EngineTarget:
    """What an engine was built for. The field names are keys of the JSON file.

    Attributes:
        library: the Python module that loads it, "tensorrt" or "tensorrt_rtx".
        maximum_shape: that of its input.
    """

    library: str
    version: str
    device_name: str
    compute_capabilities: Sequence[str]
    maximum_shape: Sequence[int]

    def __str__(self) -> str:
        capabilities = ", ".join(self.compute_capabilities)
        return (
            f"{self.library} {self.version} on {self.device_name} "
            f"(compute capability {capabilities})"
        )

    def check_compatibility(self, version: str, capability: str) -> None:
        """Raise BackendError unless this TensorRT version and GPU can load the engine."""
        if version != self.version or capability not in self.compute_capabilities:
            raise BackendError(
                f"the engine was built for {self}, but this machine has version {version} and "
                f"compute capability {capability}; {_REMEDY}"
            )


def get_description_path(engine_path: Path) -> Path:
    return engine_path.with_name(f"{engine_path.name}.json")


def write_engine_files(
    path: Path, serialized: bytes, target: EngineTarget, metadata: Mapping[str, str]
) -> None:
    """Write an engine and its description. `metadata` are those of its ONNX file."""
    description = {
        VERSION_KEY: FORMAT_VERSION,
        "sha256": hashlib.sha256(serialized).hexdigest(),
        "target": asdict(target),
        "metadata": metadata,
    }
    with (
        PendingOutputs() as outputs,
        outputs.stage([path, get_description_path(path)]) as temporary_paths,
    ):
        temporary_paths[0].write_bytes(serialized)
        temporary_paths[1].write_text(json.dumps(description, indent=1))


def read_engine_description(path: Path, serialized: bytes) -> tuple[dict[str, str], EngineTarget]:
    """Return the ONNX metadata and the target of the engine that was read from `path`."""
    description_path = get_description_path(path)
    if not description_path.is_file():
        raise ModelError(
            f"{path} is a TensorRT engine without its contract, {description_path.name}; copy "
            f"that too, or {_REMEDY}"
        )
    try:
        description = json.loads(description_path.read_bytes())
        if description[VERSION_KEY] > FORMAT_VERSION:
            raise ModelError(f"{description_path} is from a later release; upgrade fidnet")
        if description["sha256"] != hashlib.sha256(serialized).hexdigest():
            raise ModelError(
                f"{path} is damaged, or is not the engine that {description_path.name} describes; "
                "copy both again"
            )
        return dict(description["metadata"]), EngineTarget(**description["target"])
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{description_path} is cut off or damaged; copy it again") from error
