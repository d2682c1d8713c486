"""The camera file: a calibration and the pipeline's parameters, for later runs and the export."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fidnet_runtime.calibration.calibration import Calibration
from fidnet_runtime.calibration.camera_file_v1 import convert_profile
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.core.atomic import write_atomically
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.inference.parameters import (
    DecoderParameters,
    LineDefects,
    NoiseParameters,
    NormalizationParameters,
    OutlierParameters,
    PipelineParameters,
    StuckValues,
    SubspaceParameters,
)
from fidnet_runtime.io import translate_read_errors

FORMAT_VERSION = 3
VERSION_KEY = "fidnet_camera_version"
# The stored keys are "group.name". Renaming a field needs an entry here or a new format.
STORED_GROUPS: dict[str, tuple[type, str]] = {
    "calibration": (
        Calibration,
        "dark gain bad read_variance shot_variance brightest saturation exposure is_clipped",
    ),
    "normalization": (
        NormalizationParameters,
        "center scale active dependent dependent_weights step ceiling",
    ),
    "columns": (LineDefects, "offset is_dead is_partial is_striped gain bias variance"),
    "stuck": (StuckValues, "center radius"),
    "outliers": (
        OutlierParameters,
        "analysis synthesis bias inflation residual_scale threshold studentized_threshold support "
        "skewness inlier_fraction row_support partner_index partner_minimum "
        "max_run_count variance_slope variance_intercept iteration_count",
    ),
    "noise": (
        NoiseParameters,
        "sigma signal_correction is_measurable correlation_length whitening coloring max_level",
    ),
    "subspace": (SubspaceParameters, "mean basis variances sigma tails has_signal contrast"),
    "decoder": (
        DecoderParameters,
        "loadings intercept sample_scale window_scale cell_scale energy_weight energy_threshold "
        "floor cell_floor error_fraction cell_energy",
    ),
}


@dataclass(frozen=True)
class Camera:
    parameters: PipelineParameters
    calibration: Calibration | None

    @property
    def frame_shape(self) -> tuple[int, int]:
        """The detector's columns and bands."""
        return len(self.parameters.columns.offset), len(self.parameters.normalization.center)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise InputError unless (bands, rows, columns) rows come from this detector."""
        column_count, band_count = self.frame_shape
        if (shape[2], shape[0]) != self.frame_shape:
            raise InputError(
                f"the camera file is for {column_count} columns x {band_count} bands, but the rows "
                f"have {shape[2]} x {shape[0]}; make another with fidnet fit"
            )

    def write(self, path: Path) -> None:
        groups = {"calibration": self.calibration, **vars(self.parameters)}
        arrays: dict[str, Any] = {
            f"{group}.{name}": value
            for group, (_, names) in STORED_GROUPS.items()
            for name in names.split()
            if groups[group] and (value := getattr(groups[group], name)) is not None
        }
        arrays |= {VERSION_KEY: FORMAT_VERSION, "is_rejected": self.parameters.is_rejected}
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez_compressed(file, **arrays)

    @classmethod
    def read(cls, path: Path) -> "Camera":
        if not path.is_file():
            raise InputError(f"there is no camera file at {path}; make one with fidnet fit")
        with translate_read_errors(path), np.load(path) as file:
            if VERSION_KEY not in file:
                raise InputError("it is no camera file; make one with fidnet fit")
            if file[VERSION_KEY] > FORMAT_VERSION:
                raise InputError("it was written by a later release; upgrade fidnet")
            calibration = _read_group(file, "calibration") if "calibration.dark" in file else None
            if file[VERSION_KEY] == 1:
                return cls(convert_profile(file), calibration)
            arrays = _add_format_3_arrays(file) if file[VERSION_KEY] == 2 else file
            groups = {
                group: _read_group(arrays, group)
                for group in STORED_GROUPS
                if group != "calibration"
            }
            return cls(PipelineParameters(**groups, is_rejected=file["is_rejected"]), calibration)


def _add_format_3_arrays(file: Mapping[str, Array]) -> dict[str, Array]:
    """Return the arrays of a file of format 2, with neutral values for those that it lacks."""
    basis, sigma = file["subspace.basis"], file["noise.sigma"]
    spectra = basis.T @ file["noise.coloring"] if "noise.coloring" in file else basis.T * sigma
    return dict(file) | {
        "normalization.step": 0 * file["normalization.scale"],
        "columns.variance": 0 * file["columns.gain"],
        "outliers.row_support": np.zeros(len(sigma)),
        "outliers.partner_index": np.arange(len(sigma)),
        "outliers.partner_minimum": np.full(len(sigma), np.inf),
        "outliers.max_run_count": np.array([np.inf]),
        "outliers.variance_slope": np.zeros(len(sigma)),
        "outliers.variance_intercept": np.zeros(len(sigma)),
        "subspace.has_signal": np.ones(len(sigma), bool),
        "subspace.contrast": np.sqrt(file["subspace.variances"] @ spectra**2),
    }


def _read_group(file: Mapping[str, Array], group: str) -> Any:
    group_type, names = STORED_GROUPS[group]
    fields: dict[str, Any] = {
        name: file[key][()] for name in names.split() if (key := f"{group}.{name}") in file
    }
    if "correlation_length" in fields:
        fields["correlation_length"] = tuple(fields["correlation_length"].tolist())
    return group_type(**fields)
