"""Bands as pictures."""

import numpy as np
from PIL import Image, ImageColor

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.quality import QualityFlag

_NODATA_COLOR = (70, 40, 90)
_TRUE_COLOR_WAVELENGTHS, _WAVELENGTH_TOLERANCE = (640, 550, 460), 50  # nanometres
# Of several flags, the first is shown.
FLAG_COLORS = {
    QualityFlag.NO_DATA: "#46285a",
    QualityFlag.SATURATED: "#f0e442",
    QualityFlag.FILLED: "#cc79a7",
    QualityFlag.REPLACED: "#d55e00",
    QualityFlag.RESTORED: "#009e73",
    QualityFlag.DESTRIPED: "#56b4e9",
    QualityFlag.UNCHANGED: "#999999",
}


def draw_flags(flags: Array) -> Image.Image:
    pixels = np.full((*flags.shape, 3), 240, np.uint8)
    for flag, color in reversed(FLAG_COLORS.items()):
        pixels[flags & int(flag) > 0] = ImageColor.getrgb(color)
    return Image.fromarray(pixels)


def compute_display_range(image: Array) -> tuple[float, float]:
    valid = image[np.isfinite(image)]
    low, high = np.quantile(valid, [0.01, 0.99]) if valid.size else (0, 1)
    return float(low), float(high if high > low else low + (abs(low) or 1))


def render_band(image: Array, limits: tuple[float, float]) -> Image.Image:
    """Render one band, whose no-data samples are NaN."""
    low, high = limits
    gray = np.nan_to_num((image - low) / (high - low)).clip(0, 1) * 255
    nodata_mask, pixels = np.isnan(image), gray.round()
    if nodata_mask.any():
        pixels = np.where(nodata_mask[..., None], _NODATA_COLOR, pixels[..., None])
    return Image.fromarray(pixels.astype(np.uint8))


def render_comparison(before: Array, after: Array) -> list[Image.Image]:
    """Render all images at one contrast, so that the removed part is shown to scale."""
    low, high = compute_display_range(before)
    around_zero = (low - high) / 2, (high - low) / 2
    return [
        render_band(before, (low, high)),
        render_band(after, (low, high)),
        render_band(before - after, around_zero),
    ]


def select_composite_bands(wavelengths: Array | None, has_signal: Array) -> list[int]:
    """Red, green and blue if the cube has them, or else three bands from all over its spectrum."""
    available = np.flatnonzero(has_signal) if has_signal.any() else np.arange(len(has_signal))
    for unit in (1, 1000) if wavelengths is not None else ():  # nanometres, or micrometres
        distances = abs(
            unit * np.asarray(wavelengths)[available] - np.array(_TRUE_COLOR_WAVELENGTHS)[:, None]
        )
        if distances.min(axis=1).max() < _WAVELENGTH_TOLERANCE:
            return list(available[distances.argmin(axis=1)].tolist())
    return list(available[(len(available) * np.array([0.75, 0.4, 0.1])).astype(int)].tolist())


def render_composite(images: Array, limits: list[tuple[float, float]]) -> Image.Image:
    """Three bands as red, green and blue."""
    planes = [render_band(*pair).convert("RGB") for pair in zip(images, limits, strict=True)]
    return Image.merge("RGB", [plane.getchannel(index) for index, plane in enumerate(planes)])
