"""Finds a network's weights in a file of another trainer, and infers its configuration."""

import itertools
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, get_args

import torch
from torch import Tensor

from fidnet import released
from fidnet.config import ATTENTION_HEADS, NetworkConfig, Variant
from fidnet.network import FIDNet

logger = logging.getLogger(__name__)

# The first layer's weight, under our names or the authors', after any wrapper's prefix.
_FIRST_WEIGHT = re.compile(r"(.*?)(folded\.stem|(?<!folded\.)stem|fourierNet\.up|^up)\.weight")
_WRAPPER_NAMES = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # DataParallel and torch.compile
_PROFILER_BUFFERS = ("total_ops", "total_params")  # thop leaves these in every module
_MAX_NESTING_DEPTH = 3
_FOLDED_TILE_SIDE = 48


def convert_state_dict(content: Any) -> dict[str, Any] | None:
    """Return a checkpoint's `config` and `weights` from any `content`, or None if it has no tensor.

    Of several networks, the moving average is taken, as trainers do for testing.
    """
    state_dicts = dict(_iterate_state_dicts(content))
    networks = {
        path + match[1]: (state_dict, match)
        for path, state_dict in state_dicts.items()
        for match in filter(None, map(_FIRST_WEIGHT.fullmatch, state_dict))
    }
    if not networks:  # the loader then names the first key that differs
        weights = max(state_dicts.values(), key=len, default=None)
        return weights and {"config": {}, "weights": weights}
    name = max(networks, key=lambda name: "ema" in re.split(r"[\W_]", name.lower()))
    if len(networks) > 1:
        logger.info("The checkpoint holds %d networks; using %s", len(networks), name.strip("/."))
    state_dict, match = networks[name]
    weights = {
        key.removeprefix(match[1]): weight
        for key, weight in state_dict.items()
        if key.startswith(match[1]) and not key.endswith(_PROFILER_BUFFERS)
    }
    if match[2].endswith("up"):
        weights = released.rename_released(weights)
    return {"config": asdict(infer_config(weights)), "weights": weights}


def _iterate_state_dicts(content: Any, path: str = "") -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield the tensors of each mapping that is nested in `content`, with its path."""
    if not isinstance(content, Mapping) or path.count("/") > _MAX_NESTING_DEPTH:
        return
    tensors = {
        _WRAPPER_NAMES.sub("", key): value
        for key, value in content.items()
        if isinstance(key, str) and isinstance(value, Tensor)
    }
    if tensors:
        yield path, tensors
    for key, value in content.items():
        yield from _iterate_state_dicts(value, f"{path}{key}/")


def infer_config(weights: Mapping[str, Tensor]) -> NetworkConfig:
    """Return the configuration whose keys are nearest to those of `weights`, with their widths.

    What weights cannot show is as in the paper or, for a folded network, in the default preset.
    """

    def get_size(name: str, default: int, axis: int = 0) -> int:
        shape = weights[name].shape if name in weights else ()
        return max(1, shape[axis]) if len(shape) > axis else default

    sizes: dict[str, Any] = {
        "spatial_width": get_size("stem.weight", 12),
        "spectral_width": max(1, get_size("evolution.unet.encode_full.0.weight", 24) // 2),
    }
    if "folded.stem.weight" in weights:
        blocks = {key.split(".")[2] for key in weights if key.startswith("folded.encode_quarter.")}
        sizes = {
            "spatial_width": get_size("folded.fourier.0.weight", ATTENTION_HEADS),
            "spectral_width": get_size("folded.stem.weight", 1),
            "training_bands": get_size("folded.stem.weight", 1, axis=1),
            "training_tile": _FOLDED_TILE_SIDE,
            "depth": max(1, len(blocks)),
            "domain": "components",
            "folded": True,
        }
    configs = [
        NetworkConfig(variant=variant, norm=norm, **sizes)
        for variant, norm in itertools.product(get_args(Variant), (True, False))
        if variant != "fidnet" or sizes["spatial_width"] % ATTENTION_HEADS == 0
    ]
    with torch.device("meta"):
        return min(configs, key=lambda config: len(FIDNet(config).state_dict().keys() ^ weights))
