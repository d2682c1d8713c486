"""Converts a file's denoised strips to blocks for the writer."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fidnet_runtime.core.arrays import Array, split_row_chunks
from fidnet_runtime.core.errors import InputError
from fidnet_runtime.findings import Findings
from fidnet_runtime.io.masking import NodataMasker
from fidnet_runtime.jobs.annotation_files import AnnotationFile
from fidnet_runtime.jobs.rounding import choose_finer_dtype
from fidnet_runtime.report.excerpt import Excerpt
from fidnet_runtime.tiling.sections import Rows


class InsufficientPrecisionError(Exception):
    """A later strip needs a finer type than the first ones did, so the file starts again."""

    def __init__(self, required_dtype: np.dtype[Any]) -> None:
        self.required_dtype = required_dtype


class Strips:
    """A cube's denoised strips. The first is computed eagerly, since it selects the type."""

    def __init__(self, strips: Iterator[Rows[Findings]], may_widen: bool) -> None:
        self._strips, self._may_widen, self._next = strips, may_widen, next(strips, None)

    def find_finer_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any] | None:
        return choose_finer_dtype(self._next, dtype) if self._may_widen and self._next else None

    def iterate_stored_blocks(
        self,
        masker: NodataMasker,
        dtype: np.dtype[Any],
        findings: Findings,
        excerpt: Excerpt | None,
        annotation_files: list[AnnotationFile],
        progress: Callable[[int, int], None] | None,
    ) -> Iterator[Array]:
        """Yield blocks of `dtype`, and pass each strip to the other arguments."""
        finished_count, has_data = 0, False
        while self._next:
            if finished_count and (finer := self.find_finer_dtype(dtype)):
                raise InsufficientPrecisionError(finer)
            findings.add(self._next.diagnostics)
            original, denoised = np.ma.getdata(self._next.original), self._next.denoised
            has_data = has_data or bool(np.isfinite(denoised).any())
            if excerpt:
                excerpt.add(finished_count, original, denoised, self._next.annotations)
            for file in annotation_files:
                file.add_rows(finished_count, self._next.annotations)
            for chunk in split_row_chunks(original.shape):
                yield masker.convert_for_storage(original[chunk], denoised[chunk], dtype)
            finished_count += original.shape[1]
            if progress:
                progress(finished_count, masker.source.shape[1])
            self._next = None
            del original, denoised  # before the next strip is waited for
            self._next = next(self._strips, None)
        if not has_data:
            raise InputError(
                f"{masker.source.path} holds only no-data samples; check its no-data value"
            )
