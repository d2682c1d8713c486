"""Fits the outlier model's exceptions: outliers whose distribution shows them to be scene.

Defects are independent between bands.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.core.statistics import compute_median
from fidnet_runtime.estimation.stuck_values import MIN_LINE_LENGTH
from fidnet_runtime.inference.parameters import Lines, OutlierParameters, StuckValues
from fidnet_runtime.inference.rows import InputRows, RepairedRows
from fidnet_runtime.pipeline.section import Section

MIN_RECURRENCE_COUNT = 6  # pixels
MIN_EXTREME_MAGNITUDE = 3.0  # in the normalized unit
MAX_EXAMINED_COUNT = 10_000  # more outliers are a property of the noise
MAX_OUTLIER_FRACTION = 0.03  # the factor model's sample holds a material that is more frequent
NULL_COUNT_FACTOR = 3  # with MIN_RECURRENCE_COUNT more, chance exceeds it once in 100,000 tests
MAX_MISSED_FRACTION = 1e-3  # of the pixels with outliers, which pass for a rare material
MIN_PIXEL_OUTLIER_RATE = 0.003  # a few rows may show none of so many


@dataclass(frozen=True)
class OutlierList:
    """The active band and the column of each outlier, and its values in the normalized unit.

    Attributes:
        companion_mask: (outliers, bands), the other bands in which that pixel is an outlier.
    """

    bands: Array
    columns: Array
    observed: Array
    companion_mask: Array


def fit_scene_outliers(
    section: Section,
    rows: InputRows,
    repaired: RepairedRows,
    lines: Lines,
    stuck: StuckValues,
    model: OutlierParameters,
) -> tuple[OutlierParameters, bool]:
    """Return `model` with partners and limits for the outliers of `repaired` that are scene.

    The second value says whether these may change any weight of `repaired`.
    """
    valid_count = section.valid_count[rows.normalization.active]
    rates = (valid_count - repaired.weight_sum) / valid_count.max()
    is_examined = (rates * valid_count.max() > 0.5) & ~stuck.radius.any(axis=0)
    outlier_count = np.count_nonzero(
        to_host(repaired.residual_weight)[:, 0][section.has_data] < 0.9999
    )
    max_run_count = _bound_run_count(outlier_count / section.pixel_count)
    if (outliers := _list_rare_outliers(rows, repaired, lines, rates, is_examined)) is None:
        return replace(model, max_run_count=max_run_count), False
    # A column with many outliers has a defect, so its outliers are not independent.
    keys = outliers.columns * len(rates) + outliers.bands
    is_scattered = np.bincount(keys)[keys] < MIN_LINE_LENGTH
    has_stripes = np.isin(np.arange(len(rates)), outliers.bands[~is_scattered])
    has_stripes |= (lines[0].is_partial | lines[0].is_dead).any(axis=0)
    partner_index, partner_minimum = model.partner_index.copy(), model.partner_minimum.copy()
    # Weak outliers may be noise, among which the strong ones would not stand out.
    for minimum in (MIN_EXTREME_MAGNITUDE, -np.inf):
        bands, partners = _find_partners(
            outliers, is_scattered & (outliers.observed > minimum), rates
        )
        partner_index[bands] = partners
        partner_minimum[bands] = np.where(
            rates[bands] < MAX_OUTLIER_FRACTION, minimum, MIN_EXTREME_MAGNITUDE
        )
    fitted: dict[str, Any] = {
        "row_support": 1.0 * (~has_stripes & (rates < MAX_OUTLIER_FRACTION)),
        "partner_index": partner_index,
        "partner_minimum": partner_minimum,
        "max_run_count": max_run_count,
    }
    is_same = all(np.array_equal(value, getattr(model, name)) for name, value in fitted.items())
    return replace(model, **fitted), not is_same


def _bound_run_count(pixel_fraction: float) -> Array:
    """Return how many outliers chance gives a pixel, if `pixel_fraction` of them have any.

    Independent defects have a Poisson count.
    """
    if pixel_fraction > 0.5:
        return np.array([np.inf])
    rate = -math.log(1 - max(pixel_fraction, MIN_PIXEL_OUTLIER_RATE))
    probabilities = np.cumprod(rate / np.arange(1, 10)) / math.expm1(rate)
    return np.array([1.0 + np.count_nonzero(1 - probabilities.cumsum() > MAX_MISSED_FRACTION)])


def _list_rare_outliers(
    source: InputRows, repaired: RepairedRows, lines: Lines, rates: Array, is_examined: Array
) -> OutlierList | None:
    """Among a band's many outliers, only those far above its range count as rare."""
    active = source.normalization.active
    center, scale = source.normalization.center[active], source.normalization.scale[active]
    is_sparse = rates < MAX_OUTLIER_FRACTION
    is_examined = is_examined & (
        is_sparse | (source.maximum[active] > center + MIN_EXTREME_MAGNITUDE * scale)
    )
    if not is_examined.any():
        return None
    rows, columns = np.nonzero(to_host(repaired.is_repaired)[:, 0])
    is_outlier = to_host(repaired.weight[rows, :, columns] < 0.5)
    is_outlier &= ~(lines[0].is_dead[columns] | lines[1].is_dead[rows])
    has_outlier = (is_outlier & is_examined).any(axis=1)
    rows, columns, is_outlier = rows[has_outlier], columns[has_outlier], is_outlier[has_outlier]
    spectra = (to_host(source.values[rows, :, columns])[:, active] - center) / scale
    is_outlier &= np.isfinite(spectra)
    pixels, bands = np.nonzero(
        is_outlier & is_examined & (is_sparse | (spectra > MIN_EXTREME_MAGNITUDE))
    )
    if not 0 < len(pixels) <= MAX_EXAMINED_COUNT:
        return None
    companion_mask = is_outlier[pixels] & (np.arange(len(active)) != bands[:, None])
    return OutlierList(bands, columns[pixels], spectra[pixels, bands], companion_mask)


def _find_partners(outliers: OutlierList, is_examined: Array, rates: Array) -> tuple[Array, Array]:
    """Return the pairs of bands whose outliers hit the same pixels, as cosmic rays do not."""
    bands, slots = np.unique(outliers.bands, return_inverse=True)
    members = ((slots == np.arange(len(bands))[:, None]) & is_examined).astype("f4")
    pair_counts = members @ outliers.companion_mask.astype("f4")
    totals = members.sum(1, keepdims=True)
    # A hot or bright pixel has outliers in most bands.
    expected = compute_median(pair_counts) + totals * rates
    pair_counts *= pair_counts >= np.maximum(
        totals / 3, MIN_RECURRENCE_COUNT + NULL_COUNT_FACTOR * expected
    )
    has_partner = pair_counts.any(axis=1)
    return bands[has_partner], pair_counts[has_partner].argmax(axis=1)
