"""Tensor operations that the pipeline modules share."""

import torch
from torch import Tensor

from fidnet_runtime.training_api import CELL_SIDE


def sum_neighbors(values: Tensor, axis: int) -> Tensor:
    """Return the sum of each element's two neighbours along `axis`, with zeros beyond the ends."""
    size, padding = values.shape[axis], torch.zeros_like(values.narrow(axis, 0, 1))
    padded = torch.cat([padding, values, padding], axis)
    return padded.narrow(axis, 0, size) + padded.narrow(axis, 2, size)


def sum_cell_rows(values: Tensor) -> Tensor:
    """Return the (cell rows, channels, columns) sums of (rows, channels, columns).

    ONNX Runtime's product with ones is several times faster than its sum along a middle axis.
    """
    _, channel_count, column_count = values.shape
    strips = values.reshape(-1, CELL_SIDE, channel_count * column_count)
    return (values.new_ones(1, CELL_SIDE) @ strips).reshape(-1, channel_count, column_count)


def sum_cells(values: Tensor) -> Tensor:
    """Return the (cell rows, cell columns, channels) sums of (rows, channels, columns)."""
    strips = sum_cell_rows(values)
    cells = values.new_ones(1, CELL_SIDE) @ strips.reshape(-1, CELL_SIDE).T
    return cells.reshape(*strips.shape[:2], -1).mT


def sum_pixels(values: Tensor) -> Tensor:
    """Sum (rows, channels, columns) over all pixels."""
    return values.sum(2).sum(0)


def apply_ramp(values: Tensor, threshold: float, width: float) -> Tensor:
    """Return a step from 0 to 1 that is centred on `threshold`, and linear over `width`."""
    return (values * (1 / width) + (0.5 - threshold / width)).clamp(0, 1)
