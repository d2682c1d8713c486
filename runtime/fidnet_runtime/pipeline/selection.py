"""Selects the pipeline that a model needs."""

from fidnet_runtime.bands.pipeline import BandPipeline
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.pipeline.components import ComponentPipeline
from fidnet_runtime.tiling.tiles import Tiling

Pipeline = BandPipeline | ComponentPipeline


def create_pipeline(
    tiling: Tiling, *, plain: bool = False, destripe: bool = True, keep_noise: float | None = None
) -> Pipeline:
    """Return the pipeline of the tiling's model. Options of the other one raise InputError."""
    if tiling.info.domain == "bands":
        if keep_noise or not destripe:
            raise InputError(
                "`destripe=False` and `keep_noise` need a model of components; drop them"
            )
        return BandPipeline(tiling, plain)
    if plain:
        raise InputError("this model works on spectral components, not bands; drop `plain`")
    if keep_noise is not None and not 0 <= keep_noise <= 1:
        raise InputError(f"`keep_noise` must be from 0 to 1, got {keep_noise}")
    return ComponentPipeline(tiling, destripe, keep_noise)
