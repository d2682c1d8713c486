"""The bundled cube, and a picture of it before and after."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.model.file import DEFAULT_MODEL
from fidnet_runtime.report.pictures import render_comparison

CREDIT = "Indian Pines, AVIRIS 1992: Baumgardner, Biehl and Landgrebe, Purdue University, CC BY 3.0"
DEMO_FILE = DEFAULT_MODEL.with_name("indian_pines.npz")
_BANDS = (1, 103, 144, 199)
_ZOOM, _GAP, _MARGIN, _CAPTION = 2, 6, 78, 26


def load_demo_cube() -> Array:
    with np.load(DEMO_FILE) as archive:
        return np.asarray(archive["cube"])


def draw_comparison(noisy: Array, denoised: Array) -> Image.Image:
    side = len(noisy) * _ZOOM
    pitch = side + _GAP
    page = Image.new("RGB", (_MARGIN + len(_BANDS) * pitch, 3 * pitch + 2 * _CAPTION), "white")
    canvas, font = ImageDraw.Draw(page), ImageFont.load_default(15)
    for row, label in enumerate(("before", "after", "removed")):
        canvas.text((_MARGIN - 8, _CAPTION + row * pitch + side / 2), label, "black", font, "rm")
    for column, band in enumerate(_BANDS):
        left = _MARGIN + column * pitch
        canvas.text((left + side / 2, _CAPTION / 2), f"band {band}", "black", font, "mm")
        for row, picture in enumerate(render_comparison(noisy[..., band], denoised[..., band])):
            enlarged = picture.resize((side, side), Image.Resampling.NEAREST)
            page.paste(enlarged, (left, _CAPTION + row * pitch))
    canvas.text(
        (_MARGIN, page.height - _CAPTION / 2), CREDIT, "dimgrey", ImageFont.load_default(13), "lm"
    )
    return page
