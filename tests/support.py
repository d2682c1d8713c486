"""Scenes, scores and stand-ins that many tests use."""

import hashlib
import importlib.util
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.ndimage import gaussian_filter

from fidnet_runtime import Backend, ModelInfo
from fidnet_runtime.backends.gpu import has_gpu
from fidnet_runtime.backends.tensorrt.library import RTX_LIBRARY, STANDARD_LIBRARY, load_library
from fidnet_runtime.cli import main
from fidnet_runtime.io import open_cube

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
INFO = ModelInfo(size_multiple=4, training_tile=16, band_reach=2, widest_channels=1)
needs_tensorrt = pytest.mark.skipif(
    not any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))),
    reason="TensorRT has no build for this platform",
)


def load_real_tensorrt():
    """Return TensorRT for RTX, which builds without a GPU, unless standard TensorRT can build."""
    is_standard = has_gpu() and importlib.util.find_spec(STANDARD_LIBRARY)
    return load_library(STANDARD_LIBRARY if is_standard else RTX_LIBRARY)


def assert_plain_engine(path):
    """The file is TensorRT's own serialization, without the cache's digest after it."""
    content = path.read_bytes()
    assert content[1:4] == b"trt"
    assert content[-32:] != hashlib.sha256(content[:-32]).digest()


def get_shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/{name}, which cannot be distributed")
    return SHARED / name


def compute_psnr(values, reference):
    error = np.mean((np.asarray(values, float) - np.asarray(reference, float)) ** 2)
    return -10 * np.log10(error + 1e-30)


def generate_scene(rows, columns, bands, seed=0):
    """Three smooth materials with a sharp edge, as (rows, columns, bands) within 0 to 1."""
    rng = np.random.default_rng(seed)
    row, column = np.indices((rows, columns))
    maps = [np.sin(row / 9) ** 2, np.cos(column / 13) ** 2, row + column > (rows + columns) / 2]
    spectra = 0.2 + 0.12 * np.sin(np.outer(rng.uniform(1, 5, 3), np.linspace(1, 2, bands)))
    return (np.stack(maps, axis=-1) @ spectra).astype(np.float32)


def generate_landscape(rows, columns, bands, seed=0):
    """Six materials in patches with fine texture: less tidy than `generate_scene`."""
    rng = np.random.default_rng(seed)
    fields = gaussian_filter(rng.normal(size=(6, rows, columns)), (0, 4, 4))
    fractions = np.exp(2 * fields / fields.std())
    shading = 1 + 0.3 * gaussian_filter(rng.normal(size=(rows, columns)), 1)
    phases = np.outer(rng.uniform(1, 9, 6), np.linspace(0, 1, bands)) + rng.uniform(0, 6, (6, 1))
    spectra = rng.uniform(0.2, 0.6, (6, 1)) * (1 + 0.5 * np.sin(phases))
    return ((fractions / fractions.sum(axis=0) * shading).transpose(1, 2, 0) @ spectra).astype(
        np.float32
    )


def add_white_noise(clean, sigma, seed=0):
    return np.random.default_rng(seed).normal(clean, sigma).astype(np.float32)


def generate_random_tile(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


class FunctionBackend(Backend):
    """Applies a function to each (bands, rows, columns) tile, and records their shapes."""

    description = "a test function"

    def __init__(self, function, info=INFO):
        self.function, self.info, self.shapes = function, info, []

    def _run(self, tiles):
        self.shapes += [tile.shape for tile in tiles]
        return np.array([self.function(tile) for tile in tiles], np.float32)


def assert_input_error(result, *arguments):
    """A command failed with one line that holds these words."""
    assert result.exit_code != 0
    assert isinstance(result.exception, SystemExit)
    [line] = result.output.splitlines()
    for word in arguments:
        assert word in line


def generate_counts(rows=9, columns=14, bands=5):
    """(rows, columns, bands), all different."""
    return np.arange(100, 100 + rows * columns * bands, dtype=np.uint16).reshape(rows, columns, -1)


def read_back(path, **options):
    with open_cube(Path(path), **options) as source:
        return source.read().transpose(1, 2, 0)


def save_envi(path, cube, interleave="bsq", order="<", offset=0, more=""):
    axes = {"bsq": (2, 0, 1), "bil": (0, 2, 1), "bip": (0, 1, 2)}[interleave]
    stored = cube.transpose(axes).astype(cube.dtype.newbyteorder(order))
    Path(path).write_bytes(b"x" * offset + stored.tobytes())
    rows, columns, bands = cube.shape
    code = {"uint8": 1, "int16": 2, "int32": 3, "float32": 4, "float64": 5, "uint16": 12}
    Path(path).with_suffix(".hdr").write_text(
        f"ENVI\nsamples = {columns}\nlines = {rows}\nbands = {bands}\nheader offset = {offset}\n"
        f"data type = {code[cube.dtype.name]}\ninterleave = {interleave}\n"
        f"byte order = {int(order == '>')}\n{more}",
        "utf-8",
    )


def run_fidnet(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))
