"""Angles from multiplications and additions.

The CPU engines run Atan, Sin and Cos one element at a time, but fuse a chain of arithmetic into
one vectorised pass. ONNX also has no atan2, and the exporter's substitute is NaN at the origin.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor

from fidnet_runtime.training_api import Array

_TERM_COUNT = 7  # errors stay under 1e-6, about the rounding of an FP32 angle
_MIN_MAGNITUDE, _SIGN_SLOPE = 1e-30, 1e20


def _fit_in_squares(function: Callable[[Array], Array], limit: float) -> list[float]:
    """Coefficients, highest first, of the polynomial in x^2 that follows an even function."""
    fit = Chebyshev.interpolate(
        lambda square: function(np.sqrt(square)), _TERM_COUNT - 1, (0, limit**2)
    )
    return [float(term) for term in fit.convert(kind=Polynomial).coef[::-1]]


_ARCTANGENT = _fit_in_squares(lambda slope: np.arctan(slope) / slope, 1)
_SINE = _fit_in_squares(lambda turns: np.sin(math.tau * turns) / turns, 0.5)
_COSINE = _fit_in_squares(lambda turns: np.cos(math.tau * turns), 0.5)


def _evaluate_polynomial(coefficients: list[float], square: Tensor) -> Tensor:
    total = square * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * square + coefficient
    return total


def compute_angle(real: Tensor, imaginary: Tensor) -> Tensor:
    """Return the phase as torch.angle does: 0 at the origin, and +pi on the negative real axis."""
    run, rise = real.abs().clamp_min(_MIN_MAGNITUDE), imaginary.abs()
    slope_from_diagonal = (rise - run) / (rise + run)
    from_vertical = (
        slope_from_diagonal
        * _evaluate_polynomial(_ARCTANGENT, slope_from_diagonal * slope_from_diagonal)
        - math.pi / 4
    )
    return (from_vertical * _compute_sign(real) + math.pi / 2) * _compute_sign(imaginary)


def _compute_sign(values: Tensor) -> Tensor:
    """1 at zero. A Where would say the same, but ONNX Runtime does not vectorise it."""
    return (values * _SIGN_SLOPE + 1).clamp(-1, 1)


def compute_cosine_and_sine(radians: Tensor) -> tuple[Tensor, Tensor]:
    turns = radians * (1 / math.tau)
    turns = turns - turns.round()
    square = turns * turns
    return _evaluate_polynomial(_COSINE, square), turns * _evaluate_polynomial(_SINE, square)
