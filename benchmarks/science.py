"""Whether faint and narrow features survive denoising, with the targets."""

from collections import defaultdict
from pathlib import Path

import click
import numpy as np

from detectors import center_spectra, compute_auc, compute_precision
from fidnet.data.scenes import ReadOptions, read_scene
from fidnet.evaluation import metrics
from fidnet_runtime import Denoiser
from fidnet_runtime.cli.base import PATH, Command
from fidnet_runtime.cli.tables import format_table
from fidnet_runtime.core.arrays import Array, to_bands_first, to_layout

SIGMAS = (2 / 255, 10 / 255)
_FULL_EXTENT = 10**6
_KEPT_NOISE = 0.2
# Each measure's least and most allowed value.
TARGETS = {
    "absorption in 4 x 4 pixels, kept": (0.8, None),
    "absorption in 16 scattered pixels, kept": (0.8, None),
    "absorption down one column, kept": (0.8, None),
    "plume, kept": (0.8, None),
    "plume's AUC, change with the input's covariance": (-0.02, None),
    "plume's AUC, change with its own, loaded by 1e-4": (-0.02, None),
    "plume's AUC, change with its own, unloaded": (-0.02, None),
    f"plume's AUC, the same with --keep-noise {_KEPT_NOISE}": (-0.02, None),
    "road along a column, kept": (0.95, None),
    "road along a row, kept": (0.95, None),
    "field edge, kept": (0.95, None),
    "saturated samples changed": (None, 0),
    "worst band's shift after clipping at 0, in sigmas": (None, 0.1),
    "worst band's shift, in sigmas": (None, 0.1),
    "second pass over first": (None, 0.1),
    "correlated noise, estimate over truth": (0.75, 1.25),
    "correlated noise, gain in dB": (5, None),
    "2% gain errors shared by all bands, loss in dB": (None, None),
    "within 4 pixels of a no-data sample, loss in dB": (None, 0.3),
}


def compute_psnr(cube: Array, clean: Array) -> float:
    return metrics.compute_psnr(to_bands_first(cube, "hwb"), to_bands_first(clean, "hwb"))


class Trial:
    """Plants features in a clean cube, and compares with the same noise without them."""

    def __init__(self, denoiser: Denoiser, clean: Array, sigma: float, seed: int) -> None:
        self._denoise, self._clean, self._sigma = denoiser, clean, sigma
        self._rng = np.random.RandomState(seed)
        self._noisy = (clean + self._rng.normal(0, sigma, clean.shape)).astype(np.float32)
        self._plain = denoiser(self._noisy)

    def measure(self) -> list[float]:
        """Return the measures in the order of `TARGETS`."""
        parts = (
            self._measure_absorptions,
            self._measure_plume,
            self._measure_roads,
            self._measure_levels,
            self._measure_other_faults,
        )
        return [float(value) for part in parts for value in part()]

    def _draw_index(self, *sizes: int) -> tuple[slice, ...]:
        max_starts = np.maximum(np.subtract(self._clean.shape, sizes), 0)
        starts = self._rng.randint(max_starts + 1)
        return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))

    def _create_absorption(self, depth: float, *sizes: int) -> Array:
        feature = np.zeros_like(self._noisy)
        feature[self._draw_index(*sizes)] = -depth * self._sigma
        return feature

    def _measure_retention(self, feature: Array) -> float:
        change = self._denoise(self._noisy + feature) - self._plain
        return float(np.vdot(change, feature) / np.vdot(feature, feature))

    def _measure_absorptions(self) -> list[float]:
        scattered = np.zeros_like(self._noisy)
        rows, columns = (self._rng.randint(size, size=16) for size in scattered.shape[:2])
        scattered[rows, columns, self._draw_index(1, 1, 3)[2]] = -4 * self._sigma
        return list(
            map(
                self._measure_retention,
                (
                    self._create_absorption(4, 4, 4, 3),
                    scattered,
                    self._create_absorption(4, _FULL_EXTENT, 1, 3),
                ),
            )
        )

    def _measure_plume(self) -> list[float]:
        feature = self._create_absorption(0.5, 20, 20, 20)
        noisy, target = self._noisy + feature, feature.min(axis=(0, 1))
        denoised = self._denoise(noisy)
        with_kept_noise = Denoiser(self._denoise.backend, keep_noise=_KEPT_NOISE)(noisy)

        def score_matched_filter(cube: Array, weights: Array) -> float:
            return compute_auc(center_spectra(cube) @ weights @ target, -feature.min(axis=2))

        after = [
            score_matched_filter(denoised, compute_precision(noisy)),
            score_matched_filter(denoised, compute_precision(denoised, 1e-4)),
            score_matched_filter(denoised, compute_precision(denoised)),
            score_matched_filter(with_kept_noise, compute_precision(with_kept_noise)),
        ]
        return [
            self._measure_retention(feature),
            *(np.array(after) - score_matched_filter(noisy, compute_precision(noisy))),
        ]

    def _measure_roads(self) -> list[float]:
        """Roads are paved with a bright material of the scene, and the field is a third darker."""
        spectra = self._clean.reshape(-1, self._clean.shape[2])
        paving = spectra[np.argsort(spectra.sum(axis=1))[len(spectra) * 98 // 100]]
        kept = []
        for sizes in ((_FULL_EXTENT, 1, _FULL_EXTENT), (1, _FULL_EXTENT, _FULL_EXTENT)):
            feature, index = np.zeros_like(self._noisy), self._draw_index(*sizes)
            feature[index] = paving - self._clean[index]
            kept.append(self._measure_retention(feature))
        edge, field = self._clean.shape[1] // 2, np.zeros_like(self._noisy)
        field[:, edge:] = -self._clean[:, edge:] / 3
        change = self._denoise(self._noisy + field) - self._plain
        step, planted = (
            part[:, edge].mean() - part[:, edge - 1].mean() for part in (change, field)
        )
        return [*kept, float(step / planted)]

    def _measure_levels(self) -> list[float]:
        top, bottom = np.quantile(self._clean, [0.97, 0.1]).astype(np.float32)
        changed = self._denoise(np.minimum(self._noisy, top))[self._noisy >= top] != top
        clipped = np.maximum(self._noisy - bottom, 0)
        first, second = self._plain - self._noisy, self._denoise(self._plain) - self._plain
        shifts = (
            np.abs(change.mean(axis=(0, 1))).max()
            for change in (self._denoise(clipped) - clipped, first)
        )
        return [
            changed.mean(),
            *(shift / self._sigma for shift in shifts),
            second.std() / first.std(),
        ]

    def _measure_other_faults(self) -> list[float]:
        clean, white = self._clean, self._noisy - self._clean
        shared = (np.roll(white, 1, axis=2) + 2 * white + np.roll(white, -1, axis=2)) / 6**0.5
        result = self._denoise.run(clean + shared)
        striped = clean * self._rng.normal(1, 0.02, (clean.shape[1], 1)) + white
        with_nodata, is_adjacent = self._noisy.copy(), np.zeros(clean.shape[:2], bool)
        is_adjacent[26:64, 26:64] = True
        is_adjacent[30:60, 30:60] = False
        with_nodata[30:60, 30:60] = np.nan
        whole, near = (
            compute_psnr(cube[is_adjacent][None], clean[is_adjacent][None])
            for cube in (self._plain, self._denoise(with_nodata))
        )
        return [
            np.median(result.findings.noise) / shared.std(),
            compute_psnr(result.cube, clean) - compute_psnr(clean + shared, clean),
            compute_psnr(self._plain, clean) - compute_psnr(self._denoise(striped), clean),
            whole - near,
        ]


@click.command(cls=Command)
@click.argument("clean", nargs=-1, type=PATH, required=True)
@click.option("--model", type=PATH)
@click.option("--repeats", type=click.IntRange(1), default=2, show_default=True)
def main(clean: tuple[Path, ...], model: Path | None, repeats: int) -> None:
    """Each CLEAN cube, of at least 64 x 64 pixels, is tried at two levels of noise."""
    denoiser, results = Denoiser(model), defaultdict(list)
    for index, path in enumerate(clean):
        cube = np.ascontiguousarray(to_layout(read_scene(path, ReadOptions()), "hwb"))
        for seed, sigma in enumerate(SIGMAS * repeats):
            measured = Trial(denoiser, cube, sigma, 100 * index + seed).measure()
            for name, value in zip(TARGETS, measured, strict=True):
                results[name].append(value)
    rows = []
    for name, values in results.items():
        minimum, maximum = TARGETS[name]
        met = sum(
            (minimum is None or value >= minimum) and (maximum is None or value <= maximum)
            for value in values
        )
        figures = (f"{figure(values):.3f}" for figure in (np.mean, np.min, np.max))
        rows.append(
            (name, *figures, "-" if minimum is maximum is None else f"{met} of {len(values)}")
        )
    print(format_table(("measure", "mean", "least", "most", "on target"), rows))


if __name__ == "__main__":
    main()
