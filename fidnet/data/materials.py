"""Openly licensed photographs and field spectra, from which scenes are synthesised."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fidnet_runtime import FIDNetError
from fidnet_runtime.training_api import Array, Float32Array, require_extra

# Those in scikit-image's wheel that are CC0 or in the public domain.
PHOTOGRAPHS = (
    "astronaut",
    "brick",
    "camera",
    "chelsea",
    "coffee",
    "coins",
    "grass",
    "gravel",
    "immunohistochemistry",
    "rocket",
    "text",
)
_LIBRARY_BANDS = 180
_SPECTRA_PER_CLASS = 150


@dataclass(frozen=True)
class Materials:
    """Photographs are (channels, rows, columns) in uint8, and spectra (count, bands)."""

    photographs: list[Array]
    spectra: Float32Array


def load_installed_materials() -> Materials:
    require_extra("train", "skimage")
    import skimage.data

    photographs = [np.atleast_3d(getattr(skimage.data, name)()) for name in PHOTOGRAPHS]
    return Materials([picture.transpose(2, 0, 1) for picture in photographs], _load_field_spectra())


def _load_field_spectra() -> Float32Array:
    """Load equally many spectra of each class, since over half of earthlib's are soils."""
    package = importlib.util.find_spec("earthlib")
    if package is None or package.origin is None:
        raise FIDNetError(
            "synthetic scenes need earthlib, which the train extra installs on Python 3.11 or "
            "later; install it, or add --synthetic-share 0"
        )
    directory = Path(package.origin).parent / "data"
    spectra = np.fromfile(directory / "spectra.sli", "<f4").reshape(-1, _LIBRARY_BANDS)
    classes = np.loadtxt(
        directory / "spectra.csv", str, None, ",", skiprows=1, usecols=2, quotechar='"'
    )
    members = [np.flatnonzero(classes == name) for name in np.unique(classes)]
    chosen = [group[:: max(1, len(group) // _SPECTRA_PER_CLASS)] for group in members]
    return np.asarray(spectra[np.concatenate(chosen)], np.float32)
