"""Limits what a network removes to the power of the noise."""

import numpy as np

from fidnet_runtime.bands.noise import HEAVY_NOISE
from fidnet_runtime.core.arrays import Array, Float32Array, split_into_blocks
from fidnet_runtime.core.devices import to_device, to_host
from fidnet_runtime.core.statistics import count_by_band

# Allowances for the estimate's error. Leaving a tenth of heavy noise costs many dB, and faulty
# lines are few enough for their variance to be misjudged. Below 2, none can make a band worse.
_MILD_VARIANCE_INFLATION, _HEAVY_VARIANCE_INFLATION = 1.1, 1.5
# Impulses and dead lines of variance v also shift a band by up to 2v, which no variance shows.
_SHIFT_PER_VARIANCE = 2.0
_MIN_NOISE = 1e-7  # FP32's resolution of the unit range


def limit_to_noise(removed: Float32Array, variance: Array) -> None:
    """Shrink, in place, what was removed from each band to at most the power of its noise.

    `removed` is (bands, rows, columns) on the unit range. Its no-data samples are NaN, and end up
    finite.
    """
    nodata_mask = np.isnan(removed)
    valid_counts = (removed[0].size - count_by_band(nodata_mask)).clip(1)
    np.copyto(removed, 0, where=nodata_mask)
    is_noiseless, is_heavy = variance < _MIN_NOISE**2, variance > HEAVY_NOISE**2
    variance_inflation = np.where(is_heavy, _HEAVY_VARIANCE_INFLATION, _MILD_VARIANCE_INFLATION)
    allowed = valid_counts * (variance_inflation * variance + (_SHIFT_PER_VARIANCE * variance) ** 2)
    gains = 1.0 * ~is_noiseless
    # Heavy noise is judged alone in each band, or their shared shifts would count as signal.
    gains[is_heavy] = 1 / np.maximum(1, compute_energies(removed)[is_heavy] / allowed[is_heavy])
    removed *= to_device(gains, like=removed)[:, None, None]
    mild_bands = np.flatnonzero(~is_noiseless & ~is_heavy)
    if mild_bands.size:
        _shrink_together(
            removed,
            to_device(mild_bands, like=removed, dtype=int),
            np.sqrt(allowed[mild_bands])[:, None],
        )


def compute_energies(cube: Array) -> Array:
    """Return each band's sum of squares, on the host."""
    sums = [(cube[block] ** 2).sum(axis=(1, 2)) for block in split_into_blocks(cube)]
    return to_host(np.concatenate(sums)).astype(float)


def _shrink_together(removed: Float32Array, bands: Array, limit: Array) -> None:
    """Leaked signal is shared between bands and noise is not, so each direction gets its gain."""
    chunks = [(bands, rows) for rows in split_into_blocks(removed.swapaxes(0, 1))]
    products = np.zeros((bands.size, bands.size))
    for chunk in chunks:
        relative = removed[chunk].reshape(bands.size, -1) / to_device(
            limit, like=removed, dtype=float
        )
        products += to_host(relative @ relative.T)
    excess, directions = np.linalg.eigh(products)
    shrink = limit * (directions / np.maximum(excess, 1) @ directions.T) / limit.T
    for chunk in chunks:
        block = removed[chunk]
        removed[chunk] = (
            to_device(shrink, like=block, dtype=float) @ block.reshape(len(block), -1)
        ).reshape(block.shape)
