"""The configuration of a FIDNet."""

from dataclasses import dataclass
from typing import Literal, get_args

from fidnet_runtime import ModelError
from fidnet_runtime.training_api import Domain

Variant = Literal["baseline", "baseline+f", "fidnet"]
ATTENTION_HEADS = 4


@dataclass(frozen=True)
class NetworkConfig:
    """The defaults are the configuration that the paper's authors released.

    Attributes:
        spatial_width: channels of the per-band parts (C_SFR in the paper's Table 6).
        spectral_width: channels of the 3-D UNet (C_Spec in Table 6).
        variant: a row of Table 5. "baseline" has no Fourier extractor, "baseline+f" adds its
            features to the spatial ones, and "fidnet" fuses the two by cross attention.
        training_tile: the side of the training patches, near which tiles denoise best.
        training_bands: the bands or components in a training patch.
        norm: whether features are normalised over each band, which hides their scale.
        residual: whether the input is added to the output.
        domain: whether it denoises a cube's bands, or the spectral stage's components.
        folded: whether it takes exactly `training_bands` components, as channels. Then
            `spatial_width` is that of the Fourier branch, and `spectral_width` that of a 2-D UNet.
        depth: the residual blocks in each of a folded network's coarser stages.
    """

    spatial_width: int = 12
    spectral_width: int = 12
    variant: Variant = "fidnet"
    training_tile: int = 64
    training_bands: int = 31
    norm: bool = True
    residual: bool = False
    domain: Domain = "bands"
    folded: bool = False
    depth: int = 1

    def __post_init__(self) -> None:
        if self.variant not in get_args(Variant):
            raise ModelError(
                f"unknown variant {self.variant!r}; choose from {', '.join(get_args(Variant))}"
            )
        if self.domain not in get_args(Domain):
            raise ModelError(
                f"unknown domain {self.domain!r}; choose from {', '.join(get_args(Domain))}"
            )
        sizes = (self.spatial_width, self.spectral_width, self.training_tile, self.training_bands)
        if min(*sizes, self.depth) < 1:
            raise ModelError(
                "spatial_width, spectral_width, depth and the training sizes must be at least 1"
            )
        if self.folded and self.domain != "components":
            raise ModelError("a folded network denoises components; use that domain")
        if self.variant == "fidnet" and self.spatial_width % ATTENTION_HEADS:
            raise ModelError(
                f"spatial_width {self.spatial_width} does not divide among the attention heads; "
                f"use a multiple of {ATTENTION_HEADS}"
            )
