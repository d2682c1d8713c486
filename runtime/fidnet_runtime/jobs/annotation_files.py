"""The files of a cube's uncertainty and quality mask."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from fidnet_runtime.core.arrays import Array, split_row_chunks
from fidnet_runtime.core.atomic import PendingOutputs, check_free_space
from fidnet_runtime.inference.annotation import Annotations
from fidnet_runtime.io import Target, check_target, write_cube


class AnnotationFile(AbstractContextManager["AnnotationFile"]):
    """One field of `Annotations`. Its rows wait in a temporary file until the cube is written."""

    def __init__(self, name: str, path: Path, cube: Target) -> None:
        self._index, self._block_count = Annotations._fields.index(name), 0
        is_uncertainty = name == "uncertainty"
        source = cube.source.drop_unit(keeps_scale=is_uncertainty)
        dtype = np.dtype("f4" if is_uncertainty else "u1")
        self._target = Target(path, source, dtype, cube.layout, source.metadata, cube.provenance)
        check_target(self._target)
        check_free_space(path.parent, 2 * self._target.size + cube.size)
        self._spool = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115

    def __exit__(self, *_: object) -> None:
        self._spool.close()

    def add_rows(self, top: int, annotations: tuple[Array, ...]) -> None:
        """Append (bands, rows, columns). A `top` of 0 starts again."""
        if not top:
            self._spool.seek(0)
            self._block_count = 0
        values = annotations[self._index]
        for chunk in split_row_chunks(values.shape):
            np.save(self._spool, values[chunk].astype(self._target.dtype, "C"))
            self._block_count += 1

    def write(self, outputs: PendingOutputs) -> None:
        write_cube(self._target, self._read_blocks(), outputs)

    def _read_blocks(self) -> Iterator[Array]:
        self._spool.seek(0)
        return (np.load(self._spool) for _ in range(self._block_count))
