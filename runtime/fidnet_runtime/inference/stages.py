"""The linear stages between the repair and the network: destriping, whitening and encoding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fidnet_runtime.backends.graph_engine import GraphEngine, Tensors
from fidnet_runtime.core.arrays import Array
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


def project_rows(
    engine: GraphEngine,
    values: Array,
    pixel_mask: Array,
    analysis: Array,
    synthesis: Array,
    intercept: Array,
    *,
    constant: Array | float = 0.0,
    min_count: int = MIN_CHANNEL_COUNT,
    expected_energy: Array | None = None,
    **band_arrays: Array,
) -> Tensors:
    """Run the graph `project` for the fit `synthesis @ (analysis @ x + constant) + intercept`.

    Args:
        min_count: zeros pad the components to so many, the last of which is the constant 1.
        band_arrays: the graph's other inputs. They are broadcast, and default to no effect.
    """
    count, (_, band_count, column_count) = max(len(analysis) + 1, min_count), values.shape
    arrays = {"gain": 1, "offset": 0, "residual_scale": 1, "energy_weight": 1} | band_arrays
    for name, array in arrays.items():
        is_image = name in ("gain", "offset")
        arrays[name] = np.broadcast_to(array, (band_count, column_count)[: 1 + is_image])
    return engine.run(
        "project",
        values=values,
        pixel_mask=pixel_mask,
        expected_energy=pixel_mask if expected_energy is None else expected_energy,
        analysis=pad_components(analysis, count),
        synthesis=np.vstack([pad_components(synthesis.T, count - 1), intercept]).T,
        constant=np.r_[pad_components(constant + np.zeros(len(analysis)), count - 1), 1],
        **arrays,  # type: ignore[arg-type]
    )


def mix_bands(engine: GraphEngine, spectra: Array, pixel_mask: Array, matrix: Array) -> Array:
    """Multiply each spectrum by the (mixed bands, bands) `matrix`."""
    zeros = np.zeros(matrix.shape[::-1])
    projected = project_rows(engine, spectra, pixel_mask, matrix, zeros, zeros[:, 0])["projected"]
    return engine.to_device(projected[..., : len(matrix)].swapaxes(1, 2))


def destripe_rows(
    engine: GraphEngine,
    rows: InputRows,
    repaired: RepairedRows,
    lines: Lines,
    pattern: StripePattern | None = None,
) -> RepairedRows:
    """Apply the lines' gains and biases, and subtract `pattern`. The input stays as it is."""
    filled = repaired.filled
    for defects, pad in zip(lines, (pad_columns, pad_rows), strict=True):
        if defects.has_affine_correction:
            filled = filled * engine.to_device(pad(defects.gain))
            filled += engine.to_device(pad(defects.bias))
    if pattern:
        filled = filled.copy() if filled is repaired.filled else filled
        visible = filled[: rows.shape[0], :, : rows.shape[1]]
        images = engine.to_device(pattern.images.transpose(2, 0, 1)[:, :, None])
        for image, spectrum in zip(
            images, engine.to_device(pattern.spectra[..., None]), strict=True
        ):
            visible -= image * spectrum
    if filled is repaired.filled:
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

    Args:
        leading_count: the number of components that the network takes.
        cell_sums: those of `repaired`, if they are known.
    """
    noise, subspace, unchanged = parameters.noise, parameters.subspace, repaired
    lines, correction = parameters.get_lines(rows.shape[0]), {}
    if parameters.pattern or lines[1].has_affine_correction or noise.whitening is not None:
        repaired = destripe_rows(engine, rows, repaired, lines, parameters.pattern)
    elif lines[0].has_affine_correction:  # the projection applies these at no cost
        correction = {"gain": pad_columns(lines[0].gain), "offset": pad_columns(lines[0].bias)}
    if noise.whitening is not None:
        mixed = mix_bands(engine, repaired.filled, rows.pixel_mask, noise.whitening.T)
        repaired = replace(repaired, filled=mixed)
    sigma, mean = noise.mixed_sigma, noise.mix_spectra(subspace.mean)
    analysis = (subspace.basis / subspace.sigma).T / sigma
    outputs = project_rows(
        engine,
        repaired.filled,
        rows.pixel_mask,
        analysis,
        subspace.basis * subspace.sigma * sigma[:, None],
        mean,
        constant=-analysis @ mean,
        min_count=count_spatial_components(subspace, leading_count) + 1,
        expected_energy=repaired.residual_weight * float(compute_residual_fraction(subspace).sum()),
        residual_scale=1 / sigma,
        **correction,
    )
    if correction:
        repaired = replace(repaired, filled=rows.clear_empty_pixels(outputs["corrected"]))
    if cell_sums is None or repaired is not unchanged:
        cell_sums = sum_samples(engine, repaired.filled, rows.shape).cells
    return EncodedRows(rows, repaired, cell_sums, outputs["projected"])
