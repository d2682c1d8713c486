"""Denoise hyperspectral cubes with an exported FIDNet. This package never imports PyTorch."""

from fidnet_runtime.backends import Backend
from fidnet_runtime.core.errors import BackendError, FIDNetError, InputError, ModelError
from fidnet_runtime.core.quality import QualityFlag
from fidnet_runtime.denoiser import Denoiser, Result
from fidnet_runtime.findings import Findings
from fidnet_runtime.jobs.denoise import FileResult, denoise_file
from fidnet_runtime.jobs.fit import fit_camera
from fidnet_runtime.jobs.survey import Survey, survey_file
from fidnet_runtime.model.file import ModelInfo
from fidnet_runtime.reading import Cube, read_cube
from fidnet_runtime.streaming.stream import Status, Stream
from fidnet_runtime.version import VERSION

__version__ = VERSION

__all__ = [
    "Backend",
    "BackendError",
    "Cube",
    "Denoiser",
    "FIDNetError",
    "FileResult",
    "Findings",
    "InputError",
    "ModelError",
    "ModelInfo",
    "QualityFlag",
    "Result",
    "Status",
    "Stream",
    "Survey",
    "denoise_file",
    "fit_camera",
    "read_cube",
    "survey_file",
]
