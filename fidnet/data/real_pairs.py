"""Clean scenes with a noisy exposure of each, and with another tool's output for that."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fidnet.data.scenes import ReadOptions, Scene, find_sources, read_values
from fidnet_runtime import InputError
from fidnet_runtime.training_api import Array

logger = logging.getLogger(__name__)

MAX_FITTED_SAMPLE_COUNT = 2_000_000
MIN_CORRELATION = 0.05  # of one scene's exposures; the heaviest usual noise leaves 0.2


def read_pairs(
    clean_paths: Iterable[Path],
    noisy_path: Path | None,
    denoised_path: Path | None,
    reading: ReadOptions,
) -> Iterator[Scene]:
    """Yield the clean scenes with their partners, scaled so that the clean one spans 0 to 1.

    Files are matched by their relative paths without the extension. The denoised cube is in the
    unit of the noisy one or, without any, of the clean one.
    """
    sources = [source for path in clean_paths for source in find_sources(path)]
    for name, path in sources:
        try:
            clean = read_values(path, reading)
        except InputError as error:
            if len(sources) == 1:
                raise
            logger.warning("Skipped: %s", error)
            continue
        noisy, denoised = (
            None
            if root is None
            else _read_partner(root, name, clean.shape, reading, len(sources) == 1)
            for root in (noisy_path, denoised_path)
        )
        has_data = np.isfinite(clean).any(axis=(1, 2))
        low, high = (np.nanmin(clean), np.nanmax(clean)) if has_data.any() else (0, 0)
        if low == high:
            raise InputError(f"{path} holds no two different values; use a real scene")
        gain, offset = (1.0, 0.0) if noisy is None else fit_exposure(noisy, clean, name)
        partners = (
            None
            if cube is None
            else (((cube[has_data] - offset) / gain - low) / (high - low)).astype("f4")
            for cube in (noisy, denoised)
        )
        yield Scene(name, ((clean[has_data] - low) / (high - low)).astype("f4"), *partners)


def _read_partner(
    root: Path, name: str, shape: tuple[int, ...], reading: ReadOptions, is_alone: bool
) -> Array:
    sources = list(find_sources(root))
    key = Path(name).with_suffix("")
    matches = [path for other, path in sources if Path(other).with_suffix("") == key]
    if is_alone and len(sources) == 1:
        matches = [sources[0][1]]
    if len(matches) != 1:
        raise InputError(
            f"{root} has {len(matches)} cubes named {key}; give one for each clean cube"
        )
    values = read_values(matches[0], reading)
    if values.shape != shape:
        raise InputError(
            f"{matches[0]} has (bands, rows, columns) {values.shape}, but the clean cube has "
            f"{shape}; give aligned cubes of one scene"
        )
    return values


def fit_exposure(noisy: Array, clean: Array, name: str) -> tuple[float, float]:
    """Return the gain and offset in `noisy = gain * clean + offset`.

    Least squares is unbiased under any noise of zero mean. Impulses do bias it, so a gain of 1 and
    an offset of 0 are kept if they fit the typical sample as well.
    """
    index = np.random.default_rng(0).integers(
        clean.size, size=min(4 * clean.size, MAX_FITTED_SAMPLE_COUNT)
    )
    samples = np.array([cube.ravel()[index] for cube in (clean, noisy)], float)
    expected, observed = samples[:, np.isfinite(samples).all(axis=0)]
    covariance = np.cov(expected, observed) if len(expected) > 1 else np.zeros((2, 2))
    if not covariance[0, 1] > MIN_CORRELATION * np.sqrt(covariance[0, 0] * covariance[1, 1]):
        raise InputError(
            f"the noisy and the clean {name} do not correlate; give aligned cubes of one scene"
        )
    gain = covariance[0, 1] / covariance[0, 0]
    offset = observed.mean() - gain * expected.mean()
    if np.median(abs(observed - expected)) <= 1.001 * np.median(
        abs(observed - gain * expected - offset)
    ):
        return 1.0, 0.0
    logger.info("The noisy %s is %.4g times the clean one, plus %.4g", name, gain, offset)
    return float(gain), float(offset)
