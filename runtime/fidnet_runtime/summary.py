"""A run's findings in a few sentences, for the command, the JSON, the report and notebooks."""

import html
from collections.abc import Iterable

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.findings import Findings

_MAX_SHOWN_COUNT = 8
_NULL_RESTORED_FRACTION = 1e-3  # of a band's samples
_LOW_REPLACED_FRACTION = 1e-4  # fewer are given as a count
_HIGH_REPLACED_FRACTION = 0.05
_MIN_STRUCTURE = 0.25  # a correlation between neighbouring pixels; the eye sees about this much


def summarize_findings(findings: Findings) -> list[str]:
    """Return sentences on the noise, the repairs, and whether only noise was removed."""
    if not (findings.error_left > 0).any():
        return [
            "No noise was measured, because the cube is too small, too flat or already free of "
            "noise, or --plain was used.",
            *describe_calibration(findings),
        ]
    return [
        _describe_noise(findings),
        *describe_calibration(findings),
        *(describe_repairs(findings) or ["Nothing needed repair."]),
        *_describe_removed(findings),
    ]


class SummaryMixin:
    """A result that has a verdict, and shows it in a notebook."""

    findings: Findings

    @property
    def verdict(self) -> list[str]:
        """A few sentences on the noise, the repairs, and whether only noise was removed."""
        return summarize_findings(self.findings)

    def _repr_html_(self) -> str:
        return "".join(f"<p>{html.escape(sentence)}</p>" for sentence in self.verdict)


def _describe_noise(findings: Findings) -> str:
    is_denoised = findings.error_left > 0
    noise, contrast = findings.noise[is_denoised], findings.contrast[is_denoised]
    residual_fraction = np.median(findings.error_left[is_denoised] / noise)
    noisiest_band = int(np.argmax(findings.noise * is_denoised))
    fraction = (
        f", or {_format_percent(np.median(noise / contrast))} of its spread"
        if contrast.all()
        else ""
    )
    return (
        f"The noise had a standard deviation of {_format_number(np.median(noise))} in a typical "
        f"band{fraction}, and at most {_format_number(findings.noise[noisiest_band])} in band "
        f"{noisiest_band}. An estimated {_format_percent(residual_fraction)} of that is left."
    )


def describe_calibration(findings: Findings) -> list[str]:
    sentences = []
    if findings.exposure_ratio != 1:
        sentences.append(
            f"Scaled by {findings.exposure_ratio:.4g}, the white reference's integration time "
            "over that of the rows."
        )
    if findings.uncalibrated.any():
        sentences.append(
            "Left as no-data samples, because the white reference is saturated there: parts of "
            f"{_format_bands(findings.uncalibrated)}."
        )
    return sentences


def describe_repairs(findings: Findings) -> list[str]:
    action = "Left in" if findings.leaves_lines else "Corrected"
    sentences = [f"{action}: {lines}." for lines in describe_stripes(findings)]
    if pixels := findings.dead_pixels:
        sentences.append(
            f"{'Left in' if findings.leaves_lines else 'Filled in'}: {format_pixels(pixels)}."
        )
    fractions = findings.replaced / findings.samples.clip(1)
    fraction = findings.replaced.sum() / max(findings.samples.sum(), 1)
    if fraction > _LOW_REPLACED_FRACTION:
        is_high = fractions > _HIGH_REPLACED_FRACTION
        location = (
            f", and up to {_format_percent(fractions.max())} in {_format_bands(is_high)}"
            if is_high.any()
            else ""
        )
        sentences.append(
            f"Replaced as outliers: {_format_percent(fraction)} of all samples{location}."
        )
    elif count := int(findings.replaced.sum()):
        sentences.append(f"Replaced as outliers: {count:,} sample{'s' * (count > 1)}.")
    if findings.has_fill:
        sentences.append("Left alone: pixels that look like fill; --nodata marks any others.")
    if len(empty := findings.bands_without_signal):
        sentences.append(
            f"No signal was found in band{'s' * (len(empty) > 1)} {format_ranges(empty)}."
        )
    return sentences


def describe_stripes(findings: Findings) -> list[str]:
    phrases = []
    for noun, name, lines in (
        ("vertical stripes", "column", findings.columns & ~findings.dead),
        ("horizontal stripes", "row", findings.rows),
    ):
        indices = np.flatnonzero(lines.any(axis=0))
        if len(indices) > lines.shape[1] / 2:
            phrases.append(f"{noun} across the image in {_format_bands(lines.any(axis=1))}")
        elif len(indices):
            location = f"{name}{'s' * (len(indices) > 1)} {format_ranges(indices)}"
            phrases.append(f"{noun} at {location} in {_format_bands(lines.any(axis=1))}")
    if findings.oblique:
        angle = np.median(list(findings.oblique.values()))
        bands = _format_bands(np.isin(np.arange(len(findings.noise)), list(findings.oblique)))
        phrases.append(f"oblique stripes at {angle:.0f} degrees in {bands}")
    return phrases


def _describe_removed(findings: Findings) -> list[str]:
    fractions, sentences = findings.restored / findings.samples.clip(1), []
    if (is_restored := fractions > _NULL_RESTORED_FRACTION).any():
        fraction = _format_percent(fractions[is_restored].mean())
        sentences.append(
            f"Put back, because it did not look like noise: detail in {fraction} of the samples of "
            f"{_format_bands(is_restored)}."
        )
    for counts, reason in (
        (findings.noiseless, "no noise was measured"),
        (findings.rejected, "what would have been removed is not noise alone"),
    ):
        is_whole = (counts > 0) & (counts >= findings.samples)
        phrases = [
            extent + _format_bands(mask)
            for extent, mask in (("", is_whole), ("parts of ", (counts > 0) & ~is_whole))
            if mask.any()
        ]
        if phrases:
            sentences.append(f"Left unchanged, because {reason}: {', and '.join(phrases)}.")
    if (is_structured := findings.structure > _MIN_STRUCTURE).any():
        return [
            *sentences,
            f"What was removed from {_format_bands(is_structured)} is not noise alone: it shows "
            "patterns across neighbouring pixels, so look at it before you rely on fine detail "
            "there.",
        ]
    if findings.structure.any():
        sentences.append(
            f"{'Otherwise, what' if sentences else 'What'} was removed looks like noise alone."
        )
    return sentences


def _format_bands(mask: Array) -> str:
    bands = np.flatnonzero(mask)
    if len(bands) == len(mask) > 1:
        return "all bands"
    return f"band{'s' * (len(bands) > 1)} {format_ranges(bands)}"


def _format_number(value: float) -> str:
    return f"{float(f'{value:.2g}'):g}"


def _format_percent(fraction: float) -> str:
    return f"{_format_number(100 * fraction)}%"


def format_ranges(numbers: Iterable[int]) -> str:
    """Return text such as "0-3, 7", truncated if there are many ranges."""
    ordered = np.array(sorted(numbers))
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs if len(run)]
    hidden = sum(map(len, runs[_MAX_SHOWN_COUNT:]))
    return ", ".join(ranges[:_MAX_SHOWN_COUNT]) + (f" and {hidden} more" if hidden else "")


def format_pixels(pixels: list[tuple[int, int]]) -> str:
    """Return detector pixels as (column, band), truncated if there are many."""
    listed = ", ".join(map(str, pixels[:_MAX_SHOWN_COUNT])) + (
        ", ..." * (len(pixels) > _MAX_SHOWN_COUNT)
    )
    plural = "s" * (len(pixels) > 1)
    return f"{len(pixels)} dead or hot detector pixel{plural}, at (column, band) {listed}"
