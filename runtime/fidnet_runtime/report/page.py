"""One self-contained page that shows what a run did, for those who have no clean reference."""

import base64
import io
import warnings
import zlib
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.findings import Findings
from fidnet_runtime.io import Target
from fidnet_runtime.report.excerpt import Excerpt
from fidnet_runtime.report.pictures import (
    FLAG_COLORS,
    compute_display_range,
    draw_flags,
    render_band,
    render_comparison,
    render_composite,
    select_composite_bands,
)
from fidnet_runtime.summary import summarize_findings

_SHOWN_BAND_COUNT, _LISTED_BAND_COUNT = 4, 10
_ERROR_STEPS_PER_OCTAVE = 8
_STEPS_PER_SIGMA, _NODATA_CODE = 16, 2**16 - 1  # the page holds its spectra as 16-bit steps


def write_report(path: Path, excerpt: Excerpt, target: Target, findings: Findings) -> None:
    before, after, metadata = excerpt.before, excerpt.after, target.metadata
    fraction = findings.noise / np.where(findings.contrast > 0, findings.contrast, np.inf)
    # A band of nothing but noise is the worst of all, but shows nothing.
    worst = np.lexsort((-fraction, findings.signal_samples == 0))
    shown = dict.fromkeys([*worst[:_SHOWN_BAND_COUNT], worst[np.count_nonzero(fraction) // 2]])
    axis = np.arange(len(before)) if metadata.wavelengths is None else metadata.wavelengths
    colors = select_composite_bands(metadata.wavelengths, findings.signal_samples > 0)

    def format_label(band: int) -> str:
        label = f"{axis[band]:g} {metadata.wavelength_units or ''}".strip()
        return f"Band {band}" if metadata.wavelengths is None else f"Band {band} ({label})"

    views = [
        (
            f"Colour: bands {', '.join(map(str, colors))}",
            _render_color(before[colors], after[colors]) + _draw_annotations(excerpt, colors),
        )
    ]
    views += [
        (
            format_label(band),
            _render_gray(before[band], after[band]) + _draw_annotations(excerpt, [band]),
        )
        for band in shown
    ]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fidnet_runtime.report", "."), autoescape=True
    )
    page = templates.get_template("page.html.j2").render(
        target=target,
        excerpt=excerpt,
        verdict=summarize_findings(findings),
        views=[(name, list(map(_encode_data_url, pictures))) for name, pictures in views],
        other_bands={band: format_label(band) for band in range(len(before)) if band not in shown},
        flag_colors={
            flag.name.lower().replace("_", " "): color
            for flag, color in FLAG_COLORS.items()
            if flag.name
        },
        worst=[
            (format_label(band), findings.noise[band], findings.error_left[band], fraction[band])
            for band in worst[:_LISTED_BAND_COUNT]
        ],
        data={
            "axis": np.nan_to_num(axis).tolist(),
            "axisName": "band"
            if metadata.wavelengths is None
            else metadata.wavelength_units or "wavelength",
            "noise": findings.noise.tolist(),
            "errorLeft": findings.error_left.tolist(),
            "corner": excerpt.corner,
            **_encode_spectra(before, after, findings.noise),
            "errors": excerpt.annotations
            and _encode_errors(excerpt.annotations.uncertainty, findings.noise),
            "errorStepsPerOctave": _ERROR_STEPS_PER_OCTAVE,
        },
    )
    path.write_text(page, "utf-8", "replace")


def _encode_spectra(before: Array, after: Array, noise: Array) -> dict[str, Any]:
    """Encode both cubes for the page's script: all low bytes, then all high bytes, deflated."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # about bands that are all no-data
        cubes = np.array([before, after])
        lowest, highest = (
            np.nan_to_num(reduce(cubes, axis=(0, 2, 3))) for reduce in (np.nanmin, np.nanmax)
        )
        steps = (
            np.maximum(noise / _STEPS_PER_SIGMA, (highest - lowest) / (_NODATA_CODE - 1)) + 1e-300
        )
        cubes -= lowest[:, None, None]
        cubes /= steps[:, None, None]
        counts = np.nan_to_num(cubes.round(out=cubes), False, _NODATA_CODE).astype("<u2")
    return {
        "shape": after.shape,
        "lowest": lowest.tolist(),
        "steps": steps.tolist(),
        "nodata": _NODATA_CODE,
        "samples": _deflate_to_text(counts.view("u1").reshape(-1, 2).T),
    }


def _encode_errors(uncertainty: Array, noise: Array) -> str:
    """Encode each error as one deflated byte, on a log scale with the noise at 128, or as 0."""
    with np.errstate(all="ignore"):
        steps = np.log2(uncertainty / noise[:, None, None]) * _ERROR_STEPS_PER_OCTAVE + 128
    codes = np.nan_to_num(steps).round().clip(0, 255).astype(np.uint8)
    return _deflate_to_text(codes)


def _deflate_to_text(codes: Array) -> str:
    """Return base64. Noise has runs but no repeated strings, so none are searched for."""
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return base64.b64encode(compressor.compress(codes.tobytes()) + compressor.flush()).decode()


def _draw_annotations(excerpt: Excerpt, bands: list[int]) -> list[Image.Image]:
    if excerpt.annotations is None:
        return []
    errors, flags = (layer[bands] for layer in excerpt.annotations)
    return [
        render_band(errors.max(axis=0), (0, compute_display_range(errors.max(axis=0))[1] or 1)),
        draw_flags(np.bitwise_or.reduce(flags)),
    ]


def _compute_symmetric_range(removed: Array) -> tuple[float, float]:
    limit = max(map(abs, compute_display_range(removed)))
    return -limit, limit


def _render_gray(before: Array, after: Array) -> list[Image.Image]:
    removed = before - after
    return [
        *render_comparison(before, after)[:2],
        render_band(removed, _compute_symmetric_range(removed)),
    ]


def _render_color(before: Array, after: Array) -> list[Image.Image]:
    limits, removed = list(map(compute_display_range, after)), before - after
    return [
        render_composite(before, limits),
        render_composite(after, limits),
        render_composite(removed, list(map(_compute_symmetric_range, removed))),
    ]


def _encode_data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
