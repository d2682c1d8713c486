"""Gathers the rows that the last check reads from a section's input and output."""

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.estimation.removed import (
    MIN_CLUSTERED_COUNT,
    RemovedCheck,
    RemovedRows,
    check_removed,
    measure_clustering,
)
from fidnet_runtime.inference.parameters import EncoderParameters
from fidnet_runtime.inference.reconstruction import Reconstruction
from fidnet_runtime.pipeline.section import Section

SAMPLE_PIXEL_COUNT = 1000  # give a correlation to 0.03
OUTLIER_PIXEL_COUNT = 8000  # hold enough outliers at a rate of 1%


def verify_section(
    section: Section, parameters: EncoderParameters, result: Reconstruction, has_destriped: bool
) -> RemovedCheck:
    """Test all bands of `result`."""
    (row_count, column_count), noise = section.shape, parameters.noise
    source, repaired = result.rows.source, result.rows.repaired
    normalization, output = source.normalization, result.output
    expansion, sources = normalization.build_expansion(), normalization.find_main_sources()
    sigma = np.sqrt(noise.sigma**2 @ expansion**2)
    center, gain, inverse_sigma = (
        vector.astype("f4")[:, None]
        for vector in (normalization.center, 1 / normalization.scale, 1 / sigma.clip(1e-20))
    )
    columns, row_defects = parameters.get_lines(row_count)
    # The corrections of a band that has any significant stripe count as declared.
    is_declared = (
        columns.is_striped.any(axis=0) | row_defects.is_striped.any(axis=0)
    ) & has_destriped
    is_tested = (
        ~np.isin(sources, list(parameters.pattern.angles if parameters.pattern else ()))[:, None]
        & (sigma > 0)[:, None]
    )

    def gather_rows(rows: slice) -> RemovedRows:
        before, after, weight = (
            to_host(buffer[rows, :, :column_count])
            for buffer in (source.values, output, repaired.weight)
        )
        is_live = ~(columns.is_dead.T | row_defects.is_dead[rows, :, None])[:, sources]
        is_valid, is_inlier = np.isfinite(before) & is_live & is_tested, weight[:, sources] > 0.5
        with np.errstate(all="ignore"):
            removed, after = (before - after) * gain, (after - center) * gain
            if is_declared.any():
                level = after[:, normalization.active]
                stripes = (columns.offset - columns.bias).T + (1 - columns.gain.T) * level
                stripes += (row_defects.offset - row_defects.bias)[rows, :, None]
                stripes += (1 - row_defects.gain)[rows, :, None] * level
                removed -= (np.nan_to_num(stripes) * is_declared[:, None])[:, sources]
            removed *= inverse_sigma
        return RemovedRows(removed, after.clip(-2, 2), is_valid & is_inlier, is_valid & ~is_inlier)

    def select_row_pairs(pixel_count: int) -> tuple[slice, slice]:
        step = max(1, row_count * column_count // pixel_count)
        return np.s_[: row_count - down : step], np.s_[down:row_count:step]

    def gather_outliers(rows: slice, bands: Array) -> Array:
        weight, values = repaired.weight[rows], source.values[rows]
        is_outlier = (weight[:, sources[bands]] < 0.5) & np.isfinite(values[:, bands])
        is_dead = (columns.is_dead.T | row_defects.is_dead[rows, :, None])[:, sources[bands]]
        return np.asarray(to_host(is_outlier)[..., :column_count] & ~is_dead)

    (down, across), clustering = noise.correlation_length, np.zeros(len(sigma))
    if row_count <= down:
        return RemovedCheck(clustering, clustering > 0, clustering > 0)
    counts = section.valid_count[normalization.active] - repaired.weight_sum
    if len(bands := np.flatnonzero(is_tested[:, 0] & (counts[sources] > 2 * MIN_CLUSTERED_COUNT))):
        masks = [gather_outliers(rows, bands) for rows in select_row_pairs(OUTLIER_PIXEL_COUNT)]
        clustering[bands] = measure_clustering(masks[0], masks[1], across)
    upper, lower = map(gather_rows, select_row_pairs(SAMPLE_PIXEL_COUNT))
    return check_removed(upper, lower, across, clustering)
