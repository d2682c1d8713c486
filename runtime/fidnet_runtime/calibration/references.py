"""A camera's dark and white references and its map of bad pixels, as users give them."""

import math
import threading
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fidnet_runtime.calibration.acquisition import Acquisition, Scan
from fidnet_runtime.calibration.calibration import Calibration
from fidnet_runtime.calibration.detector import fit_calibration
from fidnet_runtime.calibration.tables import TABLE_SUFFIXES, read_table
from fidnet_runtime.core.arrays import DEFAULT_LAYOUT, Array, to_bands_first, to_layout
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.core.nodata import to_float_with_nan
from fidnet_runtime.io import open_cube, translate_read_errors
from fidnet_runtime.io.source import LayoutEvidence

Reference = ArrayLike | str | PathLike[str]


@dataclass(frozen=True)
class LoadedReference:
    """`layout` is None unless the file states one, or has names for its dimensions."""

    name: str
    values: Array
    layout: str | None = None
    acquisition: Acquisition = field(default_factory=Acquisition)
    layout_evidence: LayoutEvidence = LayoutEvidence.STATED

    def get_rows(self, scan: Scan) -> Array:
        """Return (bands, rows, columns) floats for the columns of `scan`."""
        rows = self._convert_rows(scan)
        return rows[..., scan.select_columns(self.name, rows.shape, self.acquisition)]

    def get_mask(self, scan: Scan) -> Array:
        """Return the bad-pixel mask, from a frame that marks them or (column, band) pairs."""
        values, frame_shape = self.values, (scan.band_count, scan.column_count)
        if values.shape[1:] == (2,) and values.size != math.prod(frame_shape):
            if not ((values >= 0) & (values < frame_shape[::-1]) & (values % 1 == 0)).all():
                raise InputError(
                    f"a bad pixel lies outside the {scan.column_count} columns x "
                    f"{scan.band_count} bands; list column and band, from 0"
                )
            mask = np.zeros(frame_shape, bool)
            mask[tuple(values.astype(int).T[::-1])] = True
            return mask
        mask = np.asarray((np.nan_to_num(self.get_rows(scan)) != 0).any(axis=1))
        if mask.mean() > 0.5:
            raise InputError("the map marks most pixels as bad; give one with 0 at the good pixels")
        return mask

    def _convert_rows(self, scan: Scan) -> Array:
        values = self.values
        if values.ndim not in (2, 3) or not values.size or values.dtype.kind not in "biuf":
            raise InputError(
                f"the {self.name} reference is {values.dtype} of shape {values.shape}; give "
                "numbers for one frame of columns and bands, or for many rows"
            )
        layout = self.layout or scan.layout or DEFAULT_LAYOUT
        # Names such as "sample" do not tell rows from columns, so the user's layout applies.
        if (
            self.layout_evidence is LayoutEvidence.INDIRECT
            and scan.layout
            and scan.layout.index("b") == layout.index("b")
        ):
            layout = scan.layout
        if values.ndim == 2:
            values = np.expand_dims(values, layout.index("h"))
        rows = to_float_with_nan(to_bands_first(values + np.uint8(0), layout))
        if np.isnan(rows).all():
            raise InputError(f"the {self.name} reference holds no numbers; check how it was saved")
        if len(rows) == 1 < scan.band_count:  # an image of the detector, with a line for each band
            return (
                rows.swapaxes(0, 1) if rows.shape[1] == scan.band_count else rows.transpose(2, 0, 1)
            )
        return rows


class References:
    """Files are read at once. Bare arrays have the axis order of the rows that they calibrate."""

    def __init__(
        self,
        dark: Reference | None,
        white: Reference | None,
        bad_pixels: Reference | None,
        saturation: float | None,
    ) -> None:
        if white is not None and dark is None:
            raise InputError("a white reference needs a dark one; give both")
        if saturation is not None and not saturation > 0:
            raise InputError(f"the saturation level is {saturation}; give a count above 0")
        self.files: list[Path] = []
        self._dark, self._white, self._marks = (
            None if reference is None else self._load(name, reference)
            for name, reference in (("dark", dark), ("white", white), ("bad-pixel", bad_pixels))
        )
        self._saturation, self._lock = saturation or math.inf, threading.Lock()
        self._latest: tuple[Scan, Calibration] | None = None

    @classmethod
    def create(
        cls,
        dark: Reference | None,
        white: Reference | None,
        bad_pixels: Reference | None,
        saturation: float | None,
    ) -> "References | None":
        """Return None if there are no references."""
        if any(reference is not None for reference in (dark, white, bad_pixels)):
            return cls(dark, white, bad_pixels, saturation)
        if saturation is not None:
            raise InputError("a saturation level belongs to a calibration; give a dark reference")
        return None

    def _load(self, name: str, reference: Reference) -> LoadedReference:
        if not isinstance(reference, str | PathLike):
            return LoadedReference(name, np.ma.array(reference, copy=True))
        self.files.append(path := Path(reference))
        if path.is_file() and path.suffix.lower() in (".npy", *TABLE_SUFFIXES):  # it may be 2-D
            with translate_read_errors(path):
                is_table = path.suffix.lower() in TABLE_SUFFIXES
                return LoadedReference(name, read_table(path) if is_table else np.load(path))
        with open_cube(path) as source, translate_read_errors(path):
            self.files += source.files
            acquisition = Acquisition.from_metadata(source.metadata)
            if source.layout_evidence is LayoutEvidence.NONE:
                return LoadedReference(name, source.read().transpose(1, 2, 0), None, acquisition)
            values = to_layout(source.read(), source.layout)
            return LoadedReference(name, values, source.layout, acquisition, source.layout_evidence)

    def get_calibration(self, scan: Scan) -> Calibration:
        with self._lock:
            if self._latest is None or self._latest[0] != scan:
                self._latest = scan, self._fit_calibration(scan)
            return self._latest[1]

    def _fit_calibration(self, scan: Scan) -> Calibration:
        dark, white = (
            reference.get_rows(scan) if reference else None
            for reference in (self._dark, self._white)
        )
        marked = self._marks.get_mask(scan) if self._marks else None
        calibration = fit_calibration(dark, white, marked, self._saturation)
        if not (self._dark and self._white):
            return calibration
        calibration = replace(calibration, exposure=self._white.acquisition.exposure)
        # A dark reference is taken at the exposure of the scan, which an array cannot state.
        exposure = scan.acquisition.exposure
        return calibration.scale_to_exposure(
            self._dark.acquisition.exposure if math.isnan(exposure) else exposure
        )
