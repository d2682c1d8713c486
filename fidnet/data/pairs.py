"""A network's inputs and targets, cut from exposures on the device that holds them."""

import torch
from torch import Tensor

from fidnet.data.exposures import EXPOSURE_PLANES, KEPT_COMPONENTS
from fidnet.pipeline.spatial import TileFilters, rotate_components, rotate_tiles
from fidnet.seeding import RandomSource
from fidnet_runtime.training_api import SIGMAS_PER_UNIT

_FRESH_NOISE_FRACTION = 0.5
_CONTRASTS = (0.25, 2.0)
_SIGMA_ERROR = 0.03  # of the stage's estimate for a component
_PADDED_FRACTION = 0.3


def cut_tiles(exposures: Tensor, indices: Tensor, side: int, rng: RandomSource) -> Tensor:
    """Return a tile of each chosen exposure, at a random position and in a random orientation."""
    count, (_, planes, size, _) = len(indices), exposures.shape
    line = torch.arange(side, device=exposures.device)
    rows, columns = line.where(rng.uniform(2, count, 1) < 0.5, line.flip(0)) + rng.integers(
        0, size - side + 1, 2, count, 1
    )
    pixels = rows[:, :, None] * size + columns[:, None, :]
    pixels = pixels.where(rng.uniform(count, 1, 1) < 0.5, pixels.mT)
    starts = (indices[:, None] * planes + torch.arange(planes, device=line.device)) * size**2
    return exposures.take(starts[:, :, None, None] + pixels[:, None])


def create_pairs(
    tiles: Tensor, components: int, rng: RandomSource, vary: bool
) -> tuple[Tensor, Tensor]:
    """Return inputs and targets with `components` channels, of which missing ones are zeros."""
    images, errors, own_noise, level = tiles.split(list(EXPOSURE_PLANES), dim=1)
    if vary:
        images, errors = _augment_tiles(images, errors, level, own_noise[..., :1, :1] == 0, rng)
    rotated = rotate_tiles(images, level, TileFilters.create(images))
    errors = errors - errors.mean(dim=(2, 3), keepdim=True)
    inputs = rotated.build_network_input(components)
    noise = rotate_components(rotated.rotation[:, :components], errors)
    signs = 2 * rng.integers(0, 2, *inputs.shape[:2], 1, 1) - 1
    return inputs * signs, (inputs - noise / level / SIGMAS_PER_UNIT) * signs


def _augment_tiles(
    images: Tensor, errors: Tensor, level: Tensor, is_clean: Tensor, rng: RandomSource
) -> tuple[Tensor, Tensor]:
    """Running the spectral stage is slow, so one exposure has to give many different tiles."""
    count = len(images)

    def draw_noise() -> Tensor:
        sigma_error = 1 + _SIGMA_ERROR * rng.normal(count, KEPT_COMPONENTS, 1, 1)
        return rng.normal(*images.shape) * level * sigma_error

    is_fresh = (rng.uniform(count, 1, 1, 1) < _FRESH_NOISE_FRACTION) & is_clean
    is_present = errors.any(dim=(2, 3), keepdim=True)
    clean = (images - errors) * rng.log_uniform(*_CONTRASTS, count, 1, 1, 1).where(is_fresh, 1)
    errors = (draw_noise() * is_present).where(is_fresh, errors)
    # In a cube with many components, the strongest in a plain tile are picked from much noise.
    padding = draw_noise() * (rng.uniform(count, 1, 1, 1) < _PADDED_FRACTION)
    return torch.cat([clean + errors, padding], dim=1), torch.cat([errors, padding], dim=1)
