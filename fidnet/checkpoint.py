"""Checkpoints: tensors and plain values only, so that opening one never runs code."""

import warnings
from argparse import Namespace
from dataclasses import asdict
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fidnet.config import NetworkConfig
from fidnet.network import FIDNet
from fidnet.state_dicts import convert_state_dict
from fidnet_runtime import ModelError
from fidnet_runtime.training_api import require_extra, write_atomically

FORMAT_VERSION = 3
DEFAULT_CHECKPOINT = Path(__file__).with_name("bundled") / "default.pt"
_VERSION_KEY = "fidnet_format_version"
_REMEDY = "use a checkpoint of fidnet, or a FIDNet's state dict from another trainer"
# Trainers save their arguments and scores as these, which hold data and run no code.
_PLAIN_TYPES: list[Any] = [
    Namespace,
    np.dtype,
    np.float64(0).__reduce__()[0],
    (np.float64(0).__reduce__()[0], "numpy.core.multiarray.scalar"),
    *(type(np.dtype(name)) for name in ("f4", "f8", "i4", "i8")),
]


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
    """Load the network of a checkpoint, ours or another trainer's, on the CPU in eval mode.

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
    content = _load_safely(path)
    if not (isinstance(content, dict) and isinstance(content.get(_VERSION_KEY), int)):
        if not (converted := convert_state_dict(content)):
            raise ModelError(f"{path} is not a FIDNet checkpoint: it has no weights; {_REMEDY}")
        return converted
    if content[_VERSION_KEY] > FORMAT_VERSION:
        raise ModelError(
            f"{path} has checkpoint format {content[_VERSION_KEY]}, but this release reads up to "
            f"{FORMAT_VERSION}; upgrade fidnet"
        )
    return dict(content)


def _load_safely(path: Path) -> Any:
    if path == Path("default") and not path.is_file():
        path = DEFAULT_CHECKPOINT
    if not path.is_file():
        raise ModelError(f"there is no checkpoint at {path}; check the path")
    if is_safetensors := path.suffix.lower() == ".safetensors":
        require_extra("train", "safetensors")
    with path.open("rb") as file:
        try:
            if is_safetensors:
                return import_module("safetensors.torch").load(file.read())
            with warnings.catch_warnings(), torch.serialization.safe_globals(_PLAIN_TYPES):
                warnings.simplefilter("ignore")  # about the pickle protocol of foreign files
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # foreign bytes fail in too many ways to list
            raise ModelError(
                f"{path} is not a checkpoint, is cut off, or holds objects that are unsafe to "
                f"load; {_REMEDY}"
            ) from error


def _check_weights(network: FIDNet, weights: dict[str, Any], path: str | PathLike[str]) -> None:
    expected = network.state_dict()
    for name in {**weights, **expected}:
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
