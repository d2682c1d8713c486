"""Seeded noisy cubes in counts, of any size, for timing."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from fidnet_runtime import read_cube
from fidnet_runtime.core.arrays import Array

_MATERIALS = 12
PERIOD_ROWS = 301  # after which the scene and its noise repeat


def generate_noisy_cube(rows: int, columns: int, bands: int) -> Array:
    """(rows, columns, bands) in uint16: textured patches of twelve materials, with shot noise."""
    rng = np.random.default_rng(0)
    fields = rng.normal(size=(_MATERIALS + 1, min(rows, PERIOD_ROWS), columns))
    shading = 1 + 0.3 * gaussian_filter(fields[0], 1, mode="wrap")
    fields = gaussian_filter(fields[1:], (0, 5, 5), mode="wrap")
    fractions = np.exp(2.5 * fields / fields.std())
    fractions = (fractions / fractions.sum(axis=0) * shading).astype(np.float32)
    phases = np.outer(rng.uniform(1, 25, _MATERIALS), np.linspace(0, 1, bands))
    spectra = rng.uniform(800, 3000, (_MATERIALS, 1)) * (1 + 0.5 * np.sin(phases + phases[:, -1:]))
    clean = fractions.transpose(1, 2, 0) @ spectra.astype(np.float32)
    noisy = clean + np.sqrt(clean) * rng.standard_normal(clean.shape, np.float32)
    return np.resize(noisy.astype(np.uint16), (rows, columns, bands))


def load_mirrored_cube(path: Path, rows: int, columns: int, bands: int) -> Array:
    """Return a real cube with its own noise, whose faults take longer to repair."""
    cube = np.ma.getdata(read_cube(path).values)[:rows, :columns, :bands]
    missing = [(0, rows - cube.shape[0]), (0, columns - cube.shape[1]), (0, 0)]
    return np.ascontiguousarray(np.pad(cube, missing, "symmetric"))


def generate_camera_rows(rows: int, columns: int, bands: int) -> Iterator[Array]:
    """Yield the cube of `generate_noisy_cube`, a row at a time."""
    period = generate_noisy_cube(min(rows, PERIOD_ROWS), columns, bands)
    return (period[row % PERIOD_ROWS][None] for row in range(rows))


def write_envi(path: Path, shape: tuple[int, int, int], interleave: str, dtype: str) -> None:
    """Write such a cube as ENVI, holding at most `PERIOD_ROWS` rows in memory."""
    rows, columns, bands = shape
    period = generate_noisy_cube(min(rows, PERIOD_ROWS), columns, bands).astype(dtype)
    planes: dict[str, Iterable[Array]] = {
        "bsq": period.transpose(2, 0, 1),
        "bil": [period.transpose(0, 2, 1)],
        "bip": [period],
    }
    with path.open("wb") as file:
        for plane in map(np.ascontiguousarray, planes[interleave]):
            for top in range(0, rows, PERIOD_ROWS):
                file.write(plane[: rows - top].data)
    code = {"uint16": 12, "float32": 4, "float64": 5}[dtype]
    path.with_suffix(".hdr").write_text(
        f"ENVI\nsamples = {columns}\nlines = {rows}\nbands = {bands}\n"
        f"data type = {code}\ninterleave = {interleave}\nbyte order = 0\n"
    )
