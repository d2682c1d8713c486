"""Searches a section's component images for the stripes that many bands share."""

from dataclasses import dataclass, field, replace

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.estimation.oblique_stripes import find_oblique_stripes
from fidnet_runtime.estimation.shared_stripes import (
    OFFSET_COMPONENT_COUNT,
    SharedStripes,
    estimate_shared_stripes,
    estimate_typical_power,
    is_above_noise,
)
from fidnet_runtime.inference.parameters import (
    LineDefects,
    NoiseParameters,
    NormalizationParameters,
    StripePattern,
    SubspaceParameters,
)
from fidnet_runtime.inference.stages import Lines, RepairedRows
from fidnet_runtime.pipeline.repair import RepairFit
from fidnet_runtime.pipeline.section import gather_images


@dataclass(frozen=True)
class ComponentModel:
    normalization: NormalizationParameters
    noise: NoiseParameters
    subspace: SubspaceParameters

    @property
    def light(self) -> Array:
        """The whitened mean spectrum, from zero light."""
        return self.noise.whiten_spectra(self.subspace.mean + self.normalization.zero_level)


@dataclass(frozen=True)
class ComponentStripes:
    """The result of the search.

    Attributes:
        lines: the defects of single bands, with the shared ones added. They are the same object if
            there are none.
        affects_all_bands: some lines have a gain or an offset that all bands share.
        angles: of the oblique `pattern` in degrees, for each active band that shows it.
    """

    lines: Lines
    affects_all_bands: bool = False
    pattern: StripePattern | None = None
    angles: dict[int, float] = field(default_factory=dict)


def find_component_stripes(
    engine: GraphEngine,
    repaired: RepairedRows,
    fit: RepairFit,
    model: ComponentModel,
    search_shared: bool,
    search_oblique: bool,
) -> ComponentStripes:
    """Search for shared and oblique stripes as requested, and always for single bands' leakage."""
    mask, basis, sigma = fit.valid_pixel_mask, model.subspace.basis, model.noise.sigma
    priors = [
        stripes.leakage * estimate_typical_power(stripes.offsets / sigma[:, None])
        for stripes in fit.stripes
    ]
    axes = [
        axis
        for axis, prior in enumerate(priors)
        if search_shared or is_above_noise(prior, basis.shape[1])
    ]
    if not (axes or search_oblique):
        return ComponentStripes(fit.lines)
    basis = basis if search_oblique else basis[:, :OFFSET_COMPONENT_COUNT]
    projection = model.noise.whiten_spectra(np.eye(len(basis))) @ basis
    projected = engine.run("mix_bands", spectra=repaired.filled, matrix=projection.T)["mixed"]
    images = gather_images(projected, mask.shape, np.s_[:])
    images -= (model.subspace.mean @ projection).astype("f4")[:, None, None] * mask
    scale, result = model.normalization.relative_scale, ComponentStripes(fit.lines)
    light, uniform = model.light @ basis, (scale.min() / scale) @ projection
    for axis in axes:
        oriented, oriented_mask = images.swapaxes(1, 1 + axis), mask.swapaxes(0, axis)
        if shared := estimate_shared_stripes(oriented, oriented_mask, light, uniform, priors[axis]):
            gain = 1 / (1 + shared.gains)
            bias = np.outer(light, gain - 1) - shared.offsets * gain
            oriented *= gain.astype("f4")
            oriented += bias.astype("f4")[:, None] * oriented_mask
            lines = list(result.lines)
            lines[axis] = _add_shared_stripes(lines[axis], shared, model, basis)
            affects_all_bands = result.affects_all_bands or shared.affects_all_bands
            result = ComponentStripes((lines[0], lines[1]), affects_all_bands)
    return _add_oblique_stripes(result, images, mask, model) if search_oblique else result


def _add_shared_stripes(
    defects: LineDefects, shared: SharedStripes, model: ComponentModel, basis: Array
) -> LineDefects:
    gain = 1 / (1 + shared.gains[:, None])
    offsets = model.noise.color_spectra(shared.offsets.T @ basis.T)
    return replace(
        defects,
        gain=defects.gain * gain,
        bias=(defects.bias - offsets) * gain + model.normalization.zero_level * (gain - 1),
        is_striped=defects.is_striped | shared.affects_all_bands,
    )


def _add_oblique_stripes(
    result: ComponentStripes, images: Array, mask: Array, model: ComponentModel
) -> ComponentStripes:
    unit = model.noise.sigma * model.normalization.relative_scale
    if not (oblique := find_oblique_stripes(images, mask, model.subspace.basis, unit, model.light)):
        return result
    images = np.concatenate([stripes.images for stripes in oblique]).transpose(1, 2, 0)
    pattern = StripePattern(
        images - images[mask].mean(axis=0),  # which keeps each band's total
        model.noise.color_spectra(np.hstack([stripes.spectra for stripes in oblique]).T),
    )
    angles = {int(band): stripes.angle for stripes in reversed(oblique) for band in stripes.bands}
    return replace(result, pattern=pattern, angles=angles)
