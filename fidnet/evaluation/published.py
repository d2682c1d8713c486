"""The paper's scores for FIDNet, as PSNR, whole-band SSIM and SAM, and the data behind them."""

from collections.abc import Sequence

# Table 1: mixture noise.
SCORES_BY_DATA_SET = {
    "ICVL": (40.89, 0.9941, 0.0463),
    "CAVE": (37.89, 0.9888, 0.2219),
    "Pavia": (34.26, 0.9722, 0.1266),
    "WDC": (39.36, 0.9523, 0.1042),
}
# Table 2: the KAIST data set.
SCORES_BY_CASE = {
    "gaussian": (40.52, 0.9935, 0.1236),
    "stripes": (40.30, 0.9937, 0.1257),
    "deadlines": (40.14, 0.9929, 0.1300),
    "impulse": (39.55, 0.9930, 0.1381),
    "mixture": (38.84, 0.9907, 0.1489),
}
# The number of scenes, and their (bands, rows, columns).
DATA_SETS = {
    "ICVL": (50, (31, 512, 512)),
    "CAVE": (30, (31, 512, 512)),
    "Pavia": (1, (102, 384, 384)),
    "WDC": (1, (191, 256, 256)),
    "KAIST": (10, (31, 2048, 2048)),
}


def compare_data(shapes: Sequence[tuple[int, ...]]) -> str:
    """Return a sentence on whether scenes of these `shapes` can be one of the paper's test sets."""
    for name, (count, shape) in DATA_SETS.items():
        if list(shapes) == count * [shape]:
            return (
                f"These scenes have the number and size of the paper's {name} set. If they are "
                "that set, its rows differ from ours only by the draw of the noise."
            )
    return "These scenes differ from the paper's in number or size, so its rows are not comparable."
