import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from scipy import ndimage

from fidnet import TorchBackend
from fidnet_runtime import BackendError, Denoiser, InputError
from fidnet_runtime.bands.limit import limit_to_noise
from fidnet_runtime.bands.noise import estimate_noise_variance
from fidnet_runtime.core.arrays import LAYOUTS, cast_without_wrapping
from tests.support import FunctionBackend, add_white_noise, compute_psnr, generate_scene

CLEAN = generate_scene(40, 36, 12)
NOISY = add_white_noise(CLEAN, 0.05)


def create_blurring_denoiser(**options):
    """Not linear, like a real network, so that a wrong scale would show."""
    backend = FunctionBackend(lambda tile: ndimage.uniform_filter(tile.clip(0, 1), (1, 3, 3)))
    return Denoiser(backend, **options)


@given(st.floats(-30, 30))
def test_result_is_in_the_users_unit(exponent):
    unit = np.float32(10.0**exponent)
    np.testing.assert_allclose(
        create_blurring_denoiser()(NOISY * unit) / unit,
        create_blurring_denoiser()(NOISY),
        atol=1e-4,
    )


@pytest.mark.parametrize("offset", [-3.0, 0.0, 1000.0, 1e9])
def test_pedestals_and_negative_values_are_denoised(offset):
    denoised = create_blurring_denoiser()(NOISY.astype(np.float64) + offset) - offset
    assert compute_psnr(denoised, CLEAN) > compute_psnr(NOISY, CLEAN) + 4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_agree(layout):
    order = ["hwb".index(axis) for axis in layout]
    denoised = create_blurring_denoiser()(NOISY.transpose(order).copy(), layout=layout)
    np.testing.assert_allclose(
        denoised, create_blurring_denoiser()(NOISY).transpose(order), atol=1e-6
    )


def test_plain_is_the_networks_output_on_the_values_as_they_are():
    denoiser = Denoiser(FunctionBackend(lambda tile: tile + 7), plain=True)
    np.testing.assert_allclose(denoiser(NOISY * 100), NOISY * 100 + 7, atol=1e-4)


@pytest.mark.parametrize("bands", [1, 2, 3, 12])
def test_removed_energy_is_limited_to_the_noise(bands):
    noisy = add_white_noise(generate_scene(64, 64, bands), 0.01)
    removed = noisy - Denoiser(FunctionBackend(np.zeros_like))(noisy)
    assert np.sqrt((removed**2).mean(axis=(0, 1))).max() < 0.015


@pytest.mark.parametrize("fill_value", [np.nan, np.inf, -np.inf, -9999, -32768, -3.4028235e38])
@pytest.mark.parametrize("plain", [False, True])
def test_nodata_samples_are_preserved_and_do_not_spread(fill_value, plain):
    cube = NOISY.copy()
    cube[3:6, 4:9] = cube[:, :, 7] = fill_value
    denoised, nodata_mask = create_blurring_denoiser(plain=plain)(cube), cube != NOISY
    np.testing.assert_array_equal(denoised[nodata_mask], cube[nodata_mask])
    assert (
        compute_psnr(denoised[~nodata_mask], CLEAN[~nodata_mask]) > compute_psnr(NOISY, CLEAN) + 4
    )


def test_masked_samples_are_nodata():
    cube = NOISY.copy()
    cube[:8] = -999
    denoised = create_blurring_denoiser()(np.ma.masked_equal(cube, -999))
    assert denoised.mask[:8].all()
    assert (denoised.data[:8] == -999).all()
    assert compute_psnr(denoised[8:], CLEAN[8:]) > compute_psnr(NOISY, CLEAN) + 3


@pytest.mark.filterwarnings("error")
@given(
    st_numpy.arrays(
        st.sampled_from([np.uint8, np.int16, np.float16, np.float32, ">u2"]),
        st_numpy.array_shapes(min_dims=3, max_dims=3, max_side=7),
        elements=st.integers(0, 100),
    )
)
def test_tiny_flat_and_repetitive_cubes_stay_finite_and_the_input_untouched(cube):
    before = cube.copy()
    denoised = create_blurring_denoiser()(cube)
    assert (denoised.shape, denoised.dtype) == (cube.shape, np.float32)
    assert np.isfinite(denoised).all()
    np.testing.assert_array_equal(cube, before)


@pytest.mark.parametrize("level", [0, 4095, -2.5, np.nan])
def test_a_constant_cube_is_unchanged(level):
    cube = np.full((9, 9, 4), level)
    np.testing.assert_array_equal(Denoiser(FunctionBackend(lambda tile: tile + 1))(cube), cube)


@pytest.mark.parametrize(
    "array",
    [np.ones((2, 3, 4, 5)), np.ones((3, 4)), np.ones((0, 4, 4)), np.ones((4, 4, 4), complex)],
)
def test_arrays_that_are_not_cubes_are_rejected(array):
    with pytest.raises(InputError, match="the array"):
        create_blurring_denoiser()(array)


def test_non_finite_output_is_an_error():
    with pytest.raises(BackendError, match="non-finite"):
        Denoiser(FunctionBackend(lambda tile: tile * np.nan))(NOISY)


@given(st.floats(allow_nan=False), st_numpy.integer_dtypes() | st_numpy.unsigned_integer_dtypes())
def test_integers_round_and_never_wrap(value, dtype):
    limits = np.iinfo(dtype)
    expected = round(min(max(value, limits.min), limits.max))
    assert int(cast_without_wrapping(np.array([value]), dtype)[0]) == pytest.approx(expected, 1e-15)


@pytest.mark.parametrize(("sigma", "gain"), [(0.002, 1), (0.02, 6), (0.2, 15)])
def test_released_weights_help_at_every_noise_level_in_raw_counts(released, sigma, gain):
    clean = generate_scene(48, 48, 20)
    noisy = add_white_noise(clean, sigma)
    denoised = Denoiser(TorchBackend(released))(noisy * 4000) / 4000
    assert compute_psnr(denoised, clean) > compute_psnr(noisy, clean) + gain


def test_released_weights_preserve_a_clean_cube(released):
    assert compute_psnr(Denoiser(TorchBackend(released))(CLEAN), CLEAN) > 70


def test_a_perfect_networks_repair_of_dead_lines_in_many_bands_is_kept():
    clean = generate_scene(16, 60, 200) / 2 + 0.5
    noisy, rng = add_white_noise(clean, 0.04), np.random.default_rng(0)
    for band in range(0, 200, 2):
        noisy[:, rng.choice(60, 6, replace=False), band] = 0
    removed = (noisy - clean).transpose(2, 0, 1).copy()
    limit_to_noise(removed, estimate_noise_variance(noisy.transpose(2, 0, 1)))
    assert compute_psnr((noisy - removed.transpose(1, 2, 0))[..., ::2], clean[..., ::2]) > 50
