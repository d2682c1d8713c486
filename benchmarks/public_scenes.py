"""The public scenes of the quality benchmarks. docs/benchmarks.md says where to get them."""

from pathlib import Path

import click
import numpy as np
from PIL import Image
from scipy.io import loadmat

import harm_scenes
from fidnet_runtime import InputError
from fidnet_runtime.core.arrays import Array
from fidnet_runtime.model.file import DEFAULT_MODEL

# The name of each file, and of its variable.
TEST_FILES = {
    "chart": ("chart_and_stuffed_toy", ""),
    "apples": ("real_and_fake_apples_ms_256.mat", "NRD"),
    "pavia": ("UPavia_Subset.mat", "paviaU"),
    "jasper": ("jasperRidge2_R198.mat", "Y"),
    "gulfport": ("abu-airport-4.mat", "data"),
}
SCENES_OPTION = click.option(
    "--scenes",
    "scene_directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A directory that holds the public scenes [default: synthetic ones and the bundled cube].",
)


def load_variable(directory: Path, file_name: str, variable: str) -> Array:
    """Return an array of the file of this name, anywhere under `directory`."""
    if (path := next(directory.rglob(file_name), None)) is None:
        raise InputError(f"there is no {file_name} under {directory}; see docs/benchmarks.md")
    if path.is_dir():
        return np.dstack([np.asarray(Image.open(band)) for band in sorted(path.glob("*.png"))])
    values = np.asarray((np.load(path) if path.suffix == ".npz" else loadmat(path))[variable])
    # Jasper Ridge is a matrix of bands x pixels, in column-major order.
    return values.T.reshape(100, 100, -1, order="F") if variable == "Y" else values


def load_bundled_cube() -> Array:
    return load_variable(DEFAULT_MODEL.parent, "*.npz", "cube")


def scale_to_unit_range(cube: Array) -> Array:
    cube = cube.astype(np.float32)
    return np.asarray((cube - cube.min()) / (cube.max() - cube.min()))


def load_test_scenes(directory: Path | None, names: tuple[str, ...] = ()) -> dict[str, Array]:
    """Return (rows, columns, bands) scenes in 0 to 1; only those in `names`, if there are any."""
    if directory:
        cubes = {
            name: load_variable(directory, *file)
            for name, file in TEST_FILES.items()
            if name in (names or TEST_FILES)
        }
    else:
        rng = np.random.default_rng(0)
        cubes = {
            f"fields_{count}": harm_scenes.generate_scene(rng, 128, 128, count)
            for count in (31, 120)
        }
        cubes["pines"] = load_bundled_cube()
    if missing := set(names) - cubes.keys():
        choices = ", ".join(TEST_FILES if directory else cubes)
        raise InputError(f"there is no scene {min(missing)}; choose from {choices}")
    return {name: scale_to_unit_range(cubes[name]) for name in names or cubes}
