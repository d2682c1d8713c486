"""Runs a network of bands, such as the paper's, on values in any unit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fidnet_runtime.bands.limit import compute_energies, limit_to_noise
from fidnet_runtime.bands.noise import estimate_noise_variance
from fidnet_runtime.bands.scaling import estimate_scale
from fidnet_runtime.core.arrays import Array, Float32Array, split_into_blocks
from fidnet_runtime.core.devices import to_device
from fidnet_runtime.core.nodata import to_float_with_nan
from fidnet_runtime.core.statistics import count_by_band
from fidnet_runtime.findings import Findings, Layers, SectionTask
from fidnet_runtime.tiling.tiles import Predictor, Tiling
from fidnet_runtime.tiling.windows import MAX_SECTION_WIDTH, WindowConfig

# Its tiles shrink to fit any section. The network takes nearly all the time and memory, and
# fills every core by itself.
_SECTIONS = WindowConfig(
    MAX_SECTION_WIDTH,
    tile=48,
    max_uncut_side=64,
    overlap=8,
    ends_at_changes=False,
    is_parallel=False,
)
_MIN_RESIDUAL_FRACTION = 0.05  # of the noise's variance, which is known no more exactly


@dataclass(frozen=True)
class BandPipeline:
    """With `plain`, the result is the network's own output on the values as they are."""

    tiling: Tiling
    plain: bool = False
    sections: WindowConfig = _SECTIONS

    def start_run(self, _: object, network: Predictor) -> Callable[[], SectionTask]:
        """Return the factory of the tasks of one cube's sections, which are independent."""

        def run_task(samples: Array) -> tuple[Layers, Findings]:
            values, findings = self.denoise(to_float_with_nan(samples), network)
            return (values,), findings

        return lambda: run_task

    def denoise(self, cube: Array, network: Predictor) -> tuple[Array, Findings]:
        findings = Findings.create_empty(cube.shape)
        valid = ~np.isnan(cube)
        findings.samples += count_by_band(valid)
        findings.signal_samples += findings.samples
        if self.plain:
            denoised = self.tiling.apply(network, _fill_nodata(cube, findings.samples))
            np.copyto(cube, denoised, where=valid)
            return cube, findings
        scale = estimate_scale(cube)
        unit = scale.to_unit(cube)
        removed = self.tiling.apply(network, _fill_nodata(unit, findings.samples))
        np.subtract(unit, removed, out=removed)
        variance = estimate_noise_variance(unit)
        limit_to_noise(removed, variance)
        for block in split_into_blocks(cube):
            cube[block] -= removed[block].astype(np.float64) * scale.span
        findings.noise = np.sqrt(variance) * scale.span
        residual_variance = np.maximum(
            variance - compute_energies(removed) / findings.samples.clip(1),
            _MIN_RESIDUAL_FRACTION * variance,
        )
        findings.error_left = np.sqrt(residual_variance) * scale.span
        return cube, findings


def _fill_nodata(cube: Array, counts: Array) -> Float32Array:
    """Replace no-data samples by their band's mean, since a NaN would spread over its tile."""
    filled = cube.astype(np.float32, order="C")
    if counts.min() < cube[0].size:
        means = np.nansum(filled, axis=(1, 2), dtype="f8") / to_device(counts.clip(1), like=cube)
        np.copyto(filled, means[:, None, None], where=np.isnan(filled))
    return filled
