"""What a run found in a cube, and did about it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fidnet_runtime.core.arrays import Array, BoolArray, Float64Array
from fidnet_runtime.tiling.windows import Window

COUNT_FIELDS = ("samples", "signal_samples", "replaced", "restored", "noiseless", "rejected")


@dataclass
class Findings:
    """What a run found. Arrays have a value for each band, and all indices count from 0.

    Attributes:
        columns: True at each (band, column) with a stripe or a dead line.
        rows: the same for each (band, row).
        dead: True at each (band, column) that measures nothing: a dead or hot detector pixel.
        oblique: for each band with stripes along scan lines, their angle in degrees.
        samples: the valid samples of each band.
        noise: each band's standard deviation in the cube's unit, without stripes and outliers.
        signal_samples: those in sections where the band holds more than noise.
        replaced: the samples that were replaced as outliers.
        restored: those that got back some of what was removed, because it did not look like noise.
        error_left: an estimate of the standard deviation of each band's remaining error; 0 where
            nothing was denoised.
        contrast: each band's standard deviation within a section, noise included.
        structure: the fraction of input minus output that looks like scene: its correlation between
            diagonal neighbours, or its squared correlation with the output.
        noiseless: the samples that were left unchanged, because no noise was measured in the band.
        rejected: those that were left unchanged, because more than noise would have been removed.
        leaves_lines: the stripes and dead lines were left in, because the user asked for that.
        uncalibrated: True for the bands that are no-data samples wherever the white reference is
            saturated.
        exposure_ratio: the white reference's integration time over the rows', which was corrected.
        has_fill: some pixels were taken for a fill that nothing declared, and left alone.
    """

    columns: BoolArray
    rows: BoolArray
    dead: BoolArray
    samples: Float64Array
    noise: Float64Array
    signal_samples: Float64Array
    replaced: Float64Array
    restored: Float64Array
    error_left: Float64Array
    contrast: Float64Array
    structure: Float64Array
    noiseless: Float64Array
    rejected: Float64Array
    uncalibrated: BoolArray
    oblique: dict[int, float] = field(default_factory=dict)
    exposure_ratio: float = 1.0
    has_fill: bool = False
    leaves_lines: bool = False

    @classmethod
    def create_empty(cls, shape: tuple[int, ...]) -> "Findings":
        bands, rows, columns = shape
        counts: dict[str, Any] = {name: np.zeros(bands) for name in COUNT_FIELDS}
        return cls(
            columns=np.zeros((bands, columns), bool),
            rows=np.zeros((bands, rows), bool),
            dead=np.zeros((bands, columns), bool),
            uncalibrated=np.zeros(bands, bool),
            noise=np.zeros(bands),
            error_left=np.zeros(bands),
            contrast=np.zeros(bands),
            structure=np.zeros(bands),
            **counts,
        )

    def add(self, sections: Iterable[tuple[Window, "Findings"]]) -> None:
        """Accumulate the findings of these windows of the cube."""
        for window, section in sections:
            self._add(section, window)

    def _add(self, section: "Findings", window: Window) -> None:
        top, left = window.rows.start, window.columns.start
        # What a section shares with the next ones is counted there.
        fraction = math.prod(
            1 - axis.overlap / max(1, axis.size) for axis in (window.rows, window.columns)
        )
        for name in COUNT_FIELDS:
            setattr(self, name, getattr(self, name) + np.rint(getattr(section, name) * fraction))
        rows = self.rows[:, top : top + section.rows.shape[1]]
        rows |= section.rows[:, : rows.shape[1]]  # a stream keeps none
        self.columns[:, left : left + section.columns.shape[1]] |= section.columns
        self.dead[:, left : left + section.dead.shape[1]] |= section.dead
        weight = np.rint(section.samples * fraction) / self.samples.clip(1)
        self.noise = _pool_sigmas(self.noise, section.noise, weight)
        self.error_left = _pool_sigmas(self.error_left, section.error_left, weight)
        self.contrast = _pool_sigmas(self.contrast, section.contrast, weight)
        self.structure += (section.structure - self.structure) * weight
        self.leaves_lines |= section.leaves_lines
        self.oblique |= section.oblique
        self.has_fill |= section.has_fill
        self.uncalibrated |= section.uncalibrated
        self.exposure_ratio = section.exposure_ratio

    @property
    def bands_without_signal(self) -> list[int]:
        """The bands that are flat, all no-data, or nothing but noise."""
        return _list_indices(self.signal_samples == 0)

    @property
    def dead_pixels(self) -> list[tuple[int, int]]:
        """The (column, band) of each dead or hot detector pixel."""
        return [(column, band) for column, band in np.argwhere(self.dead.T).tolist()]

    @property
    def striped_bands(self) -> list[int]:
        """The bands that have stripes or dead lines."""
        return sorted(
            {*_list_indices(self.columns.any(axis=1) | self.rows.any(axis=1)), *self.oblique}
        )

    def as_json(self) -> dict[str, Any]:
        def group_by_band(lines: Array) -> dict[str, list[int]]:
            return {
                str(band): _list_indices(lines[band]) for band in _list_indices(lines.any(axis=1))
            }

        return {
            "noise": self.noise.tolist(),
            "bands_without_signal": self.bands_without_signal,
            "striped_bands": self.striped_bands,
            "columns": group_by_band(self.columns),
            "rows": group_by_band(self.rows),
            "dead_pixels": self.dead_pixels,
            "oblique": {str(band): round(angle, 1) for band, angle in self.oblique.items()},
            "has_fill": self.has_fill,
            "replaced_share": (self.replaced / self.samples.clip(1)).tolist(),
            "restored_share": (self.restored / self.samples.clip(1)).tolist(),
            "noiseless_bands": _list_indices(self.noiseless),
            "rejected_bands": _list_indices(self.rejected),
            "uncalibrated_bands": _list_indices(self.uncalibrated),
            "exposure_ratio": self.exposure_ratio,
            "error_left": self.error_left.tolist(),
            "removed_structure": self.structure.tolist(),
        }


Layers = tuple[Array, ...]  # a section's denoised samples, and any annotations of the same shape
SectionTask = Callable[[Array], tuple[Layers, Findings]]


def _pool_sigmas(earlier: Array, later: Array, fraction: Array) -> Array:
    """Return the sigma of two parts, of which the later has `fraction` of the samples."""
    return np.asarray(np.hypot(earlier * np.sqrt(1 - fraction), later * np.sqrt(fraction)))


def _list_indices(mask: ArrayLike) -> list[int]:
    return [int(index) for index in np.flatnonzero(mask)]
