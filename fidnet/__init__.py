"""FIDNet in PyTorch: the network, its checkpoints and a backend for the runtime."""

import importlib
from typing import TYPE_CHECKING, Any

from fidnet.config import NetworkConfig
from fidnet_runtime.training_api import require_extra

if TYPE_CHECKING:
    from fidnet.backend import TorchBackend
    from fidnet.checkpoint import load_checkpoint, save_checkpoint
    from fidnet.network import FIDNet

__all__ = ["FIDNet", "NetworkConfig", "TorchBackend", "load_checkpoint", "save_checkpoint"]

# Imported on first use, so that commands can name the missing extra when PyTorch is absent.
_MODULE_BY_NAME = {
    "FIDNet": "network",
    "TorchBackend": "backend",
    "load_checkpoint": "checkpoint",
    "save_checkpoint": "checkpoint",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("train", "torch")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
