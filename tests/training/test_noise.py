import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fidnet.data.cases import NOISE_CASES
from fidnet.data.noise import add_noise
from fidnet.evaluation.metrics import compute_psnr
from fidnet.seeding import create_generator

GREY = torch.full((31, 64, 64), 0.5)


def add_seeded_noise(case, seed=0, clean=GREY):
    return add_noise(clean, case, create_generator(seed))


@given(st.sampled_from(NOISE_CASES), st.tuples(*[st.integers(1, 9)] * 3))
def test_noise_is_seeded_fits_any_shape_and_leaves_the_clean_cube(case, shape):
    clean = torch.full(shape, 0.5)
    assert torch.equal(add_seeded_noise(case, 1, clean), add_seeded_noise(case, 1, clean))
    assert add_seeded_noise(case, 1, clean).isfinite().all()
    assert add_seeded_noise(case, 1, clean).shape == shape
    assert (clean == 0.5).all()


def test_gaussian_has_the_four_sigmas_the_expected_psnr_and_no_clipping():
    clean = torch.full((4000, 32, 32), 0.5)
    cube = add_seeded_noise("gaussian", clean=clean)
    assert set(((cube.std(dim=(1, 2)) * 255 - 10) / 20).round().tolist()) == {0, 1, 2, 3}
    assert compute_psnr(cube.numpy(), clean.numpy()) == pytest.approx(18.02, abs=0.3)
    assert cube.min() < 0 < 1 < cube.max()


def subtract_gaussian(case, seed):
    """A seed draws the same Gaussian noise in every one of the paper's cases."""
    return add_seeded_noise(case, seed) - add_seeded_noise("gaussian", seed)


def test_stripes_offset_3_to_8_whole_columns_in_a_third_of_the_bands():
    counts = []
    for seed in range(12):
        offsets = subtract_gaussian("stripes", seed)
        assert offsets.abs().max() <= 0.25
        assert offsets.std(dim=1).max() < 1e-6
        per_band = (offsets[:, 0] != 0).sum(dim=1)
        assert (per_band > 0).sum() == 10
        counts += per_band[per_band > 0].tolist()
    assert set(counts) == set(range(3, 9))


def test_dead_lines_zero_4_to_9_columns_in_a_third_of_the_bands():
    per_band = torch.stack(
        [(add_seeded_noise("deadlines", s) == 0).all(dim=1).sum(dim=1) for s in range(12)]
    )
    assert ((per_band > 0).sum(dim=1) == 10).all()
    assert set(per_band[per_band > 0].tolist()) == set(range(4, 10))


def test_impulses_are_salt_and_pepper_at_four_fractions():
    cubes = torch.cat([add_seeded_noise("impulse", seed) for seed in range(5)])
    salt, pepper = ((cubes == level).float().mean(dim=(1, 2)) for level in (1, 0))
    hit = salt > 0.01
    assert hit.sum() == 50
    assert set((10 * (salt + pepper)[hit]).round().tolist()) == {1, 3, 5, 7}
    assert 0.97 < salt.sum() / pepper.sum() < 1.03


def test_the_mixtures_three_groups_never_overlap():
    cube, changed = add_seeded_noise("mixture"), subtract_gaussian("mixture", 0) != 0
    dead = (cube == 0).all(dim=1).any(dim=1)
    speckled = (cube == 1).float().mean(dim=(1, 2)) > 0.01
    assert (dead.sum(), speckled.sum(), (dead & speckled).sum()) == (10, 10, 0)
    assert changed.any(dim=2).any(dim=1).sum() == 30


def test_sensor_noise_spans_faint_to_heavy_and_grows_with_the_light():
    clean = torch.zeros(6, 64, 64)
    clean[:, 32:] = 1
    errors = [(add_seeded_noise("sensor", seed, clean) - clean).abs() for seed in range(60)]
    typical = np.array([[error[:, :32].median(), error[:, 32:].median()] for error in errors])
    assert typical[:, 0].min() < 0.4 / 255 < 15 / 255 < typical[:, 1].max()
    assert math.exp(np.log(typical[:, 1] / typical[:, 0]).mean()) > 1.5
    faint = [error for error, (dark, _) in zip(errors, typical, strict=True) if dark < 1 / 255]
    assert max(error[:, :32].max() for error in faint) > 0.5  # hot pixels
    assert max(error[:, 32:].median(dim=1).values.std() for error in faint) > 0.01  # gain errors
