"""The sums that the runtime's estimators need. `filled` is 0 at pixels without data."""

import torch
from torch import Tensor, nn

from fidnet.pipeline.operations import sum_cells


class CountMaxima(nn.Module):
    """Returns each row's highest count, and how many samples equal it and are within 0.5% of it."""

    def forward(self, counts: Tensor, is_bad: Tensor) -> tuple[Tensor]:
        limit = (1 - is_bad) * torch.finfo(torch.float32).max
        samples = torch.where(counts.abs() < limit, counts, -1e30).flatten(1)
        top = samples.amax(1, True)
        below = [(samples < level).float().sum(1, True) for level in (top, 0.995 * top - 1)]
        return (torch.cat([top, *(samples.shape[1] - count for count in below)], 1),)


class SumLines(nn.Module):
    """Sums segments of each column and of each row. The pooling matrices select the segments."""

    def forward(
        self, filled: Tensor, row_pooling: Tensor, column_pooling: Tensor
    ) -> tuple[Tensor, Tensor]:
        column_sums = (row_pooling.T @ filled.flatten(1)).reshape(-1, *filled.shape[1:])
        return column_sums, filled @ column_pooling.T


class SumCells(nn.Module):
    def forward(self, filled: Tensor) -> tuple[Tensor]:
        return (sum_cells(filled),)
