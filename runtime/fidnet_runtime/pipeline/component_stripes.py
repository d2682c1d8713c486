"""Searches a section's component images for the stripes that many bands share."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fidnet_runtime.core.arrays import Array, copy_by_rows
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.estimation.band_stripes import BandStripes
from fidnet_runtime.estimation.oblique_stripes import find_oblique_stripes
from fidnet_runtime.estimation.shared_stripes import (
    SharedStripes,
    estimate_shared_stripes,
    estimate_typical_power,
)
from fidnet_runtime.inference.parameters import EncoderParameters, LineDefects, StripePattern
from fidnet_runtime.pipeline.section import Section


def find_component_stripes(
    section: Section,
    encoded: Array,
    parameters: EncoderParameters,
    band_stripes: Sequence[BandStripes],
) -> EncoderParameters | None:
    """Return `parameters` with shared and oblique stripes added, or None if there are none.

    Args:
        encoded: the section under `parameters`.
        band_stripes: the estimates for single bands, which may have left some in the components.
    """
    noise, subspace, mask = parameters.noise, parameters.subspace, section.valid_pixel_mask
    basis, scale = subspace.basis, parameters.normalization.relative_scale
    images = encoded[: mask.shape[0], : mask.shape[1], : basis.shape[1]].transpose(2, 0, 1)
    copy_by_rows(images, images := np.empty(images.shape, "f4", like=encoded))
    images = to_host(images)
    images *= subspace.sigma.astype("f4")[:, None, None]
    mean_signal = noise.whiten_spectra(subspace.mean + parameters.normalization.zero_level)
    light, uniform = mean_signal @ basis, noise.whiten_spectra(scale.min() / scale) @ basis
    lines, pattern, has_shared = list(parameters.get_lines(len(mask))), None, False
    for axis, stripes in enumerate(band_stripes):
        prior = stripes.leakage * estimate_typical_power(stripes.offsets / noise.sigma[:, None])
        oriented, oriented_mask = images.swapaxes(1, 1 + axis), mask.swapaxes(0, axis)
        if shared := estimate_shared_stripes(oriented, oriented_mask, light, uniform, prior):
            gain = 1 / (1 + shared.gains)
            bias = np.outer(light, gain - 1) - shared.offsets * gain
            oriented *= gain.astype("f4")
            oriented += bias.astype("f4")[:, None] * oriented_mask
            lines[axis], has_shared = _add_shared_stripes(lines[axis], shared, parameters), True
    if oblique := find_oblique_stripes(images, mask, basis, noise.sigma * scale, mean_signal):
        images = np.concatenate([stripes.images for stripes in oblique]).transpose(1, 2, 0)
        pattern = StripePattern(
            images - images[mask].mean(axis=0),  # which keeps each band's total
            noise.color_spectra(np.hstack([stripes.spectra for stripes in oblique]).T),
            {int(band): stripes.angle for stripes in reversed(oblique) for band in stripes.bands},
        )
    if not (has_shared or pattern):
        return None
    return replace(parameters, columns=lines[0], rows=lines[1], pattern=pattern)


def _add_shared_stripes(
    defects: LineDefects, shared: SharedStripes, parameters: EncoderParameters
) -> LineDefects:
    gain, zero_level = 1 / (1 + shared.gains[:, None]), parameters.normalization.zero_level
    offsets = parameters.noise.color_spectra(shared.offsets.T @ parameters.subspace.basis.T)
    errors = offsets + shared.gains[:, None] * (parameters.subspace.mean + zero_level)
    return replace(
        defects,
        gain=defects.gain * gain,
        bias=(defects.bias - offsets) * gain + zero_level * (gain - 1),
        is_striped=defects.is_striped | shared.affects_all_bands,
        variance=defects.variance + shared.error_ratio * np.square(errors).mean(axis=0),
    )
