"""Detects a bare array whose bands are not on its last axis."""

import numpy as np

from fidnet_runtime.core.arrays import DEFAULT_LAYOUT, Array
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.core.nodata import to_float_with_nan
from fidnet_runtime.io import Source, translate_read_errors
from fidnet_runtime.io.source import LayoutEvidence

_SIDE, _MAX_SAMPLE_COUNT = 48, 8_000_000
_MIN_AXIS_LENGTH = 8
_PATTERN_COUNT = 3
_AXIS_ORDINALS = ("first", "second", "last")
_MIN_RESIDUAL_RATIO = 4.0
_MIN_SPATIAL_RESIDUAL = 0.25


def check_axis_order(source: Source) -> None:
    """Raise InputError if a guessed layout is clearly wrong.

    A few spectra explain the bands, but no few patterns explain a scene's rows or columns.
    """
    bands, rows, columns = source.shape
    if source.layout_evidence is not LayoutEvidence.NONE or min(source.shape) < _MIN_AXIS_LENGTH:
        return
    height = max(_MIN_AXIS_LENGTH, _MAX_SAMPLE_COUNT // (bands * columns))
    with translate_read_errors(source.path):
        cube = source.read(slice(max(0, (rows - height) // 2), (rows + height) // 2 + 1))
    sample = to_float_with_nan(
        cube[
            np.ix_(*(np.unique(np.linspace(0, size - 1, _SIDE, dtype=int)) for size in cube.shape))
        ]
    )
    if np.isnan(sample).mean() > 0.5 or np.nanmin(sample) == np.nanmax(sample):
        return
    sample = np.nan_to_num(sample - np.nanmedian(sample)).astype(np.float64)
    sample /= np.abs(sample).max()
    along_bands, *spatial = (_compute_residual_fraction(sample, axis) for axis in range(3))
    best_axis = int(np.argmin(spatial))
    if (
        min(along_bands, max(spatial))
        > max(_MIN_SPATIAL_RESIDUAL, _MIN_RESIDUAL_RATIO * spatial[best_axis])
        and sample.shape[1 + best_axis] >= 2 * _MIN_AXIS_LENGTH
    ):
        # Bare arrays are guessed to have their bands last, and the pages of a TIFF to be bands.
        guess = "bhw" if source.format == "geotiff" else DEFAULT_LAYOUT
        axis = guess.index("hw"[best_axis])
        sizes = " x ".join(str(source.shape["bhw".index(name)]) for name in guess)
        suggested = f"{'hw'[:axis]}b{'hw'[axis:]}"
        guessed_ordinal = _AXIS_ORDINALS[guess.index("b")]
        raise InputError(
            f"{source.path}: its bands seem to lie along the {_AXIS_ORDINALS[axis]} axis of "
            f"{sizes}, not the {guessed_ordinal}; add `layout='{suggested}'`, or "
            f"`layout='{guess}'` if they are {guessed_ordinal}"
        )


def _compute_residual_fraction(cube: Array, axis: int) -> float:
    """Return the fraction of the slices along an axis that their strongest few patterns leave."""
    slices = np.moveaxis(cube, axis, 0)
    for others in ((0, 1), (0, 2), (1, 2)):
        slices = slices - slices.mean(axis=others, keepdims=True)
    slices = slices.reshape(len(slices), -1)
    energies = np.linalg.eigvalsh(slices @ slices.T)
    return float(energies[:-_PATTERN_COUNT].sum() / (energies.sum() + 1e-30))
