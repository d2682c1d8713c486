"""Clean scenes with a noisy exposure of each, and with another tool's output for that."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from fidnet.data.scenes import ReadOptions, Scene, find_sources, read_values
from fidnet_runtime import InputError
from fidnet_runtime.training_api import Array

logger = logging.getLogger(__name__)

MAX_FITTED_SAMPLE_COUNT = 2_000_000
MIN_CORRELATION = 0.05  # of one scene's exposures; the heaviest usual noise leaves 0.2
MAX_CORRELATION = 1 - 1e-11  # rounding to float32 leaves more
MAX_UNIT_ERROR, MIN_UNIT_ERROR_RATIO = 0.05, 3.0  # of the range; over the remaining error's energy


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
        is_alone = len(sources) == 1
        noisy, denoised = (
            _read_partner(root, variable, name, clean.shape, reading, is_alone) if root else None
            for root, variable in (
                (noisy_path, reading.noisy_variable),
                (denoised_path, reading.denoised_variable),
            )
        )
        _check_distinct(name, {"clean": clean, "noisy": noisy, "denoised": denoised})
        has_data = np.isfinite(clean).any(axis=(1, 2))
        low, high = (np.nanmin(clean), np.nanmax(clean)) if has_data.any() else (0, 0)
        if low == high:
            raise InputError(f"{path} holds no two different values; use a real scene")
        gain, offset = (1.0, 0.0) if noisy is None else fit_exposure(noisy, clean, name)
        if denoised is not None:
            _check_unit((denoised - offset) / gain, clean, name, high - low)
        partners = (
            None
            if cube is None
            else (((cube[has_data] - offset) / gain - low) / (high - low)).astype("f4")
            for cube in (noisy, denoised)
        )
        yield Scene(name, ((clean[has_data] - low) / (high - low)).astype("f4"), *partners)


def _read_partner(
    root: Path,
    variable: str | None,
    name: str,
    shape: tuple[int, ...],
    reading: ReadOptions,
    is_alone: bool,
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
    try:
        values = read_values(matches[0], replace(reading, variable=variable or reading.variable))
    except InputError:
        if variable or not reading.variable:
            raise
        values = read_values(matches[0], replace(reading, variable=None))  # its only cube
    if values.shape != shape:
        raise InputError(
            f"{matches[0]} has (bands, rows, columns) {values.shape}, but the clean cube has "
            f"{shape}; give aligned cubes of one scene"
        )
    return values


def _sample_pair(first: Array, second: Array) -> tuple[Array, Array]:
    """Return a bounded number of the samples that are finite in both cubes."""
    count = min(4 * first.size, MAX_FITTED_SAMPLE_COUNT)
    index = np.random.default_rng(0).integers(first.size, size=count)
    samples = np.array([cube.ravel()[index] for cube in (first, second)], float)
    first, second = samples[:, np.isfinite(samples).all(axis=0)]
    return first, second


def _fit_line(expected: Array, observed: Array) -> tuple[float, float, float]:
    """Return the gain and offset of `observed` by least squares, and the correlation."""
    covariance = np.cov(expected, observed) if len(expected) > 1 else np.zeros((2, 2))
    if not covariance.diagonal().all():
        return 0.0, 0.0, 0.0
    gain = float(covariance[0, 1] / covariance[0, 0])
    correlation = covariance[0, 1] / np.sqrt(covariance[0, 0]) / np.sqrt(covariance[1, 1])
    return gain, float(observed.mean() - gain * expected.mean()), float(correlation)


def _check_distinct(name: str, cubes: dict[str, Array | None]) -> None:
    """Raise InputError if two roles have one cube, in whatever unit."""
    given = {role: cube for role, cube in cubes.items() if cube is not None}
    for first, second in combinations(given, 2):
        if _fit_line(*_sample_pair(given[first], given[second]))[2] > MAX_CORRELATION:
            raise InputError(
                f"the {second} and the {first} {name} are the same cube; if one file holds "
                f"both, name the {second} one with `{second}_variable`"
            )


def _check_unit(denoised: Array, clean: Array, name: str, span: float) -> None:
    """Raise InputError if most of the error is a gain or an offset that no denoiser would make."""
    expected, observed = _sample_pair(clean, denoised)
    gain, offset, correlation = _fit_line(expected, observed)
    if correlation < MIN_CORRELATION:
        return
    systematic = np.mean(np.square((gain - 1) * expected + offset))
    random = np.mean(np.square(observed - gain * expected - offset))
    is_large = max(abs(gain - 1), abs(offset) / span) > MAX_UNIT_ERROR
    if is_large and systematic > MIN_UNIT_ERROR_RATIO * random:
        raise InputError(
            f"the denoised {name} is in another unit: it is {gain:.4g} times the expected values, "
            f"plus {offset:.4g}; scale it to the unit of the noisy cube, or else of the clean one"
        )


def fit_exposure(noisy: Array, clean: Array, name: str) -> tuple[float, float]:
    """Return the gain and offset in `noisy = gain * clean + offset`.

    Least squares is unbiased under any noise of zero mean. Impulses do bias it, so a gain of 1 and
    an offset of 0 are kept if they fit the typical sample as well.
    """
    expected, observed = _sample_pair(clean, noisy)
    gain, offset, correlation = _fit_line(expected, observed)
    if correlation <= MIN_CORRELATION:
        raise InputError(
            f"the noisy and the clean {name} do not correlate; give aligned cubes of one scene"
        )
    if np.median(abs(observed - expected)) <= 1.001 * np.median(
        abs(observed - gain * expected - offset)
    ):
        return 1.0, 0.0
    logger.info("The noisy %s is %.4g times the clean one, plus %.4g", name, gain, offset)
    return gain, offset
