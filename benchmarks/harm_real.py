"""Whether features of real cubes survive, under the cubes' own noise."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import spectral
from scipy import interpolate

from detectors import compute_detection_rate
from fidnet_runtime.core.arrays import Array
from public_scenes import load_bundled_cube, load_variable

Denoise = Callable[[Array], Array]
Row = tuple[str, bool, str]  # the check's name, whether it passed, and its figures


def check_annotated_targets(name: str, cube: Array, mask: Array, denoise: Denoise) -> Row:
    """Bright aircraft and roofs have smooth spectra, so no band of theirs is an outlier."""
    spread = np.median(cube.std(axis=(0, 1)))
    change = float(abs(denoise(cube) - cube)[mask].max() / spread)
    return f"targets/{name}", change < 1, f"a sample moved by {change:.1f} spreads of the scene (1)"


def check_broad_absorptions(name: str, cube: Array, denoise: Denoise) -> Iterator[Row]:
    """Check an absorption of 4%, three bands wide, in a field, a lane or a gradient."""
    rows, columns, bands = cube.shape
    row, column = np.indices((rows, columns))
    profile = 0.04 * np.exp(-0.5 * ((np.arange(bands) - int(0.86 * bands)) / 1.3) ** 2)
    baseline = denoise(cube)
    shapes = {
        "half": column >= columns // 2,
        "lane": abs(column - 20) < 4,
        "across": column / columns,
        "along": row / rows,
    }
    for shape, weight in shapes.items():
        feature = -cube * weight[..., None] * profile
        contrast = feature - feature.mean(axis=(0, 1))
        change = denoise((cube + feature).astype(np.float32)) - baseline
        kept = (change * contrast).sum() / (contrast * contrast).sum()
        yield f"absorption_{shape}/{name}", kept >= 0.85, f"{kept:.0%} kept (85%)"


def check_single_pixel_targets(name: str, cube: Array, seed: int, denoise: Denoise) -> Row:
    """40 pixels that the matched filter finds at 7 sigmas, with one false alarm in 1,000."""
    bands = cube.shape[2]
    signature = np.exp(-0.5 * ((np.arange(bands) - 0.6 * bands) / 2) ** 2)
    covariance = np.cov(cube.reshape(-1, bands).T)
    signature *= 7 / np.sqrt(signature @ np.linalg.solve(covariance, signature))
    mask = (np.random.default_rng(seed).permutation(cube[..., 0].size) < 40).reshape(cube.shape[:2])
    planted = (cube - mask[..., None] * signature).astype(np.float32)

    def detect_targets(values: Array) -> float:
        values = values.astype(float)
        scores = spectral.matched_filter(values, values.mean(axis=(0, 1)) - signature)
        return compute_detection_rate(scores, mask, 1e-3)

    before, after = detect_targets(planted), detect_targets(denoise(planted))
    return (
        f"single_pixels/{name}",
        after >= before - 0.1,
        f"{after:.0%} detected ({before:.0%} in the input, less 10)",
    )


def check_preprocessed(name: str, cube: Array, denoise: Denoise) -> Iterator[Row]:
    """Check that a second pass changes little, and so does a finer wavelength grid."""
    denoised = denoise(cube)
    removed = np.std(cube - denoised)
    ratio = np.std(denoise(denoised) - denoised) / removed
    yield f"second_pass/{name}", ratio <= 0.4, f"changes {ratio:.2f} of what the first did (0.4)"
    bands = np.arange(cube.shape[2])
    for order, factor in ((1, 1.3), (1, 1.7), (3, 1.5)):
        grid = np.linspace(0, bands[-1], int(factor * len(bands)))
        resampled = interpolate.make_interp_spline(bands, cube, k=order, axis=2)(grid).astype(
            np.float32
        )
        ratio = np.std(denoise(resampled) - resampled) / removed
        yield (
            f"resampled_{order}_x{factor}/{name}",
            ratio <= 1.5,
            f"changes {ratio:.3g} times as much as the original (1.5)",
        )


def check_real_cubes(directory: Path | None, seed: int, denoise: Denoise) -> Iterator[Row]:
    """Check the public scenes in `directory`, or the bundled cube if that is None."""
    if directory is None:
        pines = load_bundled_cube().astype("f4")
        yield from check_broad_absorptions("pines", pines, denoise)
        yield check_single_pixel_targets("pines", pines, seed, denoise)
        yield from check_preprocessed("pines", pines, denoise)
        return

    def load_cube(file_name: str, variable: str = "data") -> Array:
        return load_variable(directory, file_name, variable).astype("f4")

    for name in ("abu-urban-1", "abu-urban-4", "abu-beach-1"):
        cube, targets = (load_cube(f"{name}.mat", variable) for variable in ("data", "map"))
        yield check_annotated_targets(name, cube, targets > 0, denoise)
    salinas, hydice = load_cube("SalinasA.mat", "salinasA"), load_cube("HYDICE-urban.mat")
    for name, cube in (("salinas", salinas), ("hydice", hydice)):
        yield from check_broad_absorptions(name, cube, denoise)
    for name, cube in (("hydice", hydice), ("abu-urban-1", load_cube("abu-urban-1.mat"))):
        yield check_single_pixel_targets(name, cube, seed, denoise)
    pines = load_cube("indian_pines_corrected.npz", "cube")[:100, :100]
    for name, cube in (("pines", pines), ("salinas", salinas)):
        yield from check_preprocessed(name, cube, denoise)
