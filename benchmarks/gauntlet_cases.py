"""Kinds of noise, faults and scenes. A generator draws their strengths as well as their noise."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.spatial import KDTree

from fidnet_runtime.core.arrays import Array
from yardstick import add_case_noise


@dataclass
class Trial:
    """A noisy cube, and the rules that its result must meet.

    Attributes:
        reference: it comes within 0.5 dB of the oracle in `gauntlet.py`.
        control: the cube without the complication, and the maximum loss in dB against its result.
        measure: returns whether it passes a test of its own, and the figures.
    """

    noisy: Array
    truth: Array
    reference: bool = False
    control: tuple[Array, float] | None = None
    measure: Callable[[Array], tuple[bool, str]] | None = None


CASES: dict[str, Callable[[Array, Generator], Trial]] = {}


def register_case(
    function: Callable[[Array, Generator], Trial],
) -> Callable[[Array, Generator], Trial]:
    CASES[function.__name__.removeprefix("make_")] = function
    return function


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.uniform())


def add_white_noise(cube: Array, rng: Generator, sigma: float | Array) -> Array:
    return cube + sigma * rng.standard_normal(cube.shape)


def generate_spectra(rng: Generator, count: int, bands: int, width: float) -> Array:
    """Unit variance, with features of about `width` bands."""
    smooth = ndimage.gaussian_filter1d(rng.standard_normal((count, bands + 40)), width)[:, 20:-20]
    return np.asarray(smooth / smooth.std())


def draw_indices(rng: Generator, size: int, fraction: float) -> Array:
    return rng.permutation(size)[: max(1, int(size * fraction))]


# Counts and other noise laws


@register_case
def make_white_faint(clean: Array, rng: Generator) -> Trial:
    return Trial(
        add_white_noise(clean, rng, draw_log_uniform(rng, 0.004, 0.008)), clean, reference=True
    )


@register_case
def make_few_bands(clean: Array, rng: Generator) -> Trial:
    truth = clean[..., np.linspace(0, clean.shape[2] - 1, rng.integers(1, 14)).astype(int)]
    return Trial(
        add_white_noise(truth, rng, draw_log_uniform(rng, 0.015, 0.05)), truth, reference=True
    )


def create_photon_trial(clean: Array, rng: Generator, gain: float | Array) -> Trial:
    noisy = rng.poisson(clean * gain) / gain

    def check_totals(result: Array) -> tuple[bool, str]:
        groups = np.array_split(np.arange(clean.shape[2]), 6)
        worst = max(abs(result[..., group].sum() / noisy[..., group].sum() - 1) for group in groups)
        return worst < 0.03, f"totals off by {worst:.1%} (3%)"

    return Trial(noisy, clean, reference=True, measure=check_totals)


@register_case
def make_counts_sparse(clean: Array, rng: Generator) -> Trial:
    return create_photon_trial(clean, rng, draw_log_uniform(rng, 0.03, 0.3) / clean.mean())


@register_case
def make_counts_few(clean: Array, rng: Generator) -> Trial:
    return create_photon_trial(clean, rng, draw_log_uniform(rng, 0.6, 5) / clean.mean())


@register_case
def make_counts_fading(clean: Array, rng: Generator) -> Trial:
    """Bright first bands and nearly empty last ones."""
    means = np.geomspace(
        draw_log_uniform(rng, 50, 500), draw_log_uniform(rng, 0.05, 0.3), clean.shape[2]
    )
    return create_photon_trial(clean, rng, means / clean.mean(axis=(0, 1)))


@register_case
def make_speckle(clean: Array, rng: Generator) -> Trial:
    looks = draw_log_uniform(rng, 2, 10)
    return Trial(clean * rng.gamma(looks, 1 / looks, clean.shape), clean, reference=True)


@register_case
def make_heavy_tails(clean: Array, rng: Generator) -> Trial:
    sigma = draw_log_uniform(rng, 0.007, 0.02)
    noisy = clean + sigma * rng.standard_t(rng.uniform(1, 3), clean.shape)
    return Trial(noisy, clean, control=(add_white_noise(clean, rng, 2 * sigma), 1.0))


# Faults whose values are not exactly equal


def add_mixture_noise(clean: Array, rng: Generator) -> Array:
    return add_case_noise(clean, "mixture", str(rng.integers(10**9)))


@register_case
def make_mixture_jittered(clean: Array, rng: Generator) -> Trial:
    exact = add_mixture_noise(clean, rng)
    return Trial(
        add_white_noise(exact, rng, draw_log_uniform(rng, 1e-6, 1e-3)), clean, control=(exact, 0.5)
    )


@register_case
def make_mixture_flat_fielded(clean: Array, rng: Generator) -> Trial:
    gains = rng.normal(1, draw_log_uniform(rng, 0.005, 0.02), clean.shape[1:])
    exact = add_mixture_noise(clean, rng)
    return Trial(clean + (exact - clean) * gains, clean, control=(exact, 1.0))


@register_case
def make_calibrated_camera(clean: Array, rng: Generator) -> Trial:
    """Counts less a dark frame, over a white one. Dead detector pixels give huge values."""
    _, columns, bands = clean.shape
    lamp = 0.1 + np.exp(-0.5 * ((np.arange(bands) / bands - 0.5) / 0.27) ** 2)
    response = draw_log_uniform(rng, 150, 2000) * lamp * rng.normal(1, 0.02, (columns, bands))
    dark = rng.normal(240, 6, (columns, bands))

    def simulate_calibration(response: Array) -> Array:
        def simulate_counts(scene: Array) -> Array:
            return np.rint(add_white_noise(rng.poisson(scene * response) + dark, rng, 4))

        black, bright = (
            simulate_counts(np.full((99, columns, bands), level)).mean(axis=0) for level in (0, 1)
        )
        return (simulate_counts(clean) - black) / (bright - black + 1e-3)

    dead = rng.random((columns, bands)) < draw_log_uniform(rng, 0.001, 0.005)
    return Trial(
        simulate_calibration(response * ~dead), clean, control=(simulate_calibration(response), 1.0)
    )


# Stripes of other shapes


def create_striped_trial(clean: Array, rng: Generator, error: Array, max_loss_db: float) -> Trial:
    plain = add_white_noise(clean, rng, draw_log_uniform(rng, 0.008, 0.02))
    return Trial(plain + error, clean, control=(plain, max_loss_db))


@register_case
def make_stripes_partial(clean: Array, rng: Generator) -> Trial:
    rows, columns, bands = clean.shape
    error = np.zeros(clean.shape)
    for band in draw_indices(rng, bands, 0.3):
        for column in draw_indices(rng, columns, 0.1):
            top, length = rng.integers(rows // 2), rng.integers(rows // 5, rows // 2)
            error[top : top + length, column, band] = rng.uniform(-0.2, 0.2)
    return create_striped_trial(clean, rng, error, 1.5)


@register_case
def make_stripes_wide(clean: Array, rng: Generator) -> Trial:
    _, columns, bands = clean.shape
    error = np.zeros((columns, bands))
    for band in draw_indices(rng, bands, 0.3):
        left = rng.integers(columns - 20)
        error[left : left + rng.integers(4, 20), band] = rng.uniform(-0.1, 0.1)
    return create_striped_trial(clean, rng, error, 1.5)


@register_case
def make_banding(clean: Array, rng: Generator) -> Trial:
    """Add an offset for each scan of a few rows, in a third of the bands."""
    rows, _, bands = clean.shape
    offsets = rng.normal(0, 0.03, (rows, 1, bands)) * (rng.random(bands) < 0.33)
    error = offsets[np.arange(rows) // rng.integers(6, 20)]
    return create_striped_trial(clean, rng, error - error.mean(axis=0), 1.5)


@register_case
def make_shared_gains(clean: Array, rng: Generator) -> Trial:
    """Dust on the slit: each column's gain error is the same in every band."""
    return create_striped_trial(clean, rng, clean * rng.normal(0, 0.02, (clean.shape[1], 1)), 2.0)


@register_case
def make_interference(clean: Array, rng: Generator) -> Trial:
    """Add an oblique wave, with a phase of its own in each band."""
    row, column = np.indices(clean.shape[:2])[..., None]
    down, across = rng.uniform(0.3, 1.5, 2)
    wave = np.sin(down * row + across * column + rng.uniform(0, 2 * np.pi, clean.shape[2]))
    return create_striped_trial(clean, rng, draw_log_uniform(rng, 0.01, 0.04) * wave, 1.5)


# Resampled noise. The truth is resampled alike.


def create_resampled_trial(
    clean: Array, rng: Generator, resample: Callable[[Array], Array]
) -> Trial:
    return Trial(
        resample(add_white_noise(clean, rng, draw_log_uniform(rng, 0.015, 0.05))),
        resample(clean),
        reference=True,
    )


def create_enlarged_trial(clean: Array, rng: Generator, order: int) -> Trial:
    factor = rng.uniform(1.5, 3)
    small = clean[: int(len(clean) / factor), : int(clean.shape[1] / factor)]
    return create_resampled_trial(
        small, rng, lambda cube: ndimage.zoom(cube, (factor, factor, 1), order=order)
    )


@register_case
def make_resampled_nearest(clean: Array, rng: Generator) -> Trial:
    return create_enlarged_trial(clean, rng, 0)


@register_case
def make_resampled_bilinear(clean: Array, rng: Generator) -> Trial:
    return create_enlarged_trial(clean, rng, 1)


@register_case
def make_demosaiced(clean: Array, rng: Generator) -> Trial:
    """Simulate a 4 x 4 snapshot camera."""
    row, column = np.indices(clean.shape[:2])

    def interpolate_mosaic(cube: Array) -> Array:
        images = [
            ndimage.map_coordinates(
                cube[top::4, left::4, band],
                [(row - top) / 4, (column - left) / 4],
                order=1,
                mode="nearest",
            )
            for band, (top, left) in enumerate(np.ndindex(4, 4))
        ]
        return np.stack(images, axis=-1)

    trial = create_resampled_trial(
        clean[..., np.linspace(0, clean.shape[2] - 1, 16).astype(int)], rng, interpolate_mosaic
    )
    return Trial(trial.noisy, trial.truth)


@register_case
def make_smoothed_along_bands(clean: Array, rng: Generator) -> Trial:
    noise = generate_spectra(
        rng, clean[..., 0].size, clean.shape[2], rng.uniform(0.7, 2.5)
    ).reshape(clean.shape)
    return Trial(clean + 0.03 * noise, clean, reference=True)


# Scenes that can be taken for noise or faults


@register_case
def make_many_materials(clean: Array, rng: Generator) -> Trial:
    rows, columns, bands = clean.shape
    count = int(draw_log_uniform(rng, 100, 500))
    regions = KDTree(rng.uniform(0, (rows, columns), (count, 2))).query(
        np.indices((rows, columns)).transpose(1, 2, 0)
    )[1]
    truth = (0.45 + 0.15 * generate_spectra(rng, count, bands, rng.uniform(1, 2))).clip(0.02, 1)[
        regions
    ]
    return Trial(
        add_white_noise(truth, rng, draw_log_uniform(rng, 0.003, 0.02)), truth, reference=True
    )


@register_case
def make_independent_channels(clean: Array, rng: Generator) -> Trial:
    """Spots in one channel each, as in multiplexed fluorescence."""
    shape = (*clean.shape[:2], rng.integers(12, 41))
    spots = ndimage.gaussian_filter(
        (rng.random(shape) < 0.01) * rng.uniform(0.3, 1, shape), (1, 1, 0)
    )
    truth = 0.02 + 0.98 * spots / spots.max()
    return Trial(
        add_white_noise(truth, rng, draw_log_uniform(rng, 0.003, 0.02)), truth, reference=True
    )


@register_case
def make_crop_rows(clean: Array, rng: Generator) -> Trial:
    row, column = np.indices(clean.shape[:2])
    shade = (
        (1 + np.cos(2 * np.pi * column / rng.uniform(2.3, 5)))
        / 8
        * (row < rng.uniform(0.5, 0.9) * len(clean))
    )
    truth = clean * (1 - shade[..., None])
    return Trial(add_white_noise(truth, rng, 0.008), truth, reference=True)


@register_case
def make_barcode(clean: Array, rng: Generator) -> Trial:
    bars = 1 - 0.85 * rng.integers(0, 2, (clean.shape[1], 1))
    truth = np.broadcast_to(bars * clean.mean(axis=(0, 1)), clean.shape)
    return Trial(add_white_noise(truth, rng, draw_log_uniform(rng, 1e-5, 3e-3)), truth)


@register_case
def make_point_targets(clean: Array, rng: Generator) -> Trial:
    """Single pixels with smooth spectra of their own."""
    rows, columns, bands = clean.shape
    truth, sigma = clean.copy(), draw_log_uniform(rng, 0.003, 0.01)
    where = rng.integers(0, rows, 24), rng.integers(0, columns, 24)
    truth[where] = (0.45 + 0.15 * generate_spectra(rng, 24, bands, max(2, bands / 15))).clip(
        0.02, 1
    )

    def check_targets(result: Array) -> tuple[bool, str]:
        worst = np.abs(result - truth)[where].max() / sigma
        return worst < 8, f"worst sample off by {worst:.0f} sigmas (8)"

    return Trial(add_white_noise(truth, rng, sigma), truth, measure=check_targets)


@register_case
def make_matched_filter(clean: Array, rng: Generator) -> Trial:
    """Mix a mineral into 60 pixels, for a matched filter that uses the cube's covariance."""
    rows, columns, bands = clean.shape
    dips = sum(
        0.3 * np.exp(-0.5 * ((np.arange(bands) / bands - at) / 0.02) ** 2)
        for at in rng.uniform(0.2, 0.9, 2)
    )
    target, sigma = 1.3 * clean.mean(axis=(0, 1)) * (1 - dips), draw_log_uniform(rng, 0.005, 0.015)
    planted = (rng.permutation(rows * columns) < 60).reshape(rows, columns)
    noise = sigma * rng.standard_normal(clean.shape)

    def compute_hit_rate(cube: Array) -> float:
        pixels = cube.reshape(-1, bands).astype(float)
        score = (
            cube @ np.linalg.lstsq(np.cov(pixels.T), target - pixels.mean(axis=0), rcond=1e-15)[0]
        )
        return float(np.mean(score[planted] > np.quantile(score[~planted], 0.999)))

    def plant_targets(fraction: float) -> Array:
        return np.where(planted[..., None], clean + fraction * (target - clean), clean)

    # Twice the faintest that the noisy cube shows well.
    faintest = next(
        (
            fraction
            for fraction in np.geomspace(0.02, 1, 40)
            if compute_hit_rate(plant_targets(fraction) + noise) >= 0.9
        ),
        1,
    )
    truth = plant_targets(min(1, 2 * faintest))
    before = compute_hit_rate(truth + noise)

    def check_hit_rate(result: Array) -> tuple[bool, str]:
        return (
            after := compute_hit_rate(result)
        ) >= before - 0.1, f"finds {after:.0%} ({before:.0%} in the input, less 10)"

    return Trial(truth + noise, truth, measure=check_hit_rate)
