"""Which patches there are, which scenes validate, and reading patches from the pack."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor

from fidnet.data.pack import PackedScale, list_scales, read_noisy_window, read_window
from fidnet.seeding import create_generator
from fidnet_runtime import InputError
from fidnet_runtime.training_api import Float32Array

logger = logging.getLogger(__name__)

ORIENTATIONS = 8
_VALIDATION_FRACTION = 0.1


@dataclass(frozen=True)
class Patch:
    scene: str
    key: str
    window: tuple[slice, ...]


@dataclass(frozen=True)
class PatchSet:
    pack: Path
    shape: tuple[int, int, int]
    patches: Sequence[Patch]
    has_pairs: bool = False  # each patch has a real noisy exposure

    @property
    def scenes(self) -> list[str]:
        return list(dict.fromkeys(patch.scene for patch in self.patches))

    def read(
        self, indices: Sequence[int], orientations: Sequence[int], is_noisy: bool = False
    ) -> Tensor:
        """(patches, bands, rows, columns). Each orientation is one of the flips and rotations."""
        batch = []
        with h5py.File(self.pack) as file:
            for index, orientation in zip(indices, orientations, strict=True):
                patch = self.patches[index]
                cube = (read_noisy_window if is_noisy else read_window)(
                    file, patch.key, patch.window
                )
                padding = np.subtract(self.shape, cube.shape)
                cube = np.pad(cube, [(0, count) for count in padding], mode="reflect")
                batch.append(orient_cube(cube, orientation))
        return torch.from_numpy(np.ascontiguousarray(batch))


def orient_cube(cube: Float32Array, orientation: int) -> Float32Array:
    rotated = np.rot90(cube, orientation // 2, axes=(1, 2))
    return rotated[:, ::-1] if orientation % 2 else rotated


def list_patches(pack: Path, side: int, max_band_count: int) -> PatchSet:
    """List the patches of the scenes.

    A scene with too few bands, or at least half the side, is mirrored to fill a patch.
    """
    if not (scales := list_scales(pack)):
        return PatchSet(pack, (1, side, side), [])
    shape = (min(max_band_count, max(scale.shape[0] for scale in scales)), side, side)
    patches = [patch for scale in scales for patch in _list_scale_patches(scale, shape)]
    patch_set = PatchSet(pack, shape, patches, scales[0].has_noisy)
    if not patch_set.patches:
        raise InputError(f"no scene is large enough for a patch of {side}; lower --patch-size")
    for name in sorted({scale.scene for scale in scales} - set(patch_set.scenes)):
        logger.warning("Skipped: %s has no patch of side %d without no-data samples", name, side)
    return patch_set


def _list_scale_patches(scale: PackedScale, shape: tuple[int, int, int]) -> list[Patch]:
    bands, side, _ = shape
    full_size = scale.reduction == 1
    if min(scale.shape[1:]) < (side // 2 if full_size else side):
        return []
    stride = side if full_size else side // 2
    axes = map(_list_windows, scale.shape, shape, (bands, stride, stride))
    windows = itertools.product(*axes)
    return [
        Patch(scale.scene, scale.key, window)
        for window in windows
        if not scale.nodata_mask[window[1:]].any()
    ]


def _list_windows(size: int, length: int, stride: int) -> list[slice]:
    last = max(size - length, 0)
    return [slice(start, start + length) for start in (*range(0, last, stride), last)]


def split_by_scene(patch_set: PatchSet, patterns: Sequence[str]) -> tuple[PatchSet, PatchSet]:
    """Return training and validation patches. By default, a tenth of the scenes validate."""
    if not (names := patch_set.scenes):
        return patch_set, patch_set
    if patterns:
        held_out = {name for pattern in patterns for name in _match_names(names, pattern)}
    elif len(names) == 1:
        logger.warning("With one scene, validation scores the scene that is trained on")
        return patch_set, patch_set
    else:
        # Not the run's seed, so that runs on the same data can be compared.
        order = torch.randperm(len(names), generator=create_generator("validation scenes")).tolist()
        held_out = {
            names[index] for index in order[: max(1, round(_VALIDATION_FRACTION * len(names)))]
        }
    if len(held_out) == len(names):
        raise InputError("--validation-scenes matches every scene; leave some to train on")

    def select_patches(validating: bool) -> PatchSet:
        chosen = [patch for patch in patch_set.patches if (patch.scene in held_out) == validating]
        return replace(patch_set, patches=chosen)

    return select_patches(validating=False), select_patches(validating=True)


def _match_names(names: list[str], pattern: str) -> list[str]:
    matches = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
    if not matches:
        raise InputError(f"no scene matches {pattern!r}; their names look like {names[0]!r}")
    return matches
