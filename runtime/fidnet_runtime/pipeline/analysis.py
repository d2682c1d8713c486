"""All steps before the network: repair, noise, components and the stripes among them."""

from dataclasses import dataclass, replace

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.estimation.images import find_most_valid_window
from fidnet_runtime.estimation.noise import (
    NoiseEstimate,
    SpectralMoments,
    estimate_noise,
    update_noise,
)
from fidnet_runtime.estimation.normalization import add_saturation_levels, fit_normalization
from fidnet_runtime.estimation.outliers import estimate_skewness
from fidnet_runtime.estimation.subspace import SubspaceEstimate, estimate_subspace
from fidnet_runtime.inference.parameters import (
    NormalizationParameters,
    OutlierParameters,
    StuckValues,
)
from fidnet_runtime.inference.stages import (
    Lines,
    RepairedRows,
    decorrelate_rows,
    destripe_rows,
    encode_rows,
)
from fidnet_runtime.pipeline.component_stripes import ComponentModel, find_component_stripes
from fidnet_runtime.pipeline.false_outliers import restore_false_outliers
from fidnet_runtime.pipeline.repair import (
    RepairFit,
    RepairFitter,
    compute_inlier_fraction,
)
from fidnet_runtime.pipeline.section import Section, gather_pixels

MIN_PIXEL_COUNT = 6  # fewer cannot tell a scene of even one component from noise
MIN_REUSED_INLIER_FRACTION = 0.8  # a band with more outliers needs as many E-steps as a new fit
MAX_GRAM_VALUE_COUNT, MIN_GRAM_PIXELS_PER_BAND = 4_500_000, 24
MAX_NOISE_SKEWNESS = 0.6  # two equally frequent values have 0.71
MAX_FP32_CONTRAST = 3e4  # in noise variances; beyond it, a covariance's rounding counts as noise


@dataclass(frozen=True)
class InitialParameters:
    """What the next section of a cube starts from.

    The flags say which stripes were found among the components. A section that the outlier model
    describes is searched for those kinds only.
    """

    normalization: NormalizationParameters
    outliers: OutlierParameters
    noise: NoiseEstimate
    has_shared_stripes: bool
    has_oblique_stripes: bool


@dataclass(frozen=True)
class Analysis:
    """A section that is ready for the network.

    Attributes:
        graph_values: its values in FP32.
        repaired: destriped and decorrelated.
        cell_sums, encoded: those rows summed over cells, and their components.
        oblique_angles: in degrees, for each active band that has oblique stripes.
    """

    section: Section
    graph_values: Array
    valid_pixel_mask: Array
    initial: InitialParameters
    lines: Lines
    moments: SpectralMoments
    subspace: SubspaceEstimate
    repaired: RepairedRows
    cell_sums: Array
    encoded: Array
    oblique_angles: dict[int, float]
    stuck: StuckValues
    stuck_count: Array


def analyze_section(
    engine: GraphEngine,
    section: Section,
    leading_count: int,
    initial: InitialParameters | None = None,
    destripe: bool = True,
) -> Analysis | None:
    """Fit all that precedes the network, starting from `initial` if that describes the section.

    Args:
        leading_count: the number of components that the network takes.
        destripe: False finds the gains of lines and shared stripes, but leaves them in.

    Returns:
        None if the section is too small or too flat to tell noise from scene.
    """
    if len(section.sample_index) < MIN_PIXEL_COUNT:
        return None
    if initial and np.array_equal(section.varying_bands, initial.normalization.active):
        minimum = np.where(np.fmin.reduce(section.spectra, axis=1) >= 0, 0, -np.inf)
        normalization = replace(initial.normalization, minimum=minimum)
    else:
        initial, normalization = None, fit_normalization(section.spectra)
    if not len(normalization.active):
        return None
    graph_values, graph_normalization = section.get_graph_values(normalization)
    fitter = RepairFitter(engine, section, normalization, graph_values, graph_normalization)
    if initial and not fitter.matches_noise(initial.outliers):
        return analyze_section(engine, section, leading_count, None, destripe)
    is_reusable = initial and initial.outliers.inlier_fraction.min() > MIN_REUSED_INLIER_FRACTION
    fit = (initial and is_reusable and fitter.refit(initial.outliers)) or fitter.fit()
    normalization = _add_ceilings(normalization, graph_normalization, fit, section, graph_values)
    repaired = restore_false_outliers(fit, graph_values, graph_normalization, section.sample_index)
    fit = replace(fit, repaired=repaired)
    repaired = destripe_rows(engine, repaired, fit.lines) if destripe else repaired
    moments = _measure_moments(repaired, fit)
    noise = _estimate_noise(moments, repaired, fit.valid_pixel_mask, initial)
    cell_sums = engine.run("sum_cells", filled=repaired.filled)["cell_sums"]
    cell_sizes = engine.run("sum_cells", filled=repaired.pixel_mask)["cell_sums"]
    skewness = estimate_skewness(
        gather_pixels(repaired.filled, section.sample_index), noise.parameters.sigma
    )
    subspace = estimate_subspace(moments, noise, to_host(cell_sums), to_host(cell_sizes), skewness)
    # Without signal, a band of a few codes among continuous ones may be a mask.
    is_unlike_others = skewness > MAX_NOISE_SKEWNESS + 20 * np.median(skewness)
    is_undecidable = ~subspace.has_signal & is_unlike_others
    is_measurable = noise.parameters.is_measurable & ~is_undecidable
    noise = replace(noise, parameters=replace(noise.parameters, is_measurable=is_measurable))
    stripes = find_component_stripes(
        engine,
        repaired,
        fit,
        ComponentModel(normalization, noise.parameters, subspace.parameters),
        search_shared=initial is None or initial.has_shared_stripes,
        search_oblique=initial is None or initial.has_oblique_stripes,
    )
    decorrelated = repaired
    if destripe and (stripes.pattern or stripes.lines is not fit.lines):
        decorrelated = destripe_rows(engine, fit.repaired, stripes.lines, stripes.pattern)
    decorrelated = decorrelate_rows(engine, decorrelated, noise.parameters)
    if decorrelated is not repaired:
        cell_sums = engine.run("sum_cells", filled=decorrelated.filled)["cell_sums"]
    encoded = encode_rows(
        engine, decorrelated, noise.parameters, subspace.parameters, leading_count
    )
    initial = InitialParameters(
        normalization, fit.outliers, noise, stripes.affects_all_bands, bool(stripes.angles)
    )
    return Analysis(
        section,
        graph_values,
        fit.valid_pixel_mask,
        initial,
        stripes.lines,
        moments,
        subspace,
        decorrelated,
        cell_sums,
        encoded,
        stripes.angles,
        fit.stuck,
        fit.stuck_count,
    )


def _add_ceilings(
    normalization: NormalizationParameters,
    graph_normalization: NormalizationParameters,
    fit: RepairFit,
    section: Section,
    graph_values: Array,
) -> NormalizationParameters:
    """Find the saturation levels in the graphs' unit, and return them in the cube's."""
    active, row_maximum = normalization.active, to_host(fit.repaired.row_maximum)
    spectra = gather_pixels(graph_values, section.sample_index[::4])[active]
    ceiling = add_saturation_levels(graph_normalization, row_maximum, spectra).ceiling
    if graph_values is not section.values:
        ceiling = ceiling * normalization.scale + normalization.center
    return replace(normalization, ceiling=ceiling)


def _measure_moments(repaired: RepairedRows, fit: RepairFit) -> SpectralMoments:
    """Return the mean and covariance of a bounded number of evenly spaced rows."""
    band_count, pixel_count = repaired.filled.shape[1], int(fit.valid_pixel_mask.sum())
    max_count = max(MAX_GRAM_VALUE_COUNT // band_count, MIN_GRAM_PIXELS_PER_BAND * band_count)
    rows = np.s_[:: max(1, round(pixel_count / max_count))]
    if fit.valid_pixel_mask[rows].sum() < max_count / 2:
        rows = np.s_[:]
    spectra = to_host(repaired.filled[rows]).swapaxes(0, 1).reshape(band_count, -1)
    count = max(1, int(fit.valid_pixel_mask[rows].sum()))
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
    initial: InitialParameters | None,
) -> NoiseEstimate:
    model = moments.fit_factors(moments.pixel_count)
    if (
        initial
        and initial.noise.is_white
        and np.median(initial.noise.parameters.signal_correction) > 0.99
    ):
        return update_noise(initial.noise, model)
    rows, columns = find_most_valid_window(valid_pixel_mask)
    window = np.ascontiguousarray(to_host(repaired.filled[rows, :, columns]).swapaxes(0, 1))
    mask = valid_pixel_mask[rows, columns]
    window = (window - moments.mean.astype("f4")[:, None, None]) * mask
    return estimate_noise(moments, model, window, mask)
