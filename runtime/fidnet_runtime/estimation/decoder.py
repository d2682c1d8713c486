"""Fits the decoder of denoised components: loadings, restoration thresholds and the floor."""

import math
from dataclasses import dataclass

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.statistics import (
    compute_noise_edge,
    decompose_symmetric,
    extrapolate_tail,
    measure_noise_limit,
)
from fidnet_runtime.core.thresholds import (
    MEMBER_THRESHOLD_SIGMA,
    SAMPLE_THRESHOLD_SIGMA,
    WINDOW_THRESHOLD_SIGMA,
)
from fidnet_runtime.estimation.images import compute_box_sum
from fidnet_runtime.estimation.subspace import SubspaceEstimate
from fidnet_runtime.inference.parameters import DecoderParameters, NoiseParameters
from fidnet_runtime.model.graphs import CELL_SIDE

MAX_SMOOTHED_BAND_COUNT = 256  # more are smoothed in groups, since the cost grows as their cube
FLOOR_COST = 0.07  # the floor adds at most this fraction to the error's variance: 0.3 dB
MAX_TARGET_TAILS = 1.4  # times as far as a Gaussian's
ERROR_BIAS = 1.15  # on training scenes, the true error's variance over its estimate
ERROR_RESOLUTION = 0.015  # of the noise's variance; an error is estimated no more exactly
# Whatever faint scene was removed is broad, so a small floor keeps more of each cell's residual
# than of each sample's, at the same energy. A large one is even, which point targets need.
CELL_FLOOR_WEIGHT, MAX_CELL_FLOOR = 3.3, 0.25


@dataclass(frozen=True)
class ComponentSums:
    """Sums over a section's pixels. The last component is the constant 1.

    Attributes:
        gram_matrix: of the denoised components.
        cross_products: (components, bands), of those with the decorrelated spectra.
        missing_products: what those lack, since predicted samples have no residual.
        removed_fraction: each component's removed energy over that of its noise.
    """

    gram_matrix: Array
    cross_products: Array
    missing_products: Array
    removed_fraction: Array


@dataclass(frozen=True)
class ResidualSample:
    """Decorrelated (n, bands) `spectra`, their denoised `components`, and (n, 1) noise `level`.

    They are those of single pixels, or the sums of cells. `weight` is that of each sample.
    """

    spectra: Array
    components: Array
    level: Array
    weight: Array | float = 1.0

    def compute_scores(self, loadings: Array, sigma: Array) -> Array:
        """Return the (bands, n) residuals over the level, in sigmas."""
        residual = self.spectra - self.components @ loadings.astype("f4")
        return np.ascontiguousarray((residual * self.weight / self.level / sigma.astype("f4")).T)


def fit_loadings(sums: ComponentSums, noise: NoiseParameters, subspace: SubspaceEstimate) -> Array:
    """Return (components, bands) loadings. The constant's is the intercept, which keeps the totals.

    The basis was fitted to noisy pixels, which mixes a little of every component into every band.
    Regression on the denoised components, smoothed along the bands, takes most of that out.
    """
    basis, sigma = subspace.parameters.basis, subspace.parameters.sigma
    pixel_count = sums.gram_matrix[-1, -1]
    component_sums = sums.gram_matrix[-1, :-1]
    band_sums = sums.cross_products[-1] + sums.missing_products[-1]
    loadings = basis
    if noise.whitening is None:  # otherwise the bands are mixed, and nothing is smooth along them
        gram_matrix = (
            sums.gram_matrix[:-1, :-1] - np.outer(component_sums, component_sums) / pixel_count
        )
        products = np.stack([sums.cross_products, sums.missing_products])
        products = products[:, :-1] - component_sums[:, None] * products[:, -1:] / pixel_count
        energies, rotation = decompose_symmetric(gram_matrix * np.outer(sigma, sigma))
        lengths = np.sqrt(energies := energies.clip(1e-6))
        # These have unit noise.
        fit, missing = (products.swapaxes(1, 2) * sigma / noise.sigma[:, None]) @ (
            rotation / lengths
        )
        shrinkage = energies / (energies + len(basis) * noise.correlation_area)
        # One band's estimate of `missing` may be far off, so it must not leak into the others.
        outside = fit - basis @ (basis.T @ fit) + missing * (1 - np.square(basis).sum(1))[:, None]
        fit = basis @ rotation * lengths + outside * shrinkage
        groups = np.array_split(fit, math.ceil(len(fit) / MAX_SMOOTHED_BAND_COUNT))
        smoothed = np.vstack([_smooth_loadings(group, noise.correlation_area) for group in groups])
        loadings = smoothed @ (rotation / lengths).T
        loadings[~subspace.parameters.has_signal & ~_follows_neighbors(fit)] = (
            0  # or it would show a scene
        )
    loadings = (loadings * sigma).T * noise.mixed_sigma
    return np.vstack([loadings, (band_sums - component_sums @ loadings) / pixel_count])


def _follows_neighbors(loadings: Array) -> Array:
    """Return the bands whose loadings, with unit noise, resemble those of the four nearest."""
    neighbors = compute_box_sum(compute_box_sum(loadings, (0,)), (0,)) - 3 * loadings
    neighbors[[0, -1]] += loadings[[0, -1]]  # the outermost bands count twice in their own sums
    scores = (loadings * neighbors).sum(axis=1) / (np.linalg.norm(neighbors, axis=1) + 1e-30)
    return np.asarray(abs(scores) > MEMBER_THRESHOLD_SIGMA)


def _smooth_loadings(loadings: Array, variance: float) -> Array:
    """Apply Whittaker's smoother, as stiff for each component as Stein's risk estimate advises.

    Dividing by each band's strength takes out the sharp lines of the light and of the sensor.
    """
    strength = np.sqrt(np.square(loadings).sum(axis=1) + 1)
    curvature = np.diff(np.diag(np.median(strength) / strength), 2, axis=0)
    roughness, modes = np.linalg.eigh(curvature.T @ curvature)
    amplitudes = modes.T @ loadings
    responses = 1 / (1 + np.r_[0, np.logspace(-2, 6, 17)][:, None] * roughness.clip(0))
    risk = (1 - responses) ** 2 @ amplitudes**2 + 2 * variance * responses.sum(
        axis=1, keepdims=True
    )
    return np.asarray(modes @ (responses[risk.argmin(axis=0)].T * amplitudes))


def fit_decoder(
    sums: ComponentSums,
    pixels: ResidualSample,
    cells: ResidualSample,
    noise: NoiseParameters,
    subspace: SubspaceEstimate,
    keep_noise: float | None,
    min_floor: float,
) -> DecoderParameters:
    """Fit the loadings, and measure how large a residual noise alone leaves.

    Args:
        keep_noise: the fraction of the residual to keep; None sizes it by the remaining error.
        min_floor: what point targets need of that fraction.
    """
    loadings = fit_loadings(sums, noise, subspace)
    sigma = noise.mixed_sigma
    skewness = subspace.skewness
    scores = pixels.compute_scores(loadings, sigma)
    sample_limit = (
        measure_noise_limit(scores, 1, skewness, SAMPLE_THRESHOLD_SIGMA) / SAMPLE_THRESHOLD_SIGMA
    )
    windows = compute_box_sum(scores / sample_limit[:, None].astype("f4"), (0,))
    window_limit = (
        measure_noise_limit(windows * sample_limit[:, None], 3, skewness, WINDOW_THRESHOLD_SIGMA)
        / sample_limit
    )
    cell_scores = compute_box_sum(
        CELL_SIDE * cells.compute_scores(loadings, sigma), (0,)
    ) / math.sqrt(3)
    cell_skewness = skewness / (CELL_SIDE * math.sqrt(3))
    cell_limit = (
        measure_noise_limit(cell_scores, 1, cell_skewness, WINDOW_THRESHOLD_SIGMA)
        / WINDOW_THRESHOLD_SIGMA
    )
    gaussian_energy = 1 + SAMPLE_THRESHOLD_SIGMA * math.sqrt(2 / len(sigma))
    energy_threshold = max(
        extrapolate_tail(np.square(scores).mean(axis=0), 0.1, 4), gaussian_energy
    )
    noise_error, scene_error = _estimate_error(sums, loadings[:-1], noise, subspace)
    # Detectors invert the result's covariance, and would cancel their own target without a floor.
    # Up to twice the fraction that is scene, it restores as much as it costs.
    floor = 2 * scene_error + noise_error * np.sqrt(FLOOR_COST / (noise_error + ERROR_RESOLUTION))
    has_long_tails = np.median(sample_limit) > MAX_TARGET_TAILS  # which resemble point targets
    floor = floor.clip(0 if has_long_tails else min_floor, 1)
    cell_floor = np.minimum(CELL_FLOOR_WEIGHT * floor, floor.clip(MAX_CELL_FLOOR))
    sample_floor = np.sqrt(floor**2 - (cell_floor**2 - floor**2) / (CELL_SIDE**2 - 1))
    if keep_noise is not None:
        sample_floor, cell_floor = np.full(len(sigma), keep_noise), 0 * floor
    return DecoderParameters(
        loadings=loadings[:-1],
        intercept=loadings[-1],
        sample_scale=1 / (sigma * sample_limit),
        window_scale=SAMPLE_THRESHOLD_SIGMA / window_limit,
        cell_scale=CELL_SIDE / (sigma * cell_limit),
        energy_weight=sample_limit**2 / len(sigma),
        energy_threshold=np.array([energy_threshold]),
        floor=sample_floor,
        cell_floor=cell_floor,
        error_fraction=(ERROR_BIAS * (noise_error + scene_error) + floor**2).clip(0, 1),
        cell_energy=measure_cell_energy(cells, loadings, sigma),
    )


def measure_cell_energy(cells: ResidualSample, loadings: Array, sigma: Array) -> float:
    """Return the mean square residual of `cells`, over that of white noise of `sigma`."""
    return float(np.square(CELL_SIDE * cells.compute_scores(loadings, sigma)).mean())


def _estimate_error(
    sums: ComponentSums, loadings: Array, noise: NoiseParameters, subspace: SubspaceEstimate
) -> tuple[Array, float]:
    """Return the noise that remains in each band, and the scene that was removed with the rest.

    Both are fractions of the noise's variance. A good estimate's error is uncorrelated with what
    it removed, so the two add up to the noise.
    """
    rank, band_count = loadings.shape
    remaining = (1 - sums.removed_fraction[:-1]).clip(0.01, 1)
    # Smoothing halves the regression's error.
    fitting_error = rank * noise.correlation_area / sums.gram_matrix[-1, -1] / 2
    spectra = noise.color_spectra(loadings / noise.mixed_sigma) / noise.sigma
    # A scene's variances fall as a power law, so the components within a decade of the faintest
    # detectable one (Baik, Ben Arous and Peche, 2005) tell how much lies below it. Errors of the
    # noise's estimate can give six of them.
    faintest = math.sqrt(band_count / subspace.pixel_count)
    excess = subspace.parameters.variances - compute_noise_edge(band_count, subspace.pixel_count)
    faint_count = max(0, int(np.sum((excess > 0) & (excess < 10 * faintest))) - 6)
    scene_error = 2 * faint_count * faintest / max(band_count - rank, band_count / 2)
    return (remaining @ np.square(spectra) + fitting_error).clip(0, 1), scene_error
