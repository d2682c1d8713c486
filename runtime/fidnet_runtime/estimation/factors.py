"""The factor model of a cube: each band's own noise, and the spectra that the bands share."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.regression import compute_residual_variance
from fidnet_runtime.core.statistics import compute_noise_edge, decompose_in_span, decompose_leading
from fidnet_runtime.estimation.images import apply_spectral_matrix

MIN_VARIANCE = 1e-14  # of a normalized band; FP32 resolves no less
MIN_SCENE_COHERENCE = 0.6  # a pattern is scene if adjacent bands correlate more than this
MIN_PIXELS_PER_REGRESSOR = 3  # with fewer, a regression's error is mostly its own
NOMINAL_RANK, MAX_RANK = 128, 512  # no scene has shown more factors than the first
MAX_REGRESSOR_COUNT = 256  # more bands predict hardly better, and cost as their cube


@dataclass(frozen=True)
class FactorModel:
    """Divided by `sigma`, the bands have unit noise, and more variance along `directions`.

    Attributes:
        variances: along each direction, noise included; largest first.
        directions: (bands, rank), orthonormal.
    """

    sigma: Array
    variances: Array
    directions: Array

    @cached_property
    def analysis(self) -> Array:
        """(rank, bands): takes a centered spectrum to its scores."""
        return np.asarray(self.directions.T / self.sigma)

    @cached_property
    def synthesis(self) -> Array:
        """(bands, rank): takes scores to the posterior mean of the spectrum."""
        return np.asarray(self.directions * (1 - 1 / self.variances) * self.sigma[:, None])

    @cached_property
    def inflation(self) -> Array:
        """The variance of each band's leave-one-out residual over that of its noise."""
        return np.asarray(1 / (1 - self.directions**2 @ (1 - 1 / self.variances)).clip(1e-12))

    @cached_property
    def noise_fraction(self) -> Array:
        """The fraction of that variance which is noise, the band's own or that of the others."""
        noise = 1 - self.directions**2 @ (1 - self.variances**-2.0)
        return np.asarray((noise * self.inflation).clip(1e-3))

    def compute_residual(self, centered: Array) -> Array:
        """Return each band of (bands, ...) samples less its prediction from all the others."""
        residual = apply_spectral_matrix(
            -self.synthesis, apply_spectral_matrix(self.analysis, centered)
        )
        residual += centered
        residual *= self.inflation.astype(residual.dtype).reshape(-1, *[1] * (centered.ndim - 1))
        return residual


def fit_factors(
    covariance: Array,
    pixel_count: float,
    inlier_fraction: Array | float = 1.0,
    max_rank: int = MAX_RANK,
) -> FactorModel:
    """Fit a factor model with independent noise in each band to a (bands, bands) covariance.

    The noise starts as each band's regression residual (Bioucas-Dias and Nascimento, 2008), and is
    refined twice. The rank is the number of eigenvalues above the Marchenko-Pastur edge.

    Args:
        pixel_count: the independent pixels behind the covariance.
        inlier_fraction: of each band. The other samples were predicted, and lack noise.
        max_rank: only so many directions are searched, by power iteration. That is
            faster for many bands, and finds the factors well above the noise.
    """
    band_count = len(covariance)
    initial = _estimate_regression_variance(covariance, pixel_count)
    if np.min(inlier_fraction) < 0.99:
        covariance = covariance + np.diag(initial * (1 / inlier_fraction - 1))
        initial = _estimate_regression_variance(covariance, pixel_count)
    variance, span, edge = initial, None, compute_noise_edge(band_count, pixel_count)
    for remaining in (2, 1, 0):
        sigma = np.sqrt(variance)
        whitened = covariance / np.outer(sigma, sigma)
        if span is None:
            values, vectors = _find_factors(whitened, edge, min(max_rank, math.ceil(pixel_count)))
        else:  # the leading directions hardly turn, so only their span is searched
            values, vectors = decompose_in_span(whitened, (span / sigma).T)
        rank = max(1, int(np.sum(values > edge)))
        if remaining:
            # A regression also counts the noise of its regressors, which this takes out.
            span = vectors[:, : rank + 4].T * sigma
            leverages = vectors[:, : min(rank, band_count // 2)] ** 2
            unique = whitened.diagonal() - leverages @ values[: leverages.shape[1]]
            unique /= (1 - leverages.sum(axis=1)).clip(1e-12) * max(0.1, 1 - rank / pixel_count)
            variance = np.maximum(variance * unique, initial / 4)
    return FactorModel(sigma, values[:rank].clip(1), vectors[:, :rank])


def _find_factors(covariance: Array, edge: float, max_rank: int) -> tuple[Array, Array]:
    """Decompose as far as `max_rank` only if half of the first directions exceed `edge`."""
    values, vectors = decompose_leading(covariance, min(max_rank, NOMINAL_RANK))
    is_complete = len(values) >= min(max_rank, len(covariance)) or values[NOMINAL_RANK // 2] <= edge
    return (values, vectors) if is_complete else decompose_leading(covariance, max_rank)


def _estimate_regression_variance(covariance: Array, pixel_count: float) -> Array:
    group_size = min(max(2, int(pixel_count // MIN_PIXELS_PER_REGRESSOR)), MAX_REGRESSOR_COUNT)
    counts = np.full(len(covariance), pixel_count)
    return np.maximum(
        compute_residual_variance(covariance * pixel_count, counts, group_size), MIN_VARIANCE
    )


def compute_ridge_residual(observed: Array, regressors: Array, variances: Array) -> Array:
    """Return (bands, n) `observed` less its fit by `regressors`, whose prior variance is 1.

    `variances` is the (bands, 1) variance of the misfit.
    """
    weighted = (regressors / variances).T
    normal = weighted @ regressors + np.eye(len(weighted))
    return np.asarray(observed - regressors @ (np.linalg.solve(normal, weighted) @ observed))


def compute_coherence(patterns: Array) -> Array:
    """Return the correlation between adjacent bands, for each column of (bands, patterns)."""
    products = (patterns[1:] * patterns[:-1]).sum(axis=0)
    energies = (patterns[1:] ** 2 + patterns[:-1] ** 2).sum(axis=0) / 2
    return np.asarray((products + 1e-30) / (energies + 1e-30))
