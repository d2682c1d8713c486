"""The bits of a quality mask."""

from enum import IntFlag


class QualityFlag(IntFlag):
    """What was done to a sample. A quality mask holds the sum of these; 0 is denoised only.

    Attributes:
        NO_DATA: 1. It is a no-data sample, or fill.
        SATURATED: 2. It is at its band's saturation level.
        REPLACED: 4. It was an outlier or a stuck value, and was predicted from the other bands.
        FILLED: 8. It lies on a dead line or a bad detector pixel, and was predicted.
        DESTRIPED: 16. It lies on a stripe that was corrected.
        RESTORED: 32. What was removed did not look like noise, and was put back.
        UNCHANGED: 64. The output equals the input.
    """

    NO_DATA = 1
    SATURATED = 2
    REPLACED = 4
    FILLED = 8
    DESTRIPED = 16
    RESTORED = 32
    UNCHANGED = 64
