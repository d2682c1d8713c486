"""A small conveyor: from a camera's references to sorted pixels. Put your driver in `Camera`."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fidnet_runtime import Denoiser

ROWS, COLUMNS, BANDS = 300, 96, 48
_ALONG = np.linspace(0, 1, BANDS)
# The two plastics differ only by one shallow absorption.
MATERIALS = {
    "belt": 0.08 + 0.02 * _ALONG,
    "plastic A": 0.5 - 0.1 * _ALONG,
    "plastic B": (0.5 - 0.1 * _ALONG) * (1 - 0.12 * np.exp(-(((_ALONG - 0.7) / 0.05) ** 2))),
}
SPECTRA = np.array(list(MATERIALS.values()))


class Camera:
    """A push-broom camera in low light, with a few dead detector pixels."""

    def __init__(self) -> None:
        self._rng = rng = np.random.default_rng(0)
        lamp = 40 + 200 * np.sin(np.pi * _ALONG)
        is_alive = rng.random((COLUMNS, BANDS)) > 0.002
        self._response = lamp * rng.normal(1, 0.02, (COLUMNS, BANDS)) * is_alive
        self._dark = rng.normal(240, 6, (COLUMNS, BANDS))

    def take(self, reflectance: NDArray[np.float64]) -> NDArray[np.uint16]:
        counts = self._rng.normal(self._rng.poisson(reflectance * self._response) + self._dark, 4)
        return np.array(counts.round(), np.uint16)


def generate_flake_labels() -> NDArray[np.intp]:
    """Return the material of each pixel."""
    rng, materials = np.random.default_rng(1), np.zeros((ROWS, COLUMNS), np.intp)
    row, column = np.indices(materials.shape)
    for top, left, radius, material in rng.integers((0, 0, 4, 1), (ROWS, COLUMNS, 12, 3), (60, 4)):
        materials[np.hypot(row - top, column - left) < radius] = material
    return materials


def classify_pixels(reflectance: NDArray[np.floating]) -> NDArray[np.intp]:
    return np.asarray(np.linalg.norm(reflectance[..., None, :] - SPECTRA, axis=-1).argmin(axis=-1))


def main() -> None:
    camera, truth = Camera(), generate_flake_labels()
    dark, white = (camera.take(np.full((100, COLUMNS, BANDS), level)) for level in (0.0, 1.0))

    def generate_frames() -> Iterator[NDArray[np.uint16] | None]:
        for row, materials in enumerate(truth):
            yield camera.take(SPECTRA[materials][None])
            if row == ROWS // 2:
                yield None  # the belt stops for a while, so the waiting rows must come out

    with Denoiser(dark=dark, white=white) as denoiser:
        stream = denoiser.stream(generate_frames(), delay=16)
        predicted = np.concatenate([classify_pixels(rows) for rows in stream])
    raw = (camera.take(SPECTRA[truth]) - dark.mean(axis=0)) / (
        white.mean(axis=0) - dark.mean(axis=0) + 1e-3
    )
    status = stream.status
    print(f"{status.rows_out} rows, with {len(status.dead_pixels)} dead pixels filled in")
    for name, assigned_labels in (
        ("calibration alone", classify_pixels(raw)),
        ("denoising", predicted),
    ):
        print(f"Pixels sorted wrongly after {name}: {np.mean(assigned_labels != truth):.2%}")


if __name__ == "__main__":
    main()
