"""Tensor operations that the pipeline modules share."""

import torch
from torch import Tensor

from fidnet_runtime.training_api import CELL_SIDE


def sum_neighbors(values: Tensor, axis: int) -> Tensor:
    """Return the sum of each element's two neighbours along `axis`, with zeros beyond the ends."""
    size, padding = values.shape[axis], torch.zeros_like(values.narrow(axis, 0, 1))
    padded = torch.cat([padding, values, padding], axis)
    return padded.narrow(axis, 0, size) + padded.narrow(axis, 2, size)


def sum_cells(values: Tensor) -> Tensor:
    """Return the (cell rows, cell columns, channels) sums of (rows, channels, columns)."""
    _, channel_count, column_count = values.shape
    strips = values.reshape(-1, CELL_SIDE, channel_count * column_count).sum(1)
    pixels = strips.reshape(-1, channel_count, column_count).mT
    cells = pixels.reshape(-1, CELL_SIDE, channel_count).sum(1)
    return cells.reshape(strips.shape[0], -1, channel_count)


def sum_pixels(values: Tensor) -> Tensor:
    """Sum (rows, channels, columns) over all pixels."""
    return values.sum(2).sum(0)


def apply_ramp(values: Tensor, threshold: float, width: float) -> Tensor:
    """Return a step from 0 to 1 that is centred on `threshold`, and linear over `width`."""
    return (values * (1 / width) + (0.5 - threshold / width)).clamp(0, 1)
