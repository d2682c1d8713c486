"""Detection thresholds of the default pipeline, each derived from its false-alarm rate.

Thresholds are in standard deviations of Gaussian noise. The graphs embed some of them, so run
`make graphs` after a change.
"""

from statistics import NormalDist


def compute_threshold_sigma(false_alarm_rate: float) -> float:
    """Return the magnitude that unit Gaussian noise exceeds with this probability."""
    return -NormalDist().inv_cdf(false_alarm_rate / 2)


# Tests on every sample, or on every line of every band: less than one false alarm in a section.
SAMPLE_THRESHOLD_SIGMA = compute_threshold_sigma(5e-8)  # 5.45
# Tests on windows of several samples, whose false alarms restore little noise.
WINDOW_THRESHOLD_SIGMA = compute_threshold_sigma(1.6e-6)  # 4.8
# Tests on every pixel, or on every band: less than one false alarm in a section.
PIXEL_THRESHOLD_SIGMA = compute_threshold_sigma(7e-6)  # 4.5
# Further detections in a section that has passed a test above.
CONFIRMED_THRESHOLD_SIGMA = compute_threshold_sigma(5e-4)  # 3.5
# The components of a detected point target, and the samples of a detected cell.
MEMBER_THRESHOLD_SIGMA = compute_threshold_sigma(1.25e-2)  # 2.5
# The restored fraction of a residual rises from 0 to 1 over this width around its threshold.
RESTORATION_RAMP_SIGMA = 0.5
MIN_RESTORED_SIGMA = SAMPLE_THRESHOLD_SIGMA - RESTORATION_RAMP_SIGMA / 2
# An outlier's weight falls from 1 to 0 over this range of squared sigmas around its threshold.
OUTLIER_RAMP_WIDTH = 10.0

# A band has no measurable noise if less of its unshared variance is white in space. It is whitened
# as if it had this much, or it would dominate every estimate.
MIN_WHITE_FRACTION = 0.001
# Normalized samples of a larger magnitude are predicted, so that squares stay finite in FP32.
MAX_NORMALIZED_MAGNITUDE = 1e6
# The network's input unit. Stored networks were trained with it; a change needs a new format.
SIGMAS_PER_UNIT = 4.0
