"""The linear stages between the repair and the network: destriping, whitening and encoding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine, Tensors
from fidnet_runtime.core.arrays import Array, split_into_blocks
from fidnet_runtime.core.buffers import allocate_array
from fidnet_runtime.core.devices import to_host
from fidnet_runtime.inference.parameters import EncoderParameters, Lines, StripePattern
from fidnet_runtime.inference.rows import EncodedRows, InputRows, RepairedRows
from fidnet_runtime.inference.spatial import (
    compute_residual_fraction,
    count_spatial_components,
    pad_components,
)
from fidnet_runtime.inference.tile_layout import round_to_cells

MIN_CHANNEL_COUNT = 3  # of the graphs' components, with the constant


def pad_columns(values: Array) -> Array:
    """Return (columns, bands) as the (bands, columns) of a buffer, with zeros in the padding."""
    return pad_components(values, round_to_cells(len(values))).T


def pad_rows(values: Array) -> Array:
    """Return (rows, bands) as the (rows, bands, 1) of a buffer, with zeros in the padding."""
    return pad_components(values, round_to_cells(len(values)))[..., None]


def scale_rows(
    engine: GraphEngine, buffer: Array, gain: Array | None, offset: Array, is_in_place: bool = False
) -> Array:
    """Return `buffer * gain + offset`, for the host's values of each column or of each row."""
    factor, term = None if gain is None else engine.to_device(gain), engine.to_device(offset)
    if engine.is_traced:
        scaled: Array = (buffer if factor is None else buffer * factor) + term
        return scaled
    result = buffer if is_in_place else allocate_array(buffer)
    if factor is not None and factor.ndim == 2:  # NumPy is slower on a broadcast innermost axis
        factor = engine.to_device(np.broadcast_to(factor, buffer.shape[1:]))

    def scale_block(rows: slice) -> None:
        block = buffer[rows]
        if factor is not None:
            block = np.multiply(block, factor[rows] if factor.ndim == 3 else factor, result[rows])
        np.add(block, term[rows] if term.ndim == 3 else term, result[rows])

    with np.errstate(over="ignore", invalid="ignore"):
        engine.map_blocks(scale_block, split_into_blocks(buffer))
    return result


def describe_projection(
    analysis: Array,
    synthesis: Array,
    intercept: Array,
    constant: Array | float = 0.0,
    min_count: int = MIN_CHANNEL_COUNT,
) -> Tensors:
    """Return the graphs' inputs for the fit `synthesis @ (analysis @ x + constant) + intercept`.

    Zeros pad the components to `min_count`, the last of which is the constant 1.
    """
    count = max(len(analysis) + 1, min_count)
    return {
        "analysis": pad_components(analysis, count),
        "synthesis": np.vstack([pad_components(synthesis.T, count - 1), intercept]).T,
        "constant": np.r_[pad_components(constant + np.zeros(len(analysis)), count - 1), 1],
    }


def mix_bands(engine: GraphEngine, spectra: Array, pixel_mask: Array, matrix: Array) -> Array:
    """Multiply each spectrum by the (mixed bands, bands) `matrix`."""
    zeros = np.zeros(matrix.shape[::-1])
    encoded = engine.run(
        "encode",
        **describe_projection(matrix, zeros, zeros[:, 0]),
        filled=spectra,
        pixel_mask=pixel_mask,
        expected_energy=pixel_mask,
        energy_weight=zeros[:, 0],
    )["encoded"]
    return engine.to_device(encoded[..., : len(matrix)].swapaxes(1, 2)) * pixel_mask


def destripe_rows(
    engine: GraphEngine,
    rows: InputRows,
    repaired: RepairedRows,
    lines: Lines,
    pattern: StripePattern | None = None,
    is_in_place: bool = False,
) -> RepairedRows:
    """Apply the lines' gains and biases, and subtract `pattern`."""
    filled, is_changed = repaired.filled, False
    for defects, pad in zip(lines, (pad_columns, pad_rows), strict=True):
        if defects.has_affine_correction:
            gain = pad(defects.gain) if (defects.gain != 1).any() else None
            filled = scale_rows(engine, filled, gain, pad(defects.bias), is_in_place or is_changed)
            is_changed = True
    if pattern:
        filled = filled if is_in_place or is_changed else filled.copy()
        visible = filled[: rows.shape[0], :, : rows.shape[1]]
        images = engine.to_device(pattern.images.transpose(2, 0, 1)[:, :, None])
        spectra = engine.to_device(pattern.spectra[..., None])
        for block in split_into_blocks(visible):
            for image, spectrum in zip(images, spectra, strict=True):
                visible[block] -= image[block] * spectrum
    if not (is_changed or pattern):
        return repaired
    return replace(repaired, filled=rows.clear_empty_pixels(filled))


class SampleSums(NamedTuple):
    """Sums of a buffer, on its device, without the padding of lines.

    Attributes:
        cells: (cell rows, cell columns, bands).
        lines: the (segments, bands, columns) and (rows, bands, segments) sums.
    """

    cells: Array
    lines: tuple[Array, Array]

    def get_lines(self) -> tuple[Array, Array]:
        """Return the (bands, segments, lines) sums of the columns and of the rows, on the host."""
        columns, rows = (to_host(sums).astype("f4", copy=False) for sums in self.lines)
        return columns.swapaxes(0, 1), rows.transpose(1, 2, 0)


def sum_samples(
    engine: GraphEngine, buffer: Array, shape: tuple[int, int], poolings: Sequence[Array] = ()
) -> SampleSums:
    """Sum the cells and the lines of a buffer.

    Args:
        shape: the rows and columns without the padding.
        poolings: the (segments, rows) and (segments, columns) matrices; by default, whole lines.
    """
    row_pooling, column_pooling = (
        pad_columns(pooling.T) for pooling in poolings or [np.ones((1, size)) for size in shape]
    )
    outputs = engine.run(
        "sum_samples", filled=buffer, row_pooling=row_pooling.T, column_pooling=column_pooling
    )
    lines = outputs["column_sums"][..., : shape[1]], outputs["row_sums"][: shape[0]]
    return SampleSums(outputs["cell_sums"], lines)


def encode_rows(
    engine: GraphEngine,
    rows: InputRows,
    repaired: RepairedRows,
    parameters: EncoderParameters,
    leading_count: int,
    cell_sums: Array | None = None,
) -> EncodedRows:
    """Destripe and decorrelate `repaired`, and project it on the components.

    Its buffer is overwritten.

    Args:
        leading_count: the number of components that the network takes.
        cell_sums: those of `repaired`, if they are known.
    """
    noise, subspace, unchanged = parameters.noise, parameters.subspace, repaired
    lines = parameters.get_lines(rows.shape[0])
    repaired = destripe_rows(engine, rows, repaired, lines, parameters.pattern, is_in_place=True)
    if noise.whitening is not None:
        mixed = mix_bands(engine, repaired.filled, rows.pixel_mask, noise.whitening.T)
        repaired = replace(repaired, filled=mixed)
    sigma, mean = noise.mixed_sigma, noise.mix_spectra(subspace.mean)
    analysis = (subspace.basis / subspace.sigma).T / sigma
    synthesis = subspace.basis * subspace.sigma * sigma[:, None]
    min_count = count_spatial_components(subspace, leading_count) + 1
    encoded = engine.run(
        "encode",
        **describe_projection(analysis, synthesis, mean, -analysis @ mean, min_count),
        filled=repaired.filled,
        pixel_mask=rows.pixel_mask,
        expected_energy=repaired.residual_weight * float(compute_residual_fraction(subspace).sum()),
        energy_weight=1 / sigma**2,
    )["encoded"]
    if cell_sums is None or repaired is not unchanged:
        cell_sums = sum_samples(engine, repaired.filled, rows.shape).cells
    return EncodedRows(rows, repaired, cell_sums, encoded)
