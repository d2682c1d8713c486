"""Figures published in the FIDNet paper."""

from typing import NamedTuple

from fidnet import NetworkConfig

TABLE_4_HARDWARE = "NVIDIA RTX 3090"
# method, PSNR, parameters (M), "GFLOPS", seconds; all at 512 x 512 x 31
TABLE_4 = (
    ("GRNet", 31.67, 41.44, 610.7, 0.466),
    ("MACNet", 30.75, 0.43, None, 2.709),
    ("T3SC", 35.68, 0.83, None, 0.758),
    ("SST", 39.58, 4.10, 2082.4, 2.265),
    ("SERT", 40.44, 1.91, 1018.9, 0.872),
    ("HSDT", 40.76, 0.13, None, 1.032),
    ("FIDNet", 40.89, 0.48, 2115.6, 0.841),
)


class Ablation(NamedTuple):
    network: NetworkConfig
    parameters_m: float
    gflops: float
    psnr: float
    psnr_without_fourier_loss: float | None = None


# The paper gives no size for these two. Their "GFLOPS" fit multiply-accumulates on its WDC crop.
TABLE_5_AND_6_SHAPE = (256, 256, 191)
TABLE_5 = (
    Ablation(NetworkConfig(variant="baseline"), 0.46, 1470.3, 38.53, 38.39),
    Ablation(NetworkConfig(variant="baseline+f"), 0.47, 1545.0, 39.02, 38.74),
    Ablation(NetworkConfig(variant="fidnet"), 0.48, 1641.1, 39.36, 39.03),
)
TABLE_6 = (
    Ablation(NetworkConfig(8, 8), 0.22, 820.4, 37.88),
    Ablation(NetworkConfig(8, 12), 0.47, 1500.8, 38.52),
    Ablation(NetworkConfig(8, 16), 0.82, 2444.4, 38.56),
    Ablation(NetworkConfig(12, 8), 0.25, 1138.3, 38.44),
    Ablation(NetworkConfig(12, 12), 0.48, 1629.5, 39.36),
    Ablation(NetworkConfig(12, 16), 0.85, 2784.7, 39.47),
    Ablation(NetworkConfig(16, 8), 0.29, 1570.1, 38.53),
    Ablation(NetworkConfig(16, 12), 0.54, 2272.9, 39.24),
    Ablation(NetworkConfig(16, 16), 0.89, 3239.0, 39.27),
)
# weight of the Fourier loss, PSNR
TABLE_7 = ((1.0, 38.62), (0.1, 38.71), (0.01, 39.36), (0.001, 39.28), (0.0, 39.03))
