"""Statistics that several estimators share."""

import math
from collections.abc import Sequence

import numpy as np

from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.devices import to_host

MEDIAN_SQUARE = 0.455  # of unit Gaussian noise
QUANTIZATION_VARIANCE = 1 / 12  # of a step of 1
POWER_ITERATION_COUNT = 3
MAX_NETWORK_SORT_COUNT, MIN_NETWORK_SORT_SIZE = 8, 10_000  # where that is faster


def compute_median(values: Array, axis: int = -1) -> Array:
    """Return the median, keeping the axis. Sorting is several times faster than `np.median`."""
    count = values.shape[axis]
    if count <= MAX_NETWORK_SORT_COUNT and values.size > MIN_NETWORK_SORT_SIZE:
        ordered: Sequence[Array] | Array = _sort_by_network(list(values.swapaxes(axis, 0)))
    else:
        ordered = np.sort(values, axis).swapaxes(axis, 0)
    middle: Array = (ordered[(count - 1) // 2] + ordered[count // 2])[None] / 2
    return middle.swapaxes(axis, 0)


def _sort_by_network(arrays: list[Array]) -> list[Array]:
    """Sort elementwise by odd-even transposition, with NaN last. NumPy is slow on short axes."""
    for step in range(len(arrays)):
        for index in range(step % 2, len(arrays) - 1, 2):
            pair = arrays[index : index + 2]
            arrays[index : index + 2] = np.fmin(*pair), np.maximum(*pair)
    return arrays


def compute_robust_sigma(values: Array, axis: int = -1) -> Array:
    """Return the standard deviation around zero from the median magnitude, keeping the axis."""
    return compute_median(abs(values), axis) / math.sqrt(MEDIAN_SQUARE)


def count_by_band(mask: Array) -> Array:
    """Return host counts. NumPy counts a whole array many times faster than it does along axes."""
    if isinstance(mask, np.ndarray):
        return np.array([np.count_nonzero(band) for band in mask], int)
    return to_host(mask.reshape(len(mask), -1).sum(axis=1))


def compute_covariance(samples: Array) -> Array:
    """Return the covariance of (variables, samples) in float64."""
    centered = samples.astype(float)
    centered -= centered.mean(axis=1, keepdims=True)
    return np.asarray(centered @ centered.T / max(samples.shape[1], 1))


def decompose_symmetric(matrix: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and column eigenvectors of a symmetric matrix, largest first."""
    values, vectors = np.linalg.eigh(matrix)
    return values[::-1], vectors[:, ::-1].copy()


def decompose_leading(matrix: Array, count: int) -> tuple[Array, Array]:
    """Return at least the `count` largest eigenvalues of a covariance, and their eigenvectors.

    If they are a small part of all, power iteration finds them in a fraction of the time.
    """
    if 2 * count >= len(matrix):
        return decompose_symmetric(matrix)
    basis = matrix[:, np.linspace(0, len(matrix) - 1, count).round().astype(int)]
    for _ in range(POWER_ITERATION_COUNT):
        basis = matrix @ np.linalg.qr(basis)[0]
    return decompose_in_span(matrix, basis)


def decompose_in_span(matrix: Array, vectors: Array) -> tuple[Array, Array]:
    """Decompose a symmetric matrix within the span of the column `vectors`."""
    basis = np.linalg.qr(vectors)[0]
    values, rotation = decompose_symmetric(basis.T @ matrix @ basis)
    return values, basis @ rotation


def find_principal_axes(samples: Array) -> tuple[Array, Array]:
    """Decompose the covariance of (variables, samples), by way of its shorter side."""
    variable_count, sample_count = samples.shape
    if variable_count <= sample_count:
        return decompose_symmetric(compute_covariance(samples))
    centered = samples - samples.mean(axis=1, keepdims=True, dtype=float)
    values, vectors = decompose_symmetric(centered.T @ centered / sample_count)
    return values, centered @ (vectors / (sample_count * values.clip(1e-30)) ** 0.5)


def compute_noise_edge(variable_count: int, sample_count: float) -> float:
    """Return the largest variance of unit noise in any direction (Marchenko and Pastur, 1967)."""
    return (1 + math.sqrt(variable_count / max(sample_count, 1))) ** 2


def extrapolate_tail(squares: Array, fraction: float, decade_count: float) -> float:
    """Return a limit that `squares` rarely exceed, however heavy their tail.

    The tail between its top `fraction` and a tenth of that is followed for `decade_count` more
    decades of probability, as if it fell exponentially.
    """
    ordered, last = np.sort(squares, axis=None), squares.size - 1
    near, far = ordered[int((1 - fraction) * last)], ordered[int((1 - fraction / 10) * last)]
    return float(far + decade_count * (far - near))


def measure_noise_limit(sums: Array, term_count: int, skewness: Array, threshold: float) -> Array:
    """Return the limit that each band's `sums` of noise exceed as rarely as a Gaussian `threshold`.

    Noise that is not independent averages out more slowly, and may have longer tails, so both are
    measured. Bernstein's inequality bounds the tail of faint counts.
    """
    spread = np.maximum(compute_robust_sigma(sums)[:, 0], math.sqrt(term_count))
    if sums.size > 10_000:
        # The squares of unit Gaussian noise pass 10.8 once in 1,000, and rise by 4.6 each decade.
        squares = np.square(sums / spread[:, None].astype("f4"))
        threshold = max(
            threshold, extrapolate_tail(squares, 0.01, (threshold**2 - 10.8) / 4.6) ** 0.5
        )
    return np.asarray(spread * threshold * (1 + threshold * skewness / (3 * math.sqrt(term_count))))
