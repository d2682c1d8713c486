"""Parameters and arithmetic of each configuration, beside the paper's Tables 5 and 6."""

import math
from dataclasses import dataclass

import torch
from torch.utils.flop_counter import FlopCounterMode

from fidnet import FIDNet, NetworkConfig
from fidnet.network.fourier import SpectrumFilter
from fidnet_runtime.cli.tables import format_table
from paper import TABLE_5, TABLE_5_AND_6_SHAPE, TABLE_6


@dataclass(frozen=True)
class Cost:
    """`flops` is two for each multiply-accumulate, plus `fft_flops`."""

    parameters: int
    multiply_accumulates: int
    fft_flops: int
    flops: int


def count_cost(config: NetworkConfig, shape: tuple[int, int, int]) -> Cost:
    """Count the cost of one whole cube of (rows, columns, bands), on tensors without data."""
    rows, columns, bands = shape
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        network = FIDNet(config)
        network(torch.empty(1, bands, rows, columns))
    filters = sum(isinstance(module, SpectrumFilter) for module in network.modules())
    transforms = 2 * filters * config.spatial_width * bands
    # PyTorch counts FFTs as free. This is FFTW's convention for a real transform.
    fft_flops = round(transforms * 2.5 * rows * columns * math.log2(rows * columns))
    products = counter.get_total_flops()
    parameters = sum(parameter.numel() for parameter in network.parameters())
    return Cost(parameters, products // 2, fft_flops, products + fft_flops)


def main() -> None:
    rows = []
    for config, millions, giga, *_ in (*TABLE_5, *TABLE_6):
        cost = count_cost(config, TABLE_5_AND_6_SHAPE)
        name = (config.variant, config.spatial_width, config.spectral_width)
        ours = (f"{cost.parameters / 1e6:.2f}", f"{cost.multiply_accumulates / 1e9:.1f}")
        rows.append((*name, ours[0], millions, ours[1], giga))
    print("Tables 5 and 6, at {} x {} x {}".format(*TABLE_5_AND_6_SHAPE))
    print(
        format_table(("variant", "C_SFR", "C_Spec", "params (M)", "paper", "GMAC", "paper"), rows)
    )


if __name__ == "__main__":
    main()
