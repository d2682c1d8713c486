"""Fits a camera file to example cubes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from fidnet_runtime.calibration.acquisition import Acquisition, Scan
from fidnet_runtime.calibration.calibration import Calibrator
from fidnet_runtime.calibration.camera_file import Camera
from fidnet_runtime.core.arrays import Array, check_size
from fidnet_runtime.core.atomic import check_destination
from fidnet_runtime.core.devices import upload_rows
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.core.nodata import to_float_with_nan
from fidnet_runtime.denoiser import Denoiser
from fidnet_runtime.estimation.images import sample_evenly
from fidnet_runtime.findings import Findings
from fidnet_runtime.io import open_cube
from fidnet_runtime.io.axis_order import check_axis_order
from fidnet_runtime.io.masking import NodataMasker
from fidnet_runtime.pipeline.section import Section
from fidnet_runtime.streaming.online import count_history_rows

_STRIP_ROW_COUNT, _HISTORY_COUNT = 16, 4


def fit_camera(
    cubes: Sequence[str | PathLike[str]],
    target: str | PathLike[str],
    denoiser: Denoiser | None = None,
    *,
    variable: str | None = None,
    layout: str | None = None,
    nodata: float | None = None,
    overwrite: bool = False,
) -> Findings:
    """Write a camera file, and return what was found of the noise and the detector.

    The cubes should show all the materials that the camera will see. The denoiser's references, if
    it has any, go into the file. The other options are those of `denoise_file`.
    """
    if not cubes:
        raise InputError("there is no cube to learn from; name at least one")
    with ExitStack() as exit_stack:
        denoiser = denoiser or exit_stack.enter_context(Denoiser())
        sources = [
            exit_stack.enter_context(open_cube(Path(path), variable, layout)) for path in cubes
        ]
        files = [path for source in sources for path in source.files]
        check_destination(Path(target), *files, *denoiser.processor.files, overwrite=overwrite)
        bands, _, columns = sources[0].shape
        for source in sources:
            check_size(source.shape)
            if not denoiser.processor.is_calibrated:  # or the references confirm the order
                check_axis_order(source)
            if source.shape[::2] != (bands, columns):
                raise InputError(
                    f"{source.path} has other columns or bands than {sources[0].path}; "
                    "give cubes from one camera"
                )
        pipeline = denoiser.processor.get_component_pipeline()
        strip_count = _HISTORY_COUNT * count_history_rows(bands, columns) // _STRIP_ROW_COUNT
        row_count = min(strip_count * _STRIP_ROW_COUNT, sum(source.shape[1] for source in sources))
        denoiser.processor.prepare_engines(bands, columns, True, row_count)
        engine = denoiser.processor.graph_engine
        strips, calibrators = [], []
        for source in sources:
            scan = Scan(bands, columns, layout, Acquisition.from_metadata(source.metadata))
            calibration = denoiser.processor.get_calibration(scan)
            calibrate = Calibrator(calibration, engine) if calibration else None
            calibrators += [calibrate] if calibrate else []
            strips += [
                (
                    calibrate or to_float_with_nan,
                    NodataMasker(source, nodata),
                    slice(top, min(top + _STRIP_ROW_COUNT, source.shape[1])),
                )
                for top in range(0, source.shape[1], _STRIP_ROW_COUNT)
            ]
        upload: Callable[[Array], Array] = upload_rows if engine.on_gpu else np.asanyarray
        selected = (strips[index] for index in sample_evenly(len(strips), strip_count))
        samples = [convert(upload(masker.read(rows))) for convert, masker, rows in selected]
        section = Section.load(np.concatenate(samples, axis=1), engine)
        analysis = pipeline.analyze(engine, section)
        fitted = pipeline.denoise(engine, denoiser.processor.run_network, section, analysis)
    if fitted.parameters is None:
        raise InputError("the cubes are too small or too flat to learn from; give others")
    findings = fitted.findings
    if calibration:
        calibration.mark_findings(findings)
        saturation = min(
            calibration.saturation, *(calibrator.ceiling for calibrator in calibrators)
        )
        calibration = replace(calibration, saturation=saturation)
    Camera(replace(fitted.parameters, rows=None, pattern=None), calibration).write(Path(target))
    return findings
