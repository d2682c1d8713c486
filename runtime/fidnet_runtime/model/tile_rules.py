"""The tiles that suit a network, which follow from how it was trained."""

import math
from dataclasses import dataclass

from fidnet_runtime.model.file import ModelInfo

MAX_BANDS_PER_TILE = 256
# Tiles of bands shrink from this limit to cover a cube evenly, which leaves them near the
# training size.
_BAND_TILE_PER_TRAINING_TILE = 1.5
_BAND_OVERLAP = 8
_COMPONENT_OVERLAP = 4  # twice as much would gain 0.02 dB, and take a fifth more tiles
SIDE_STEP = 16  # where shapes are few, short sides are padded to multiples of this


@dataclass(frozen=True)
class TileRules:
    """The default tiles of one network.

    Attributes:
        side: the longest side of a tile that was cut.
        overlap: the minimum overlap of neighbours.
        max_uncut_side: a side up to this long is left whole, since two tiles would mostly overlap.
        max_band_count: the depth of the deepest tile.
        has_few_shapes: tiles are small and come in a few fixed shapes, since each new shape costs
            a compilation. Otherwise they are large, and fitted to each cube.
    """

    side: int
    overlap: int
    max_uncut_side: int
    max_band_count: int
    has_few_shapes: bool

    @classmethod
    def from_info(cls, info: ModelInfo) -> "TileRules":
        if info.domain == "bands":
            side = round_up(info.training_tile * _BAND_TILE_PER_TRAINING_TILE, info.size_multiple)
            return cls(
                side, _BAND_OVERLAP, side, max(info.training_bands, MAX_BANDS_PER_TILE), False
            )
        # A smaller tile holds fewer materials, which its own components then separate better.
        side = round_up(info.training_tile, info.size_multiple)
        uncut = side + math.gcd(side, SIDE_STEP)
        return cls(
            side, _COMPONENT_OVERLAP, uncut, max(info.training_bands, info.probe_shape[0]), True
        )


def round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
