"""Spatial denoising of component tiles, before and after the network.

Each tile is rotated to its own principal components, since it holds fewer materials than the cube.
The network takes the leading ones, and a local Wiener filter the weak ones.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fidnet_runtime.training_api import (
    MEMBER_THRESHOLD_SIGMA,
    PIXEL_THRESHOLD_SIGMA,
    SIGMAS_PER_UNIT,
    build_tile_filters,
)

# Stored networks were trained on the inputs that these two give; a change needs a new format.
COMPRESSION_KNEE_SIGMA = 3.0
SMOOTH_GRAM_WEIGHT = 16.0  # blurred images show a weak but broad component more clearly
# Three layers, each compressed from at most the 1e7 sigmas that FP32 resolves.
MAX_NETWORK_INPUT = (
    3 * COMPRESSION_KNEE_SIGMA * (1 + math.log(1e7 / COMPRESSION_KNEE_SIGMA)) / SIGMAS_PER_UNIT
)
EIGENVECTOR_COUNT = 8
# 1.2 times the variance of unit noise in the fine, middle and coarse layer.
WIENER_VARIANCES = (0.913, 0.0679, 0.0106)
MAX_REMOVED_VARIANCE = 1.4  # in the narrowest window, unit noise exceeds it once in 200 times
MIN_LEVEL = 0.1


class TileFilters(NamedTuple):
    """Separable filters as matrices; see `build_tile_filters` in the runtime."""

    row_blur: Tensor
    column_blur: Tensor
    row_window: Tensor
    column_window: Tensor
    row_interpolation: Tensor
    column_interpolation: Tensor

    @classmethod
    def create(cls, images: Tensor, level_sigma: float = 1.0) -> "TileFilters":
        """Return the filters for the size of `images`, on their device."""
        matrices = build_tile_filters(*images.shape[-2:], level_sigma)
        return cls(
            **{key: torch.from_numpy(value).to(images.device) for key, value in matrices.items()}
        )

    def blur(self, images: Tensor, index: int) -> Tensor:
        return self.row_blur[index] @ (images @ self.column_blur[index].T)

    def average_window(self, images: Tensor, index: int) -> Tensor:
        """Return local means on the coarse grid."""
        return self.row_window[index] @ (images @ self.column_window[index].T)

    def interpolate(self, coarse: Tensor) -> Tensor:
        return (self.row_interpolation @ coarse) @ self.column_interpolation.T

    def estimate_noise(self, images: Tensor, variance: float, index: int) -> Tensor:
        """Return Wiener's estimate of the noise in `images`, given its `variance`."""
        energy = self.average_window(images * images, index).clamp(min=variance)
        return images * self.interpolate(variance / energy)


class RotatedTiles(NamedTuple):
    """Tiles in their own principal components.

    Attributes:
        rotation: (tiles, components, components); its rows are the directions, strongest first.
        layers: the fine, middle and coarse detail in sigmas, without the tiles' means.
    """

    rotation: Tensor
    layers: tuple[Tensor, Tensor, Tensor]

    def build_network_input(self, component_count: int) -> Tensor:
        """Compressing each layer alone keeps the noise visible on top of any contrast."""
        fine, middle, coarse = (
            compress_range(layer.narrow(1, 0, component_count)) for layer in self.layers
        )
        return fine + middle + coarse


def rotate_components(rotation: Tensor, images: Tensor) -> Tensor:
    return (rotation @ images.flatten(2)).reshape(images.shape[0], -1, *images.shape[2:])


def compute_gram_matrix(images: Tensor) -> Tensor:
    pixels = images.flatten(2)
    return pixels @ pixels.mT


def compress_range(layer: Tensor) -> Tensor:
    """Return `layer` in the network's unit: linear up to the knee, and logarithmic beyond."""
    magnitude = (layer.abs() * (1 / COMPRESSION_KNEE_SIGMA)).clamp(min=1)
    return layer * (1 + magnitude.log()) / (magnitude * SIGMAS_PER_UNIT)


def normalize_columns(vectors: Tensor) -> Tensor:
    """Scale each column to unit length.

    The limit is a clamp because the ONNX optimizer removes additions of tiny constants.
    """
    return vectors / (vectors.mT @ vectors).clamp(min=1e-30).sqrt()


def find_principal_rotation(gram_matrix: Tensor) -> Tensor:
    """Return an orthogonal matrix whose first rows are the leading eigenvectors.

    ONNX has no eigendecomposition. Each vector is the 16th power of the remaining submatrix applied
    to a fixed start, and a Householder reflection moves it to its row.
    """
    positions = torch.arange(gram_matrix.shape[1], device=gram_matrix.device).float()[:, None]
    identity = (1 - (positions - positions.T).abs()).relu()
    gram_matrix = gram_matrix + 1e-3 * identity  # components that are all zeros need a direction
    start, rotation = positions.cos(), identity[None]
    for index in range(EIGENVECTOR_COUNT):
        remaining = rotation * (positions + (1 - index)).clamp(0, 1)
        power = remaining @ gram_matrix @ remaining.mT
        for _ in range(2):
            power = power / power.abs().sum((1, 2), True).clamp(min=1e-20)
            power = power @ power
            power = power @ power
        vector = normalize_columns(power @ start)
        unit = (1 - (positions - index).abs()).relu()
        axis = torch.where(vector < 0, -unit, unit)
        normal = normalize_columns(vector + axis)
        rotation = rotation - 2 * normal * (normal.mT @ rotation)
    return rotation


def rotate_tiles(images: Tensor, level: Tensor, filters: TileFilters) -> RotatedTiles:
    """Rotate (tiles, components, height, width) `images` with noise of sigma `level`."""
    inverse_level = 1 / level
    centered = images - images.mean((2, 3), True)
    smooth = filters.blur(centered, 0)
    gram_matrix = compute_gram_matrix(centered * inverse_level)
    gram_matrix = gram_matrix + SMOOTH_GRAM_WEIGHT * compute_gram_matrix(smooth * inverse_level)
    rotation = find_principal_rotation(gram_matrix)
    rotated, smooth = rotate_components(rotation, centered), rotate_components(rotation, smooth)
    coarse = filters.blur(rotated, 1)
    fine, middle = (rotated - smooth) * inverse_level, (smooth - coarse) * inverse_level
    return RotatedTiles(rotation, (fine, middle, coarse * inverse_level))


def estimate_level(energy: Tensor, expected: Tensor, filters: TileFilters) -> Tensor:
    """Return the local noise sigma, from the energy outside the components and its expectation."""

    def compute_ratio(observed: Tensor, index: int) -> Tensor:  # 1 where there is no evidence
        return (filters.blur(observed, index) + 1e-2) / (filters.blur(expected, index) + 1e-2)

    # The cap keeps a rare material from counting as a noisy spot.
    capped = torch.minimum(energy, 3 * compute_ratio(energy, 3) * expected)
    return compute_ratio(capped, 2).sqrt().clamp(min=MIN_LEVEL)


class EncodeTiles(nn.Module):
    """Gathers tiles from the encoded pixels, and prepares the network's input.

    The length of `target_scale` is the number of components that are denoised in space. The matrix
    `network_padding` appends zeros to the leading ones, up to the number that the network takes.
    """

    def forward(
        self,
        pixels: Tensor,
        pixel_index: Tensor,
        target_scale: Tensor,
        network_padding: Tensor,
        level_limit: Tensor,
        **matrices: Tensor,
    ) -> tuple[Tensor, ...]:
        filters, leading_count = TileFilters(**matrices), network_padding.shape[1]
        weak_count = target_scale.shape[0] - leading_count
        tiles = pixels.index_select(0, pixel_index.flatten()).reshape(*pixel_index.shape, -1)
        tiles = tiles.permute(0, 3, 1, 2)
        level = torch.minimum(
            estimate_level(tiles[:, -2, None], tiles[:, -1, None], filters), level_limit
        )
        rotated = rotate_tiles(tiles.narrow(1, 0, target_scale.shape[0]), level, filters)
        fine, middle, coarse = (
            filters.estimate_noise(
                layer.narrow(1, leading_count, weak_count), WIENER_VARIANCES[index], index
            )
            for index, layer in enumerate(rotated.layers)
        )
        network_input = rotate_components(
            network_padding, rotated.build_network_input(leading_count)
        )
        return network_input, fine + middle + coarse, rotated.rotation, level


class DecodeTiles(nn.Module):
    """Returns the noise of each component, and the noise level as one more channel."""

    def forward(
        self,
        network_input: Tensor,
        network_output: Tensor,
        network_padding: Tensor,
        weak_noise: Tensor,
        rotation: Tensor,
        level: Tensor,
        target_scale: Tensor,
        **matrices: Tensor,
    ) -> tuple[Tensor]:
        filters = TileFilters(**matrices)
        noise = rotate_components(
            network_padding.T * SIGMAS_PER_UNIT, network_input - network_output
        )
        # A network can mistake fine texture for noise, so the removed energy is limited.
        noise = filters.estimate_noise(noise, MAX_REMOVED_VARIANCE, 0)
        noise = rotate_components(rotation.mT, torch.cat([noise, weak_noise], 1))
        squares = (noise * target_scale[:, None, None]).square()
        count = target_scale.sign().sum()
        chi_squared_limit = count + PIXEL_THRESHOLD_SIGMA * ((2 * count).sqrt() + 1.5)
        is_extreme = squares.amax(1, True) > PIXEL_THRESHOLD_SIGMA**2
        is_target = (chi_squared_limit < squares.sum(1, True)) | is_extreme
        is_member = (squares - MEMBER_THRESHOLD_SIGMA**2).clamp(0, 1)
        noise = noise * level * (1 - is_target.float() * is_member)
        # A small feature raises the level around it, and would hide behind that in `Restore`.
        level = torch.minimum(level, filters.interpolate(filters.average_window(level, 1)))
        return (torch.cat([noise, level], 1).permute(0, 2, 3, 1),)
