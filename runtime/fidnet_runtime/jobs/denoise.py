"""Denoises one file into another, a section at a time."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fidnet_runtime.calibration.acquisition import Acquisition
from fidnet_runtime.core.arrays import DEFAULT_LAYOUT, check_size
from fidnet_runtime.core.atomic import (
    PendingOutputs,
    check_destination,
    check_free_space,
    lock_output,
)
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.denoiser import Denoiser
from fidnet_runtime.findings import Findings
from fidnet_runtime.io import (
    Target,
    check_target,
    keeps_format,
    list_output_files,
    open_cube,
    write_cube,
)
from fidnet_runtime.io.axis_order import check_axis_order
from fidnet_runtime.io.masking import NodataMasker, can_hold
from fidnet_runtime.io.metadata import PROVENANCE_KEYS
from fidnet_runtime.jobs.annotation_files import AnnotationFile
from fidnet_runtime.jobs.strips import InsufficientPrecisionError, Strips
from fidnet_runtime.pipeline.components import ComponentPipeline
from fidnet_runtime.report.excerpt import Excerpt
from fidnet_runtime.summary import SummaryMixin
from fidnet_runtime.version import VERSION


@dataclass(frozen=True)
class FileResult(SummaryMixin):
    """What `denoise_file` did.

    Attributes:
        files: those that were written.
        shape: the rows, columns and bands.
        findings: the noise that was found, and what was repaired.
        seconds: how long it took.
        dtype: the type of the samples that were written.
        widened: that is a float type, because rounding would have added too much error.
        left_out: descriptions of whatever the input has that the output cannot hold.
    """

    files: list[Path]
    shape: tuple[int, int, int]
    findings: Findings
    seconds: float
    dtype: np.dtype[Any]
    widened: bool
    left_out: list[str]


def denoise_file(
    source: str | PathLike[str],
    target: str | PathLike[str],
    denoiser: Denoiser | None = None,
    *,
    variable: str | None = None,
    layout: str | None = None,
    dtype: DTypeLike | None = None,
    nodata: float | None = None,
    overwrite: bool = False,
    report: str | PathLike[str] | None = None,
    uncertainty: str | PathLike[str] | None = None,
    quality_mask: str | PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
    job: str | None = None,
) -> FileResult:
    """Denoise a cube file into another, whose extension picks its format.

    Args:
        denoiser: by default, the bundled model on the fastest backend.
        variable: the cube's name in a file that holds several.
        layout: the axis order of files that store a bare array.
        dtype: the result's type; by default the source's, unless rounding to its integers would
            add more error than is left.
        nodata: a value that marks no-data samples, besides any that the file declares.
        report: where to write an HTML page about the run.
        uncertainty, quality_mask: where to write those of `Result`, as cubes on the same grid.
        progress: called with the rows done, and the rows in all.
        job: a digest to record in the output, by which a batch identifies it.
    """
    start, source, target = time.perf_counter(), Path(source), Path(target)
    report_path = None if report is None else Path(report)
    requested = {"uncertainty": uncertainty, "quality_mask": quality_mask}
    annotation_paths = {name: Path(path) for name, path in requested.items() if path is not None}
    check_destination(target, source, overwrite=overwrite)
    with open_cube(source, variable, layout, target.parent) as cube, ExitStack() as exit_stack:
        files = list_output_files(target, cube.path)
        exit_stack.enter_context(lock_output(files[0]))
        denoiser = denoiser or exit_stack.enter_context(Denoiser(wait=False))
        inputs = [*cube.files, *denoiser.processor.files]
        extra_outputs = [
            file
            for path in annotation_paths.values()
            for file in list_output_files(path, cube.path)
        ]
        _check_outputs(files, extra_outputs, report_path, inputs, overwrite)
        check_size(cube.shape)
        if not denoiser.processor.is_calibrated:  # or the references confirm the order
            check_axis_order(cube)
        denoiser.processor.warm_up(*cube.shape[1:])
        input_masker = NodataMasker(cube, nodata)
        output_masker = _create_output_masker(
            input_masker, target, dtype, denoiser.processor.is_calibrated
        )
        dtype = np.float32 if dtype is None and denoiser.processor.is_calibrated else dtype
        file_options = {"variable": variable, "layout": layout, "nodata": nodata}
        provenance = _describe_provenance(denoiser, file_options, job)
        plan_target = partial(
            _plan_target, target, output_masker, layout or DEFAULT_LAYOUT, provenance
        )
        plan = plan_target(dtype)
        may_widen, initial_dtype = dtype is None and plan.dtype.kind in "iu", plan.dtype
        annotation_files = [
            exit_stack.enter_context(AnnotationFile(name, path, plan))
            for name, path in annotation_paths.items()
        ]
        annotate = bool(
            annotation_files
            or (report_path and isinstance(denoiser.processor.pipeline, ComponentPipeline))
        )
        outputs = exit_stack.enter_context(PendingOutputs())
        while True:
            strips = Strips(
                denoiser.processor.denoise_rows(
                    input_masker.iterate_blocks(),
                    layout,
                    annotate,
                    Acquisition.from_metadata(cube.metadata),
                ),
                may_widen,
            )
            if finer_dtype := strips.find_finer_dtype(plan.dtype):
                plan = plan_target(finer_dtype)
            findings = Findings.create_empty(cube.shape)
            excerpt = Excerpt(cube.shape) if report_path else None
            blocks = strips.iterate_stored_blocks(
                output_masker, plan.dtype, findings, excerpt, annotation_files, progress
            )
            try:
                write_cube(plan, blocks, outputs)
                break
            except InsufficientPrecisionError as error:
                plan = plan_target(error.required_dtype)
        for file in annotation_files:
            file.write(outputs)
        if report_path and excerpt:
            from fidnet_runtime.report.page import write_report

            with outputs.stage([report_path]) as [temporary_path]:
                write_report(temporary_path, excerpt, plan, findings)
        _check_outputs(files, extra_outputs, report_path, inputs, overwrite)  # after other writers
    bands, rows, columns = cube.shape
    seconds, widened = time.perf_counter() - start, plan.dtype != initial_dtype
    return FileResult(
        files + extra_outputs,
        (rows, columns, bands),
        findings,
        seconds,
        plan.dtype,
        widened,
        plan.dropped,
    )


def _check_outputs(
    cube_files: list[Path],
    annotation_files: list[Path],
    report_path: Path | None,
    inputs: list[Path],
    overwrite: bool,
) -> None:
    """Raise InputError unless all outputs are writable, distinct, and none of the `inputs`."""
    outputs = [*cube_files, *annotation_files, *filter(None, [report_path])]
    for path in outputs:
        check_destination(path, *inputs, overwrite=overwrite)
    if report_path and report_path.resolve() in map(Path.resolve, cube_files):
        raise InputError(f"{report_path} is also the output; name another file for the report")
    if len(set(map(Path.resolve, outputs))) < len(outputs):
        raise InputError("two of the outputs are one file; give each its own name")


def _describe_provenance(
    denoiser: Denoiser, file_options: dict[str, Any], job: str | None
) -> dict[str, str]:
    """Return the metadata that record the version, the model and the options in an output."""
    options = denoiser.processor.options.describe_result_options() | file_options
    text = "; ".join(f"{name}={value}" for name, value in options.items() if value is not None)
    values = (VERSION, denoiser.processor.model_name, text, job)
    return {key: value for key, value in zip(PROVENANCE_KEYS, values, strict=True) if value}


def _create_output_masker(
    masker: NodataMasker, target: Path, dtype: DTypeLike | None, is_calibrated: bool
) -> NodataMasker:
    """Return the masker of the result.

    What a file says of its counts is not true of calibrated values.
    """
    source, metadata = masker.source, masker.source.metadata
    if not is_calibrated:
        has_others = (
            bool(metadata.extra_nodata or metadata.valid_range) and metadata.nodata is not None
        )
        return replace(masker, has_one_marker=has_others and not keeps_format(target, source))
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise InputError("calibrated values need a float type; drop `dtype`")
    return NodataMasker(source.drop_unit(), None)


def _plan_target(
    path: Path,
    masker: NodataMasker,
    layout: str,
    provenance: dict[str, str],
    dtype: DTypeLike | None,
) -> Target:
    cube = masker.source
    output_dtype: np.dtype[Any] = cube.samples.dtype if dtype is None else np.dtype(dtype)
    if output_dtype.kind not in "iuf":
        raise InputError(f"a cube cannot be of type {output_dtype}; choose integers or floats")
    nodata = masker.nodata
    if nodata is not None and not can_hold(output_dtype, nodata):
        if nodata == masker.user_nodata or can_hold(cube.samples.dtype, nodata):
            raise InputError(
                f"{output_dtype.name} cannot hold the no-data value {nodata:g}; "
                "choose another `dtype`"
            )
        nodata = None  # no sample ever had it
    metadata = replace(cube.metadata, nodata=nodata)
    target = Target(path, cube, output_dtype, layout, metadata, provenance)
    check_target(target)
    check_free_space(path.parent, target.size)
    return target
