"""Checkpoints: tensors and plain values only, so that opening one never runs code."""

import warnings
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from fidnet import released
from fidnet.config import NetworkConfig
from fidnet.network import FIDNet
from fidnet_runtime import ModelError
from fidnet_runtime.training_api import write_atomically

FORMAT_VERSION = 3
DEFAULT_CHECKPOINT = Path(__file__).with_name("bundled") / "default.pt"
_VERSION_KEY = "fidnet_format_version"
_REMEDY = "use a checkpoint saved by fidnet, or the authors' fidnet.pth"


def save_checkpoint(
    network: FIDNet, path: str | PathLike[str], training: dict[str, Any] | None = None
) -> None:
    """`training` is what the trainer records beside the network: tensors and plain values."""
    content = {
        _VERSION_KEY: FORMAT_VERSION,
        "config": asdict(network.config),
        "weights": {
            name: weight.cpu().contiguous() for name, weight in network.state_dict().items()
        },
        "training": training,
    }
    with write_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
        torch.save(content, file)


def load_checkpoint(path: str | PathLike[str]) -> FIDNet:
    """Load the network of one of our checkpoints or of the authors' file, on the CPU in eval mode.

    The name "default" gives the network that comes with the package.
    """
    content = read_checkpoint(Path(path))
    try:
        network = FIDNet(NetworkConfig(**content["config"]))
        weights = dict(content["weights"])
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{path} has no usable config or weights ({error}); {_REMEDY}") from error
    _check_weights(network, weights, path)
    network.load_state_dict(weights)
    return network.eval()


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return a checkpoint's entries, in the current format."""
    content = _unpickle_safely(path)
    keys = list(content) if isinstance(content, dict) else []
    if keys and all(str(key).startswith(released.PREFIX) for key in keys):
        return {"config": {}, "weights": released.rename_released(content)}
    if _VERSION_KEY not in keys or not isinstance(content[_VERSION_KEY], int):
        actual = f"keys such as {keys[0]!r}" if keys else "no keys"
        raise ModelError(f"{path} is not a FIDNet checkpoint: it has {actual}; {_REMEDY}")
    if content[_VERSION_KEY] > FORMAT_VERSION:
        raise ModelError(
            f"{path} has checkpoint format {content[_VERSION_KEY]}, but this release reads up to "
            f"{FORMAT_VERSION}; upgrade fidnet"
        )
    return dict(content)


def _unpickle_safely(path: Path) -> Any:
    if path == Path("default") and not path.is_file():
        path = DEFAULT_CHECKPOINT
    if not path.is_file():
        raise ModelError(f"there is no checkpoint at {path}; check the path")
    with path.open("rb") as file:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about the pickle protocol of foreign files
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # foreign bytes fail in too many ways to list
            raise ModelError(
                f"{path} is not a checkpoint, is cut off, or holds objects that are unsafe to "
                f"load; {_REMEDY}"
            ) from error


def _check_weights(network: FIDNet, weights: dict[str, Any], path: str | PathLike[str]) -> None:
    expected = network.state_dict()
    for name in {**expected, **weights}:
        weight = weights.get(name)
        if name not in expected:
            problem = "is not part of the network"
        elif not isinstance(weight, torch.Tensor):
            problem = "is missing"
        elif weight.shape != expected[name].shape:
            problem = f"has shape {tuple(weight.shape)}, not {tuple(expected[name].shape)}"
        elif not weight.isfinite().all():
            problem = "is not finite"
        else:
            continue
        raise ModelError(f"the weights in {path} do not fit: {name!r} {problem}; {_REMEDY}")
