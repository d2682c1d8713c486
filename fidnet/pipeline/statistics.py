"""The sums that the runtime's estimators need. `filled` is 0 at pixels without data."""

from torch import Tensor, nn

from fidnet.pipeline.operations import sum_cells


class SumSamples(nn.Module):
    """Sums each cell, and the segments of each column and row that the pooling matrices select."""

    def forward(
        self, filled: Tensor, row_pooling: Tensor, column_pooling: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        column_sums = (row_pooling.T @ filled.flatten(1)).reshape(-1, *filled.shape[1:])
        return sum_cells(filled), column_sums, filled @ column_pooling.T
