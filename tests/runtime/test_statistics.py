import numpy as np
import pytest

from fidnet_runtime.bands.noise import estimate_noise_variance
from fidnet_runtime.bands.scaling import estimate_scale
from fidnet_runtime.core.statistics import compute_covariance, decompose_leading
from tests.support import add_white_noise, generate_scene


def generate_noisy_cube(shape, sigma):
    return add_white_noise(generate_scene(*shape), sigma).transpose(2, 0, 1)


@pytest.mark.parametrize("shape", [(80, 80, 1), (80, 80, 30), (1, 4000, 10), (4000, 1, 2)])
def test_each_bands_noise_is_found(shape):
    sigma = np.linspace(0.02, 0.1, shape[2])
    np.testing.assert_allclose(
        estimate_noise_variance(generate_noisy_cube(shape, sigma)) ** 0.5, sigma, 0.2
    )


def test_fewer_pixels_than_bands():
    estimate = estimate_noise_variance(generate_noisy_cube((5, 7, 369), 0.05)) ** 0.5
    assert np.median(estimate) == pytest.approx(0.05, rel=0.15)


def test_constant_and_duplicate_bands_do_not_bias_the_others():
    cube = generate_noisy_cube((60, 60, 12), 0.03)
    cube[0], cube[1] = 0.3, cube[2]
    np.testing.assert_allclose(estimate_noise_variance(cube)[3:] ** 0.5, 0.03, rtol=0.1)


def test_stripes_count_as_noise():
    cube = generate_noisy_cube((80, 80, 12), 0.01)
    cube[4] += np.random.default_rng(1).normal(0, 0.05, 80)
    assert estimate_noise_variance(cube)[4] ** 0.5 == pytest.approx(0.05, rel=0.25)


def test_hot_samples_do_not_set_the_scale():
    cube = generate_noisy_cube((80, 80, 12), 0.01) * 4000
    nominal = estimate_scale(cube)
    cube[np.random.default_rng(1).random(cube.shape) < 0.002] = 1e9
    assert nominal.span <= estimate_scale(cube).span < 2.1 * nominal.span


def test_stuck_samples_are_scaled_to_one():
    cube = generate_noisy_cube((80, 80, 12), 0.25) * 4095
    cube[3, ::2, ::3] = 4095
    scale = estimate_scale(cube)
    assert scale.low + scale.span == pytest.approx(4095)
    assert abs(scale.low) < 200


def test_power_iteration_finds_the_eigenvectors_of_few_samples_exactly():
    covariance = compute_covariance(np.random.default_rng(0).normal(size=(300, 40)))
    values, vectors = decompose_leading(covariance, 40)
    assert vectors.shape == (300, 40)
    np.testing.assert_allclose(vectors * values @ vectors.T, covariance, atol=1e-10)
