"""Converts the `profile.*` arrays of a camera file of format 1."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.thresholds import SAMPLE_THRESHOLD_SIGMA, WINDOW_THRESHOLD_SIGMA
from fidnet_runtime.estimation.factors import FactorModel
from fidnet_runtime.estimation.outliers import build_outlier_parameters
from fidnet_runtime.estimation.stuck_values import PEAK_COUNT
from fidnet_runtime.estimation.subspace import compute_tails
from fidnet_runtime.inference.parameters import (
    DecoderParameters,
    LineDefects,
    NoiseParameters,
    NormalizationParameters,
    PipelineParameters,
    StuckValues,
    SubspaceParameters,
)
from fidnet_runtime.model.graphs import CELL_SIDE


def convert_profile(file: Mapping[str, Array]) -> PipelineParameters:
    """Return the parameters, with each band's mean as its center and its noise as its scale.

    The stored noise law and Gram matrix are not needed: the noise level is measured in the rows.
    """
    profile = {
        key.removeprefix("profile."): file[key] for key in file if key.startswith("profile.")
    }
    noise_sigma = np.linalg.norm(profile["colouring"].reshape(len(profile["mean"]), -1), axis=1)
    active = np.flatnonzero(noise_sigma)
    scale = noise_sigma[active]
    ones = np.ones(len(active))
    limit = np.full(len(noise_sigma), np.inf)
    normalization = NormalizationParameters(
        profile["mean"],
        noise_sigma + (noise_sigma == 0),
        active,
        active[:0],
        np.zeros((0, len(active))),
        0 * noise_sigma,
        limit,
    )
    gain, offset, is_dead = (profile[name][active].T for name in ("gain", "offset", "dead"))
    columns = LineDefects(
        -offset / scale / gain, is_dead, is_dead & False, is_dead & False, gain, 0 * gain, 0 * gain
    )
    noise = NoiseParameters(ones, ones, ones > 0, tuple(profile["reach"].tolist()))
    if profile["whitening"].ndim == 2:
        whitening, coloring = (
            profile[name][np.ix_(active, active)].T for name in ("whitening", "colouring")
        )
        noise = replace(noise, whitening=scale[:, None] * whitening, coloring=coloring / scale)
    basis = profile["basis"][active]
    skewness = profile["skewness"][active]
    variances = profile["variances"]
    subspace = SubspaceParameters(
        0 * ones,
        basis,
        variances,
        profile["sigma"],
        compute_tails(skewness, basis),
        ones > 0,
        np.sqrt(variances @ noise.color_spectra(basis.T) ** 2),
    )
    directions, amplitudes, _ = np.linalg.svd(
        noise.color_spectra((basis * np.sqrt((variances - 1).clip(0))).T).T, False
    )
    model = FactorModel(ones, 1 + amplitudes**2, directions)
    stuck = StuckValues(*np.zeros((2, PEAK_COUNT, len(active))))
    outliers = build_outlier_parameters(
        model,
        0 * ones,
        np.sqrt(model.inflation),
        SAMPLE_THRESHOLD_SIGMA**2 * ones,
        skewness,
        0 * ones,
        1 - is_dead.mean(axis=0),
    )
    sample_limit = 1 + SAMPLE_THRESHOLD_SIGMA * skewness / 3
    decoder = DecoderParameters(
        loadings=(profile["loadings"][active] * profile["sigma"]).T,
        intercept=0 * ones,
        sample_scale=1 / sample_limit,
        window_scale=ones * SAMPLE_THRESHOLD_SIGMA / WINDOW_THRESHOLD_SIGMA / math.sqrt(3),
        cell_scale=ones * CELL_SIDE / math.sqrt(noise.correlation_area),
        energy_weight=profile["weights"][active] * sample_limit**2,
        energy_threshold=profile["gate"].reshape(1),
        floor=profile["floor"][active],
        cell_floor=0 * ones,
        error_fraction=profile["error_left"][active],
        cell_energy=float(noise.correlation_area),
    )
    return PipelineParameters(
        normalization,
        columns,
        stuck,
        replace(outliers, iteration_count=2),
        noise,
        subspace,
        decoder=decoder,
        is_rejected=np.zeros(len(normalization.center), bool),
    )
