"""The names and strengths of the noise cases, which commands need before PyTorch is loaded."""

from typing import Literal, get_args

NoiseCase = Literal[
    "gaussian",
    "stripes",
    "deadlines",
    "impulse",
    "mixture",
    "sensor",
    "counts",
    "speckle",
    "heavy_tails",
    "patchy_stripes",
]
NOISE_CASES: tuple[NoiseCase, ...] = get_args(NoiseCase)
PAPER_CASES = NOISE_CASES[:5]

GAUSSIAN_LEVELS = (10, 30, 50, 70)  # sigmas, over 255
IMPULSE_FRACTIONS = (0.1, 0.3, 0.5, 0.7)
LINE_FRACTIONS = (0.05, 0.15)
STRIPE_OFFSET = 0.25
