"""Whether a result may be rounded back to its source's integer type."""

from typing import Any

import numpy as np

from fidnet_runtime.core.statistics import QUANTIZATION_VARIANCE
from fidnet_runtime.findings import Findings
from fidnet_runtime.tiling.sections import Rows

_FLOAT32_RANGE = 2**20  # up to here, float32 resolves an eighth of a count


def choose_finer_dtype(rows: Rows[Findings], dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """Return the float type that these rows of integers need, if `dtype` is too coarse for them."""
    is_integer = dtype.kind in "iu"
    if is_integer and not any(_is_rounding_dominant(findings) for _, findings in rows.diagnostics):
        return None
    counts = np.ma.getdata(rows.original)
    is_large = counts.itemsize > 2 and max(int(counts.max()), -int(counts.min())) > _FLOAT32_RANGE
    required = np.dtype(np.float64 if is_large else np.float32)
    return required if is_integer or required.itemsize > dtype.itemsize else None


def _is_rounding_dominant(findings: Findings) -> bool:
    """Return whether rounding would add more error than remains, on average over the bands."""
    variance = findings.noise**2
    # The noise must add up to at least one count.
    has_noise = (variance * findings.samples > 0.5) & (findings.error_left > 0)
    added = np.minimum(QUANTIZATION_VARIANCE, variance)  # at worst, rounding restores the noise
    ratios = added[has_noise] / findings.error_left[has_noise] ** 2
    return bool(ratios.sum() > len(ratios))
