"""What is in a cube file and how noisy it is, without running a network."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fidnet_runtime.backends.base import open_cpu_graphs
from fidnet_runtime.core.arrays import check_size
from fidnet_runtime.core.resources import Resources, count_cpu_cores
from fidnet_runtime.findings import Findings, SectionTask
from fidnet_runtime.io import open_cube
from fidnet_runtime.io.axis_order import check_axis_order
from fidnet_runtime.io.masking import NodataMasker
from fidnet_runtime.io.metadata import Metadata
from fidnet_runtime.model.file import DEFAULT_MODEL, ModelFile
from fidnet_runtime.pipeline.components import ComponentPipeline
from fidnet_runtime.tiling.sections import map_sections
from fidnet_runtime.tiling.tiles import Tiling
from fidnet_runtime.tiling.windows import Window, WindowConfig

_MAX_SECTION_COUNT = 4


@dataclass(frozen=True)
class Survey:
    """What `survey_file` found.

    Attributes:
        format, variable: the file's format, and the cube's name if it is in a container.
        shape, dtype: the rows, columns and bands, and the name of the samples' type.
        metadata: what the file says, as in `Cube`.
        rows_examined, findings: how many rows were looked at, and what was found in them.
    """

    format: str
    variable: str | None
    shape: tuple[int, int, int]
    dtype: str
    metadata: Metadata
    rows_examined: int
    findings: Findings

    @property
    def flagged_bands(self) -> list[int]:
        """The bands that the file flags as unusable."""
        return self.metadata.bad_bands

    def as_json(self) -> dict[str, Any]:
        metadata = self.metadata
        lists = {"wavelengths": metadata.wavelengths, "fwhm": metadata.fwhm}
        return {
            "format": self.format,
            "variable": self.variable,
            "shape": self.shape,
            "dtype": self.dtype,
            "nodata": _to_json_number(metadata.nodata),
            **{
                key: None if values is None else list(map(_to_json_number, values))
                for key, values in lists.items()
            },
            "wavelength_units": metadata.wavelength_units,
            "flagged_bands": self.flagged_bands,
            "rows_examined": self.rows_examined,
            **self.findings.as_json(),
        }


def _to_json_number(number: float | None) -> float | str | None:
    """JSON has no NaN or infinity."""
    return None if number is None else float(number) if np.isfinite(number) else str(number)


def survey_file(
    path: str | PathLike[str],
    *,
    variable: str | None = None,
    layout: str | None = None,
    nodata: float | None = None,
) -> Survey:
    """Measure a file's noise and find its stripes, without denoising it.

    A long cube is examined in a few evenly spaced sections. The options are those of `read_cube`.
    """
    with open_cube(Path(path), variable, layout) as cube:
        check_size(cube.shape)
        check_axis_order(cube)
        masker, findings = NodataMasker(cube, nodata), Findings.create_empty(cube.shape)
        bands, rows, columns = cube.shape
        pipeline = ComponentPipeline(Tiling(ModelFile.read(DEFAULT_MODEL).info))
        height = pipeline.sections.choose_height(bands, columns)
        if rows <= _MAX_SECTION_COUNT * height:
            row_ranges = [slice(0, rows)]
        else:
            tops = np.linspace(0, rows - height, _MAX_SECTION_COUNT, dtype=int).tolist()
            row_ranges = [slice(top, top + height) for top in tops]
        with closing(open_cpu_graphs(count_cpu_cores())) as engine:
            create_task = pipeline.start_survey(engine)
            for row_range in row_ranges:
                findings.add(_examine_rows(masker, row_range, pipeline.sections, create_task))
    examined = sum(row_range.stop - row_range.start for row_range in row_ranges)
    dtype = cube.samples.dtype.name
    return Survey(
        cube.format,
        cube.entry.variable,
        (rows, columns, bands),
        dtype,
        cube.metadata,
        examined,
        findings,
    )


def _examine_rows(
    masker: NodataMasker,
    row_range: slice,
    config: WindowConfig,
    create_task: Callable[[], SectionTask],
) -> Iterator[tuple[Window, Findings]]:
    """Yield the findings of each section of `row_range`, with its window in the whole cube."""
    height = config.choose_height(*masker.source.shape[::2])
    tops = range(row_range.start, row_range.stop, height)
    blocks = (masker.read(slice(top, min(top + height, row_range.stop))) for top in tops)
    for section, _, findings in map_sections(blocks, create_task, config, Resources()):
        rows = replace(section.window.rows, start=row_range.start + section.window.rows.start)
        yield replace(section.window, rows=rows), findings
