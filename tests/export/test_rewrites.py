import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fidnet import FIDNet, NetworkConfig
from fidnet_export.rewrites import rewrite
from fidnet_export.rewrites.dft import MatrixFromPolar, MatrixToPolar
from fidnet_export.rewrites.norm import ReducedGroupNorm
from fidnet_export.rewrites.trigonometry import compute_angle, compute_cosine_and_sine
from tests.support import compute_psnr, generate_random_tile

sides = st.integers(1, 33)


@given(sides, sides)
def test_forward_dft_matches_numpy_at_odd_even_and_unequal_sizes(rows, columns):
    images = generate_random_tile(2, 3, rows, columns) - 0.5
    amplitude, phase = MatrixToPolar()(torch.from_numpy(images))
    spectrum = amplitude.numpy() * np.exp(1j * phase.numpy())
    np.testing.assert_allclose(spectrum, np.fft.rfft2(images), atol=1e-4)


@given(sides, sides)
def test_inverse_dft_matches_numpy_even_on_spectra_of_no_real_image(rows, columns):
    """pytorch/pytorch #125903 and #119360."""
    amplitude, phase = 20 * generate_random_tile(2, 2, 3, rows, columns // 2 + 1) - 10
    images = MatrixFromPolar()(torch.from_numpy(amplitude), torch.from_numpy(phase), columns)
    expected = np.fft.irfft2(amplitude * np.exp(1j * phase), s=(rows, columns))
    assert images.shape == expected.shape
    np.testing.assert_allclose(images, expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(8, 16), (12, 20), (36, 52)])
def test_negative_real_bins_get_plus_pi(shape):
    images = torch.zeros(1, 1, *shape)
    images[..., 0, 0] = -9
    _, phase = MatrixToPolar()(images + 0.001 * torch.from_numpy(generate_random_tile(*shape)))
    corners = phase[0, 0, :: shape[0] // 2, :: shape[1] // 2]
    torch.testing.assert_close(corners, torch.full((2, 2), math.pi))


def test_angle_matches_torch_at_the_origin_on_both_axes_and_between():
    """pytorch/pytorch #162570."""
    steps = torch.tensor([-1e6, -3, -1, -1e-9, 0, 1e-9, 0.4, 1, 1e6])
    real, imaginary = torch.meshgrid(steps, steps, indexing="ij")
    expected = torch.complex(real, imaginary).angle()
    torch.testing.assert_close(compute_angle(real, imaginary), expected, atol=2e-6, rtol=0)


def test_cosine_and_sine_hold_over_many_turns():
    radians = torch.linspace(-40, 40, 10_001)
    expected = (radians.cos(), radians.sin())
    torch.testing.assert_close(compute_cosine_and_sine(radians), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("groups", [1, 2])
def test_norm_acts_on_groups_when_channel_means_differ(groups):
    """NVIDIA/TensorRT #4756."""
    torch.manual_seed(0)
    norm = torch.nn.GroupNorm(groups, 6)
    torch.nn.init.normal_(norm.weight)
    torch.nn.init.normal_(norm.bias)
    features = torch.randn(3, 6, 5, 7) + 4 * torch.arange(6)[:, None, None]
    torch.testing.assert_close(ReducedGroupNorm(norm)(features), norm(features))


@pytest.mark.parametrize("variant", ["baseline", "baseline+f", "fidnet"])
@pytest.mark.parametrize(("fp16", "parity"), [(False, 100), (True, 50)])
def test_rewritten_network_matches_and_the_original_is_unchanged(variant, fp16, parity):
    torch.manual_seed(0)
    network, cubes = FIDNet(NetworkConfig(8, 6, variant)), torch.rand(2, 3, 8, 16)
    portable = rewrite(network, fp16)
    with torch.inference_mode():
        assert compute_psnr(portable(cubes), network(cubes)) > parity
