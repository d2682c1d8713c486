"""The runtime's one entry point for arrays."""

import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fidnet_runtime.backends import Backend, gpu
from fidnet_runtime.calibration.references import Reference
from fidnet_runtime.core.arrays import (
    DEFAULT_LAYOUT,
    Array,
    check_layout,
    choose_float_dtype,
    split_row_chunks,
    to_bands_first,
    to_layout,
)
from fidnet_runtime.core.buffers import allocate_array
from fidnet_runtime.core.devices import copy_rows, is_on_gpu
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.findings import Findings
from fidnet_runtime.integrations.data_arrays import (
    denoise_data_array,
    is_data_array,
    label_annotation,
)
from fidnet_runtime.options import DenoiserOptions
from fidnet_runtime.processor import ANNOTATION_DTYPES, RowProcessor, get_annotation
from fidnet_runtime.streaming.stream import Stream
from fidnet_runtime.summary import SummaryMixin
from fidnet_runtime.tiling.sections import Rows


@dataclass(frozen=True)
class Result(SummaryMixin):
    """What `Denoiser.run` returns.

    Attributes:
        cube: the denoised array.
        findings: the noise that was found, and what was repaired.
        uncertainty: on request, each sample's standard error in the cube's unit, as float32. It is
            NaN at no-data samples and at saturated samples.
        quality_mask: on request, each sample's `QualityFlag` bits, as uint8.
    """

    cube: Array
    findings: Findings
    uncertainty: Array | None = None
    quality_mask: Array | None = None


class Denoiser:
    """Denoises cubes of any size, band count and unit.

    Args:
        model: a file from fidnet-export, or a backend that is already open. The default is the
            model that comes with the package.
        backend: "tensorrt", "cuda", "openvino" or "onnxruntime". The default is the fastest
            present; one that is named is used or raises BackendError.
        tile: the longest side of a tile. The default suits the model.
        overlap: the minimum overlap of neighbouring tiles, in pixels.
        plain: for a model of bands, return the network's own output on the values as they are,
            with no scaling and no limit on what it removes.
        destripe: for a model of components, False leaves stripes and dead lines as they are.
        keep_noise: for a model of components, the fraction of the noise to leave in, from 0 to 1.
            The default is a small floor, which keeps the covariance invertible for detectors.
        threads: for sections at once, and for the engine. The default is the process's cores.
        memory_mb: the budget for what is worked on at once. One section is the minimum. The default
            is 500 for each thread, within a quarter of the machine's memory.
        device: where the graphs around the network run. "auto" is the GPU if the network is there
            and they pass their self-check; "gpu" and "cpu" never fall back.
        dark, white: a camera's references, as arrays or files, each one frame or many rows. With
            both, results are reflectance in float32; with `dark` alone, counts above it.
            Saturated samples come back as infinity, and no-data samples as NaN.
        bad_pixels: a map that is not 0 at bad pixels, or a list of (column, band).
        saturation: the count at which the camera saturates. By default it is found from the rows.
        camera: a file from `fidnet fit` to start from. New references replace those in it.
        wait: False opens the engine while the first cube is read and repaired. Its errors then come
            from that call.

    It may be called from several threads. As a context manager, it frees the engine at the end.
    """

    def __init__(
        self,
        model: str | PathLike[str] | Backend | None = None,
        *,
        backend: str | None = None,
        tile: int | None = None,
        overlap: int | None = None,
        plain: bool = False,
        destripe: bool = True,
        keep_noise: float | None = None,
        threads: int | None = None,
        memory_mb: float | None = None,
        device: str = "auto",
        dark: Reference | None = None,
        white: Reference | None = None,
        bad_pixels: Reference | None = None,
        saturation: float | None = None,
        camera: str | PathLike[str] | None = None,
        wait: bool = True,
    ) -> None:
        arguments = {
            name: value for name, value in locals().items() if name not in ("self", "wait")
        }
        options = DenoiserOptions(**arguments)
        self._identity, self._portable_options = uuid.uuid4().hex, options.resolve_paths()
        self.processor = RowProcessor(options, wait)

    @property
    def backend(self) -> Backend:
        return self.processor.backend

    @property
    def description(self) -> str:
        """The engine and its device, and a note if only the network runs on the GPU."""
        is_split = self.backend.on_gpu and not self.processor.graph_engine.on_gpu
        return self.backend.description + (" for the network alone" if is_split else "")

    def __enter__(self) -> "Denoiser":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the engine. A backend that was passed in stays open."""
        self.processor.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the arguments, so that each process opens its engine once."""
        return _reopen_denoiser, (self._identity, self._portable_options)

    def __call__(self, array: ArrayLike, *, layout: str | None = None) -> Array:
        """Return a new array of the same shape and unit, in float32 unless it needs float64.

        NaN, infinities, masked samples and fill values such as -9999 come back unchanged.
        A CuPy array or a CUDA tensor comes back as one, and stays on the GPU. A DataArray comes
        back with its coordinates and attributes, and stays lazy if it is backed by Dask.

        Args:
            layout: the order of the axes, from h (rows), w (columns) and b (bands). The default is
                "hwb", or what a DataArray's dimensions say.
        """
        if is_data_array(array):
            return self._denoise_data_array(array, layout, self, may_be_lazy=True)
        return self.run(array, layout=layout).cube

    def run(
        self,
        array: ArrayLike,
        *,
        layout: str | None = None,
        uncertainty: bool = False,
        quality_mask: bool = False,
    ) -> Result:
        """Denoise as a call does, and also return the findings and a verdict. It is never lazy.

        Args:
            uncertainty, quality_mask: also return these, in the input's layout and library.
        """
        names = _select_annotations(uncertainty, quality_mask)
        if not is_data_array(array):
            return self._run(array, layout, names)
        results = []

        def denoise(values: Array, layout: str) -> Array:
            results.append(self._run(values, layout, names))
            return results[0].cube

        cube = self._denoise_data_array(array, layout, denoise, may_be_lazy=False)
        labelled = {name: label_annotation(cube, name, getattr(results[0], name)) for name in names}
        return Result(cube, results[0].findings, **labelled)

    def _denoise_data_array(
        self, array: Any, layout: str | None, denoise: Any, may_be_lazy: bool
    ) -> Array:
        dtype = self._choose_result_dtype(array.dtype)
        is_calibrated = self.processor.is_calibrated
        result: Array = denoise_data_array(
            array, layout, denoise, dtype, is_calibrated, may_be_lazy
        )
        return result

    def _choose_result_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype("f4") if self.processor.is_calibrated else choose_float_dtype(dtype)

    def _run(self, array: ArrayLike, user_layout: str | None, names: list[str]) -> Result:
        values, layout = _as_array(array), user_layout or DEFAULT_LAYOUT
        cube = to_bands_first(values, layout)
        findings = Findings.create_empty(cube.shape)
        result = allocate_array(values, dtype=self._choose_result_dtype(values.dtype))
        annotations = {
            name: allocate_array(values, dtype=ANNOTATION_DTYPES[name]) for name in names
        }
        top = 0
        chunks = (
            split_row_chunks(cube.shape) if self.processor.engines.may_use_gpu else [np.s_[:, :]]
        )
        blocks = (self.processor.upload_block(cube[chunk]) for chunk in chunks)
        for rows in self.processor.create_run(user_layout, annotate=bool(names))(blocks):
            findings.add(rows.diagnostics)
            bottom = top + rows.denoised.shape[1]
            copy_rows(_restore_nodata(rows), to_bands_first(result, layout)[:, top:bottom])
            for name, target in annotations.items():
                copy_rows(get_annotation(rows, name), to_bands_first(target, layout)[:, top:bottom])
            top = bottom
        if isinstance(array, np.ma.MaskedArray):
            mask = np.ma.getmaskarray(array).copy()
            np.copyto(result, array.data, where=mask)
            result = np.ma.MaskedArray(result, mask, fill_value=array.fill_value)
        annotations = {
            name: _convert_to_library(array, layer) for name, layer in annotations.items()
        }
        return Result(_convert_to_library(array, result), findings, **annotations)

    def stream(
        self,
        blocks: Iterable[ArrayLike | None],
        *,
        layout: str = DEFAULT_LAYOUT,
        delay: int | None = None,
        uncertainty: bool = False,
        quality_mask: bool = False,
    ) -> Stream:
        """Denoise the rows of a push-broom camera, which arrive in blocks of any heights.

        All rows come back, in order, in blocks of other heights; no-data samples that were masked
        come back unmasked. A block of None asks for all the rows that wait, as when the belt
        stops. If the camera raises an exception, they come out first.

        Args:
            delay: whenever the stream asks for a block, at most this many rows are pending. Without
                it, the rows are those that denoising the finished cube would give.
            uncertainty, quality_mask: with either, the stream yields a `Result` for each block.
        """
        check_layout(layout)
        names = _select_annotations(uncertainty, quality_mask)
        original: list[Any] = []  # the first block

        def convert_rows(rows: Rows[Findings]) -> Array | Result:
            cube = _convert_to_library(original[0], to_layout(_restore_nodata(rows), layout))
            if not names:
                return cube
            findings = Findings.create_empty((len(rows.denoised), 0, rows.denoised.shape[2]))
            findings.add(rows.diagnostics)
            annotations = {
                name: _convert_to_library(
                    original[0], to_layout(get_annotation(rows, name), layout)
                )
                for name in names
            }
            return Result(cube, findings, **annotations)

        denoise = partial(
            self.processor.run_from_host,
            self.processor.create_run(layout, delay, bool(names), is_live=True),
        )
        return Stream(_check_blocks(blocks, layout, original), denoise, convert_rows)


def _select_annotations(*requests: bool) -> list[str]:
    return [
        name for name, is_requested in zip(ANNOTATION_DTYPES, requests, strict=True) if is_requested
    ]


_unpickled: dict[str, Denoiser] = {}
_unpickling = threading.Lock()


def _reopen_denoiser(identity: str, options: DenoiserOptions) -> Denoiser:
    """Dask unpickles a Denoiser for each chunk, so the latest one is kept."""
    with _unpickling:
        if identity not in _unpickled or _unpickled[identity].processor.is_closed:
            _unpickled.clear()
            _unpickled[identity] = Denoiser(**vars(options))
        return _unpickled[identity]


def _as_array(array: ArrayLike) -> Array:
    values: Array = (
        gpu.import_cupy().from_dlpack(array) if is_on_gpu(array) else np.asanyarray(array)
    )
    return values


def _convert_to_library(original: Any, result: Array) -> Array:
    """Return `result` in the array library of `original`, if that is on a GPU."""
    return (
        sys.modules[type(original).__module__.partition(".")[0]].from_dlpack(result)
        if is_on_gpu(original)
        else result
    )


def _check_blocks(
    blocks: Iterable[ArrayLike | None], layout: str, first: list[Any]
) -> Iterator[Array | None]:
    """Yield the non-empty blocks as (bands, rows, columns). `first` receives the first one."""
    expected = None
    for original in blocks:
        if original is None:
            yield None
            continue
        first[:], block = first or [original], _as_array(original)
        if block.ndim == 3 and not block.shape[layout.index("h")]:
            continue
        cube = to_bands_first(block, layout)
        actual = f"{cube.shape[2]} columns x {len(cube)} bands of {cube.dtype.name}"
        if actual != (expected := expected or actual):
            raise InputError(
                f"a block has {actual}, but the first had {expected}; start another stream"
            )
        yield cube


def _restore_nodata(rows: Rows[Findings]) -> Array:
    if not (valid := np.isfinite(rows.denoised)).all():
        np.copyto(rows.denoised, rows.original, where=~valid)
    return rows.denoised
