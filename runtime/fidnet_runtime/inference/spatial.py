"""The stages that denoise a section's components in space: tiles, context and the network."""

import math
from dataclasses import dataclass

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine, Tensors
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.inference.context_layout import build_context_layout
from fidnet_runtime.inference.parameters import NoiseParameters, SubspaceParameters
from fidnet_runtime.inference.tile_layout import build_tile_filters, build_tile_indices
from fidnet_runtime.tiling.tiles import Predictor, Tiling

MAX_SPATIAL_COMPONENT_COUNT = 48  # the others have so little structure that shrinking does as well
LEVEL_SAMPLE_COUNT = 300  # gives the local noise to 4%
MAX_RESAMPLED_LEVEL = 1.2  # above it, the residual of resampled bands is aliasing
BILINEAR_WEIGHTS = (9 / 16, 3 / 16, 3 / 16, 1 / 16)  # of the four nearest coarse pixels
CONTEXT_WEIGHT = 0.6  # the two resolutions err differently, so a blend is better than either


def count_spatial_components(subspace: SubspaceParameters, leading_count: int) -> int:
    """Return how many components are tiled. If the network takes all, one of zeros is added."""
    count = len(subspace.sigma)
    return max(min(count, MAX_SPATIAL_COMPONENT_COUNT), min(count, leading_count) + 1)


def pad_components(array: Array, count: int) -> Array:
    return np.pad(array, [(0, count - len(array))] + [(0, 0)] * (array.ndim - 1))


def compute_residual_fraction(subspace: SubspaceParameters) -> Array:
    """Return the fraction of each band's noise variance that lies outside the components."""
    return np.asarray((1 - np.square(subspace.basis).sum(axis=1)).clip(0))


def choose_level_sigma(noise: NoiseParameters, subspace: SubspaceParameters) -> float:
    """Return the blur in pixels that averages `LEVEL_SAMPLE_COUNT` independent residuals."""
    pixel_count = LEVEL_SAMPLE_COUNT / max(compute_residual_fraction(subspace).sum(), 1e-3)
    return round(float(np.clip(math.sqrt(pixel_count / (4 * math.pi)), 0.5, 6)), 1)


@dataclass(frozen=True)
class SpatialDenoiser:
    """Denoises encoded pixels with these parameters."""

    engine: GraphEngine
    network: Predictor
    tiling: Tiling
    noise: NoiseParameters
    subspace: SubspaceParameters

    def denoise(
        self,
        encoded: Array,
        filled: Array,
        pixel_mask: Array,
        shape: tuple[int, int],
        source_pixels: Array | None,
    ) -> Tensors:
        """Return the outputs of `join_tiles` for the rows of `filled`.

        Args:
            encoded: it may begin with rows of context, which the other buffers lack.
            shape: its rows and columns without the padding.
            source_pixels: the flat index of the pixel that substitutes for each one in the tiles.
        """
        pixels = encoded.reshape(-1, encoded.shape[2])
        spatial_count = count_spatial_components(self.subspace, self.tiling.info.training_bands)
        if pixels.shape[1] > spatial_count + 3:  # the other components are not tiled
            pixels = self.engine.array_module.concatenate(
                [pixels[:, :spatial_count], pixels[:, -3:]], 1
            )
        noise_pixels, tile_index = self._estimate_noise(pixels, shape, self.tiling, source_pixels)
        noise_fraction = 1 / (self.subspace.variances / self.subspace.sigma**2).clip(1)
        rows = np.s_[len(encoded) - len(filled) :]
        return self.engine.run(
            "join_tiles",
            encoded=encoded[rows],
            filled=filled,
            pixel_mask=pixel_mask,
            noise_pixels=noise_pixels,
            tile_index=tile_index[rows],
            shrinkage=1 - pad_components(noise_fraction, encoded.shape[2] - 2),
        )

    def _estimate_noise(
        self,
        pixels: Array,
        shape: tuple[int, int],
        tiling: Tiling,
        source_pixels: Array | None = None,
    ) -> tuple[Array, Array]:
        """Return the noise of the tiles' pixels, and the position of each image pixel among them.

        The same is done at half the resolution for as long as the image fills a tile.
        """

        def find_sources(index: Array) -> Array:
            return index if source_pixels is None else source_pixels[index]

        pixel_index, tile_index = build_tile_indices(tiling, shape, self.noise.correlation_length)
        noise_pixels = self._denoise_tiles(pixels, find_sources(pixel_index))
        # Pooling resampled noise would not lower it as expected.
        if self.noise.correlation_area > 1 or not (layout := build_context_layout(tiling, shape)):
            return noise_pixels, tile_index
        pooled = self._pool_pixels(pixels, find_sources(layout.group_index))
        coarse_noise, coarse_index = self._estimate_noise(pooled, layout.shape, tiling.square)
        # The low frequencies move towards the coarse estimate's. The last channel is the level.
        weight = np.r_[np.full(noise_pixels.shape[1] - 1, CONTEXT_WEIGHT / 2), 0]
        difference = self.engine.take(coarse_noise, coarse_index.ravel())
        difference = difference - self._pool_pixels(noise_pixels, layout.group_tile_index)
        for index, fraction in zip(layout.nearest_index, BILINEAR_WEIGHTS, strict=True):
            step = difference * self.engine.to_device(fraction * weight)
            noise_pixels += self.engine.take(step, index)
        return noise_pixels, tile_index

    def _pool_pixels(self, pixels: Array, group_index: Array) -> Array:
        """Return half the sum of each four pixels, which keeps the variance of white noise."""
        first, second, third, fourth = (self.engine.take(pixels, index) for index in group_index)
        pooled: Array = (first + second + third + fourth) * 0.5
        return pooled

    def _denoise_tiles(self, pixels: Array, pixel_index: Array) -> Array:
        noise, subspace, info = self.noise, self.subspace, self.tiling.info
        leading_count, component_count = info.training_bands, len(subspace.sigma)
        spatial_count = count_spatial_components(subspace, leading_count)
        # An unfolded network takes any depth, but was never trained on a single component.
        depth = leading_count if info.folded else min(leading_count, max(2, component_count))
        constants = {
            "network_padding": np.eye(depth, min(leading_count, component_count)),
            "target_scale": pad_components(1 / subspace.tails[:spatial_count], spatial_count),
            **build_tile_filters(*pixel_index.shape[1:], choose_level_sigma(noise, subspace)),
        }
        level_limit = np.array(
            [min(noise.max_level, np.inf if noise.correlation_area == 1 else MAX_RESAMPLED_LEVEL)]
        )
        tiles = self.engine.run(
            "encode_tiles",
            pixels=pixels,
            pixel_index=pixel_index,
            level_limit=level_limit,
            **constants,
        )
        network_output = self.network(tiles["network_input"])
        outputs = self.engine.run(
            "decode_tiles", network_output=network_output, **tiles, **constants
        )
        return outputs["noise_tiles"].reshape(-1, spatial_count + 1)
