"""All steps before the network: repair, noise, components and the stripes among them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.core.nodata import reduce_extreme
from fidnet_runtime.estimation.images import find_most_valid_window
from fidnet_runtime.estimation.noise import (
    NoiseEstimate,
    SpectralMoments,
    estimate_noise,
    inherit_measurability,
    update_noise,
)
from fidnet_runtime.estimation.normalization import add_saturation_levels, fit_normalization
from fidnet_runtime.estimation.outliers import estimate_skewness
from fidnet_runtime.estimation.subspace import SubspaceEstimate, estimate_subspace
from fidnet_runtime.inference.parameters import (
    EncoderParameters,
    NormalizationParameters,
    OutlierParameters,
    StuckValues,
)
from fidnet_runtime.inference.rows import EncodedRows, RepairedRows
from fidnet_runtime.inference.stages import destripe_rows, encode_rows, sum_samples
from fidnet_runtime.model.graphs import CELL_SIDE
from fidnet_runtime.pipeline.component_stripes import find_component_stripes
from fidnet_runtime.pipeline.repair import RepairFit, RepairFitter, compute_inlier_fraction
from fidnet_runtime.pipeline.section import Section, gather_pixels

MIN_PIXEL_COUNT = 6  # fewer cannot tell a scene of even one component from noise
MAX_GRAM_VALUE_COUNT, MIN_GRAM_PIXELS_PER_BAND = 4_500_000, 24
MIN_FULL_SCALE_COUNT = 255
MAX_NOISE_SKEWNESS = 0.6  # two equally frequent values have 0.71
MAX_FP32_CONTRAST = 3e4  # in noise variances; beyond it, a covariance's rounding counts as noise


@dataclass(frozen=True)
class WarmStart:
    """What the next section of a cube starts from."""

    normalization: NormalizationParameters
    outliers: OutlierParameters
    stuck: StuckValues
    noise: NoiseEstimate


@dataclass(frozen=True)
class Analysis:
    """The fit of all that precedes the network, and the section's `rows` under those parameters."""

    parameters: EncoderParameters
    rows: EncodedRows
    subspace: SubspaceEstimate


def analyze_section(
    engine: GraphEngine,
    section: Section,
    leading_count: int,
    start: WarmStart | None = None,
    destripe: bool = True,
    publish: Callable[[WarmStart], None] = lambda _: None,
) -> Analysis | None:
    """Fit all that precedes the network, from `start` if that describes the section.

    Args:
        leading_count: the number of components that the network takes.
        destripe: False finds the gains of lines and shared stripes, but leaves them in.
        publish: gets what other sections can start from, as soon as that is known.

    Returns:
        None if the section is too small or too flat to tell noise from scene.
    """
    if len(section.sample_index) < MIN_PIXEL_COUNT:
        return None
    # Regression on the other bands needs most of them.
    if (
        np.median(np.isfinite(section.spectra[section.varying_bands]).sum(axis=0))
        < len(section.varying_bands) / 2
    ):
        return None
    fitter = None
    if start and np.array_equal(section.varying_bands, start.normalization.active):
        fitter = RepairFitter(engine, section, start.normalization, (start.outliers, start.stuck))
    if not (start and fitter and fitter.matches_noise(start.outliers)):
        if not len((normalization := fit_normalization(section.spectra)).active):
            return None
        start, fitter = None, RepairFitter(engine, section, normalization)
    fit = fitter.fit(start.outliers if start else None)
    normalization = _add_ceilings(fitter, section)
    is_normalized = fitter.rows.values is not section.values
    rows = replace(
        fitter.rows,
        normalization=normalization.to_normalized_unit() if is_normalized else normalization,
    )
    repaired = destripe_rows(engine, rows, fit.repaired, fit.lines) if destripe else fit.repaired
    sums = (
        fit.sums
        if fit.sums and repaired is fit.repaired
        else sum_samples(engine, repaired.filled, section.shape)
    )
    noise, subspace = _estimate_model(section, repaired, fit, to_host(sums.cells), start)
    publish(WarmStart(normalization, fit.outliers, fitter.stuck, noise))
    # Most of the noise of a mostly saturated band is cut off.
    is_saturated = (section.spectra >= normalization.ceiling[:, None]).mean(axis=1) > 0.5
    is_measurable = noise.parameters.is_measurable & ~is_saturated[normalization.active]
    parameters = EncoderParameters(
        normalization,
        fit.lines[0],
        fitter.stuck,
        fit.outliers,
        replace(noise.parameters, is_measurable=is_measurable),
        subspace.parameters,
        fit.lines[1],
    )
    corrected = replace(parameters, columns=fit.lines[0].drop_affine_correction(), rows=None)
    encoded = encode_rows(engine, rows, repaired, corrected, leading_count, sums.cells)
    if with_stripes := find_component_stripes(section, encoded.encoded, parameters, fit.stripes):
        parameters = with_stripes
        if destripe:
            encoded = encode_rows(engine, rows, fit.repaired, parameters, leading_count)
    return Analysis(parameters, encoded, subspace)


def _estimate_model(
    section: Section,
    repaired: RepairedRows,
    fit: RepairFit,
    cell_sums: Array,
    start: WarmStart | None,
) -> tuple[NoiseEstimate, SubspaceEstimate]:
    moments = _measure_moments(section, repaired, fit)
    noise = _estimate_noise(moments, repaired, section.valid_pixel_mask, start)
    cell_sizes = section.has_data.reshape(len(cell_sums), CELL_SIDE, -1, CELL_SIDE).sum(
        (1, 3), "f4"
    )
    skewness = estimate_skewness(
        gather_pixels(repaired.filled, section.sample_index), noise.parameters.sigma
    )
    subspace = estimate_subspace(moments, noise, cell_sums, cell_sizes[..., None], skewness)
    # Without signal, a band of a few codes among continuous ones may be a mask.
    is_unlike_others = skewness > MAX_NOISE_SKEWNESS + 20 * np.median(skewness)
    is_measurable = noise.parameters.is_measurable & (
        subspace.parameters.has_signal | ~is_unlike_others
    )
    return replace(
        noise, parameters=replace(noise.parameters, is_measurable=is_measurable)
    ), subspace


def _add_ceilings(fitter: RepairFitter, section: Section) -> NormalizationParameters:
    """Find the saturation levels in the graphs' unit, and return them in the cube's."""
    normalization, rows = fitter.normalization, fitter.rows
    row_maximum = np.nan_to_num(
        to_host(reduce_extreme(fitter.values, 2, is_maximum=True)), nan=-np.inf
    )
    spectra = gather_pixels(fitter.values, section.sample_index[::4])
    ceiling = add_saturation_levels(rows.normalization, row_maximum, spectra).ceiling
    if rows.values is not section.values:
        ceiling = ceiling * normalization.scale + normalization.center
    # A band that is saturated throughout is constant, at another's level or a converter's top.
    tops = np.fmax.reduce(section.spectra, axis=1).astype(float)
    is_full_scale = (tops >= MIN_FULL_SCALE_COUNT) & (np.frexp(tops + 1)[0] == 0.5)
    is_saturated = is_full_scale | np.isclose(tops[:, None], ceiling, 1e-6, 0).any(axis=1)
    is_saturated[section.varying_bands] = False
    return replace(normalization, ceiling=np.where(is_saturated, tops, ceiling))


def _measure_moments(section: Section, repaired: RepairedRows, fit: RepairFit) -> SpectralMoments:
    """Return the mean and covariance of a bounded number of evenly spaced rows."""
    band_count, pixel_count = repaired.filled.shape[1], section.pixel_count
    max_count = max(MAX_GRAM_VALUE_COUNT // band_count, MIN_GRAM_PIXELS_PER_BAND * band_count)
    rows = np.s_[:: max(1, round(pixel_count / max_count))]
    if section.valid_pixel_mask[rows].sum() < max_count / 2:
        rows = np.s_[:]
    spectra = to_host(repaired.filled[rows]).swapaxes(0, 1).reshape(band_count, -1)
    count = max(1, int(section.valid_pixel_mask[rows].sum()))
    gram_matrix = spectra @ spectra.T
    contrast = gram_matrix.diagonal() @ fit.outliers.residual_scale**2 / count
    if contrast > MAX_FP32_CONTRAST * band_count**0.5:
        spectra = spectra.astype(float)
        gram_matrix = spectra @ spectra.T
    mean = spectra.sum(axis=1).astype(float) / count
    covariance = gram_matrix.astype(float) / count - np.outer(mean, mean)
    return SpectralMoments(mean, covariance, count, compute_inlier_fraction(repaired, pixel_count))


def _estimate_noise(
    moments: SpectralMoments,
    repaired: RepairedRows,
    valid_pixel_mask: Array,
    start: WarmStart | None,
) -> NoiseEstimate:
    model = moments.fit_factors(moments.pixel_count)
    if (
        start
        and start.noise.is_white
        and np.median(start.noise.parameters.signal_correction) > 0.99
    ):
        return update_noise(start.noise, model)
    rows, columns = find_most_valid_window(valid_pixel_mask)
    window = np.ascontiguousarray(to_host(repaired.filled[rows, :, columns]).swapaxes(0, 1))
    mask = valid_pixel_mask[rows, columns]
    window = (window - moments.mean.astype("f4")[:, None, None]) * mask
    noise = estimate_noise(moments, model, window, mask)
    return inherit_measurability(noise, start.noise) if start else noise
