"""The bundled model in the default pipeline: kinds of noise and of cube."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from scipy.interpolate import make_interp_spline

from fidnet_runtime import Denoiser, InputError
from tests.support import add_white_noise, compute_psnr, generate_landscape

SIGMA = 0.02
CLEAN = generate_landscape(72, 80, 48)
NOISY = add_white_noise(CLEAN, SIGMA)


@pytest.fixture(scope="module")
def baseline(default):
    return default.run(NOISY)


def draw():
    return np.random.default_rng(1)


def test_white_noise_is_measured_and_removed_and_no_line_is_touched(baseline):
    assert compute_psnr(baseline.cube, CLEAN) > compute_psnr(NOISY, CLEAN) + 12
    np.testing.assert_allclose(baseline.findings.noise, SIGMA, rtol=0.1)
    assert baseline.findings.striped_bands == baseline.findings.bands_without_signal == []


@pytest.mark.parametrize(("gain", "pedestal"), [(1e4, 0), (1e-20, 0), (1e30, 0), (-3, 0), (1, 1e9)])
def test_result_is_independent_of_the_unit(default, baseline, gain, pedestal):
    result = (default(NOISY.astype(float) * gain + pedestal) - pedestal) / gain
    assert compute_psnr(result, CLEAN) == pytest.approx(compute_psnr(baseline.cube, CLEAN), abs=0.1)


def test_noise_may_differ_by_band_and_with_the_light(default):
    level = draw().uniform(0.3, 3, 48) * SIGMA * np.sqrt(2 * CLEAN)
    noisy = CLEAN + level * draw().normal(size=CLEAN.shape)
    result = default.run(noisy)
    np.testing.assert_allclose(result.findings.noise, np.sqrt((level**2).mean((0, 1))), rtol=0.3)
    assert compute_psnr(result.cube, CLEAN) > compute_psnr(noisy, CLEAN) + 16


def test_noise_shared_by_neighbouring_bands(default):
    white = draw().normal(0, SIGMA, (72, 80, 50))
    shared = white[..., 1:-1] / 2 + (white[..., 2:] + white[..., :-2]) / 4
    result = default.run(CLEAN + shared)
    np.testing.assert_allclose(result.findings.noise, shared.std(), rtol=0.25)
    assert compute_psnr(result.cube, CLEAN) > compute_psnr(CLEAN + shared, CLEAN) + 8


@pytest.mark.parametrize(
    ("fraction", "bands", "values"),
    [
        (0.001, np.s_[:], lambda count: draw().uniform(1, 50, count)),
        (0.4, np.s_[::4], lambda count: draw().uniform(0, 1, count)),
        (0.6, np.s_[::4], lambda count: draw().choice([0.13, 2.2], count)),
    ],
)
def test_impulses_of_any_value(default, baseline, fraction, bands, values):
    noisy = NOISY.copy()
    hit = np.random.default_rng(2).random(noisy[..., bands].shape) < fraction
    noisy[..., bands][hit] = values(hit.sum())
    assert compute_psnr(default(noisy), CLEAN) > compute_psnr(baseline.cube, CLEAN) - 2


@pytest.mark.parametrize("transposed", [False, True])
def test_stripes_and_dead_lines_are_listed_and_optionally_repaired(default, baseline, transposed):
    noisy = NOISY.copy()
    noisy[:, 10, 5] += 0.2
    noisy[:, 31, 20] = 0
    layout = "whb" if transposed else "hwb"
    result = default.run(noisy, layout=layout)
    assert compute_psnr(result.cube, CLEAN) > compute_psnr(baseline.cube, CLEAN) - 0.3
    assert result.findings.as_json()["rows" if transposed else "columns"] == {"5": [10], "20": [31]}

    left = Denoiser(default.backend, destripe=False).run(noisy, layout=layout)
    assert (left.cube - CLEAN)[:, 10, 5].mean() == pytest.approx(0.2, rel=0.05)
    assert not left.cube[:, 31, 20].any()


def test_gain_errors_shared_by_all_bands_beside_dark_water(default):
    clean = CLEAN.copy()
    clean[36:] = 0.1 * CLEAN.mean(axis=(0, 1))
    noisy = add_white_noise(clean * draw().normal(1, 0.01, (80, 1)), 0.001)
    before, after = (cube[40:].mean(axis=(0, 2)).std() for cube in (noisy, default(noisy)))
    assert after < 0.5 * before


def test_oblique_stripes_through_many_bands(default):
    row, column = np.indices(CLEAN.shape[:2])
    line = np.rint(row * np.cos(0.4) - column * np.sin(0.4)).astype(int)
    offsets = draw().normal(0, 0.1, 200) * (draw().random(200) < 0.2)
    stripes = np.zeros_like(CLEAN)
    stripes[..., 36:] = offsets[line][..., None]
    result = default.run(NOISY + stripes)
    assert np.vdot(result.cube - CLEAN, stripes) < 0.1 * np.vdot(stripes, stripes)
    assert (result.cube - CLEAN)[..., 36:].std() < 0.35 * stripes[..., 36:].std()
    assert result.findings.striped_bands == list(range(36, 48))
    assert result.findings.oblique[40] == pytest.approx(np.degrees(0.4), abs=0.5)


def test_constant_duplicate_and_empty_bands(default, baseline):
    noisy = NOISY.copy()
    noisy[..., 3], noisy[..., 11] = 7, noisy[..., 10]
    noisy[..., 30] = draw().normal(0.5, SIGMA, (72, 80))
    result = default.run(noisy)
    assert (result.cube[..., 3] == 7).all()
    np.testing.assert_allclose(result.cube[..., 10], result.cube[..., 11], rtol=1e-6)
    assert (
        compute_psnr(result.cube[..., 10], CLEAN[..., 10])
        > compute_psnr(baseline.cube[..., 10], CLEAN[..., 10]) - 1
    )
    assert result.findings.bands_without_signal == [3, 30]
    assert result.cube[..., 30].std() < 0.1 * SIGMA


@pytest.mark.parametrize("axis", [0, 1])
def test_parts_of_a_long_scene_match_their_separate_psnr(default, axis):
    clean_parts = [generate_landscape(70, 70, 24, seed) for seed in range(4)]
    noisy = [
        add_white_noise(c, sigma, 5)
        for c, sigma in zip(clean_parts, (0.01, 0.04, 0.04, 0.01), strict=True)
    ]
    together = np.split(default(np.concatenate(noisy, axis)), 4, axis)
    for part, alone, clean in zip(together, map(default, noisy), clean_parts, strict=True):
        assert compute_psnr(part, clean) > compute_psnr(alone, clean) - 1


def test_sections_leave_no_seam(default):
    clean = generate_landscape(420, 48, 16)
    errors = ((default(add_white_noise(clean, SIGMA)) - clean) ** 2).mean(axis=(1, 2))
    assert errors[156:172].mean() < 1.2 * errors.mean()


@pytest.mark.parametrize("shape", [(64, 64, 1), (64, 64, 3), (5, 7, 369), (1, 69, 50)])
def test_few_bands_or_pixels_still_gain(default, shape):
    clean = generate_landscape(*shape)
    noisy = add_white_noise(clean, 0.04)
    assert compute_psnr(default(noisy), clean) > compute_psnr(noisy, clean) + 4


@settings(max_examples=40)
@given(
    st_numpy.arrays(
        st.sampled_from(["u1", "i2", "f4", "f8"]),
        st.tuples(*[st.sampled_from([1, 4, 16])] * 2, st.sampled_from([1, 2, 9])),
    )
)
def test_finite_samples_stay_finite(default, cube):
    np.testing.assert_array_equal(np.isfinite(default(cube)), np.isfinite(cube))


def test_plain_is_for_models_of_bands():
    with pytest.raises(InputError, match="`plain`"):
        Denoiser(plain=True)


@pytest.mark.parametrize("fraction", [0.6, 0.9, 0.98])
@pytest.mark.parametrize("side", [25, 72])
def test_bands_that_are_mostly_clipped_get_no_worse(default, fraction, side):
    floor = np.quantile(NOISY, fraction, axis=(0, 1))
    clean, noisy = (np.maximum(cube, floor)[:side, :side] for cube in (CLEAN, NOISY))
    result = default(noisy)
    assert compute_psnr(result, clean) > compute_psnr(noisy, clean) - 0.5


@pytest.mark.parametrize(("order", "band_count"), [(1, 62), (1, 82), (3, 72)])
def test_interpolation_to_more_bands_does_not_amplify_the_change(default, order, band_count):
    noisy = NOISY * np.geomspace(6000, 300, 48) + 1000
    noisy[::7, ::5, 20] += 512
    grid = np.linspace(0, 47, band_count)
    resampled = make_interp_spline(np.arange(48), noisy, order, axis=2)(grid).astype(np.float32)
    assert np.std(default(resampled) - resampled) < 1.5 * np.std(default(noisy) - noisy)
