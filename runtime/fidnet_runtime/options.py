"""The arguments of a `Denoiser`, as one immutable value."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from fidnet_runtime.backends import Backend
from fidnet_runtime.calibration.references import Reference

_CAMERA_FIELDS = ("dark", "white", "bad_pixels", "camera")
_RESULT_FIELDS = ("tile", "overlap", "plain", "destripe", "keep_noise", "saturation")


@dataclass(frozen=True)
class DenoiserOptions:
    """`Denoiser` documents each field."""

    model: str | PathLike[str] | Backend | None = None
    backend: str | None = None
    tile: int | None = None
    overlap: int | None = None
    plain: bool = False
    destripe: bool = True
    keep_noise: float | None = None
    threads: int | None = None
    memory_mb: float | None = None
    device: str = "auto"
    dark: Reference | None = None
    white: Reference | None = None
    bad_pixels: Reference | None = None
    saturation: float | None = None
    camera: str | PathLike[str] | None = None

    def resolve_paths(self) -> "DenoiserOptions":
        """Return these options with absolute paths, for a process in another directory."""
        paths: dict[str, Any] = {
            name: Path(value).absolute()
            for name in ("model", *_CAMERA_FIELDS)
            if isinstance(value := getattr(self, name), str | PathLike) and str(value) != "default"
        }
        return replace(self, **paths)

    def describe_result_options(self) -> dict[str, Any]:
        """Return the options that determine a result. A file is given by its name alone."""
        return {name: getattr(self, name) for name in _RESULT_FIELDS} | {
            name: Path(value).name if isinstance(value, str | PathLike) else "array"
            for name in _CAMERA_FIELDS
            if (value := getattr(self, name)) is not None
        }
