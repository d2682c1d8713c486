"""Grids of labelled pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.atomic import write_atomically

_PANEL_INCHES = 3.0


def stretch_contrast(image: Array, like: Array | None = None) -> Array:
    """Scale to 0 to 1, by each channel's 1st and 99th percentile in `like` or the image."""
    low, high = np.nanpercentile(image if like is None else like, [1, 99], axis=(0, 1))
    scaled: Array = np.clip((image - low) / np.where(high > low, high - low, 1), 0, 1)
    return scaled


def save_grid(path: Path, rows: Sequence[Mapping[str, Array]]) -> None:
    """Save a grid of images. Each row maps titles to grey or colour images in 0 to 1."""
    columns = max(map(len, rows))
    size = (_PANEL_INCHES * columns, (_PANEL_INCHES + 0.3) * len(rows))
    figure = Figure(figsize=size, layout="constrained")
    for row, panels in enumerate(rows):
        for column, (title, image) in enumerate(panels.items()):
            axes = figure.add_subplot(len(rows), columns, row * columns + column + 1)
            axes.imshow(image.clip(0, 1), cmap="gray", vmin=0, vmax=1)
            axes.set_title(title, fontsize=10)
            axes.set_axis_off()
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png")
    print(f"Wrote {path}")
