"""Shortcuts that are taken for speed, and that they change nothing."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from scipy.ndimage import convolve1d, gaussian_filter

from fidnet_runtime import Denoiser
from fidnet_runtime.core.buffers import allocate_array, enable_buffer_pool
from fidnet_runtime.core.statistics import compute_median
from fidnet_runtime.estimation.images import blur_images, compute_box_sum
from fidnet_runtime.pipeline.selection import create_pipeline
from fidnet_runtime.tiling.tiles import Tiling
from tests.support import (
    ROOT,
    FunctionBackend,
    add_white_noise,
    compute_psnr,
    generate_landscape,
    generate_random_tile,
)


@pytest.mark.parametrize(("bands", "depth"), [(1, 2), (3, 3), (9, 6)])
def test_few_bands_make_a_shallow_tile_for_an_unfolded_network(bands, depth):
    backend = Denoiser(ROOT / "tests/stored/model_v2.onnx").backend
    recording_backend = FunctionBackend(lambda tile: backend.run(tile[None])[0], backend.info)
    clean = generate_landscape(48, 48, bands)
    assert compute_psnr(Denoiser(recording_backend)(add_white_noise(clean, 0.05)), clean) > 26 + 4
    assert recording_backend.shapes == [(depth, 48, 48)]


@pytest.mark.parametrize(
    ("tile", "columns", "widths"), [(None, 50, [64] * 2), (None, 65, [48] * 4), (48, 50, [48] * 4)]
)
def test_a_strip_a_little_wider_than_the_default_tile_is_not_cut_lengthwise(
    default, tile, columns, widths
):
    backend, cube = FunctionBackend(np.copy), np.ones((2, 88, columns), np.float32)
    result = Tiling(default.backend.info, tile).apply(backend.run, cube)
    np.testing.assert_allclose(result, cube, rtol=1e-6)
    assert [shape[2] for shape in backend.shapes] == widths


@given(st.integers(1, 1000), st.integers(1, 10_000))
def test_sections_hold_whole_tiles(default, bands, columns):
    rows = create_pipeline(Tiling(default.backend.info)).sections.choose_height(bands, columns)
    spans = Tiling(default.backend.info).compute_spans((1, rows, 200))[1]
    assert len(spans) == 1 or rows == 4 + 44 * len(spans)


@given(st.integers(1, 150), st.integers(1, 150), st.floats(0.3, 20))
def test_blur_matrices_give_a_gaussian_blur(rows, columns, width):
    images = generate_random_tile(2, rows, columns)
    blurred, weights = (
        gaussian_filter(part, (0, width, width), mode="constant", truncate=6)
        for part in (images, np.ones_like(images))
    )
    np.testing.assert_allclose(blur_images(images, width), blurred / weights, atol=1e-4)


@given(st_numpy.array_shapes(min_dims=3, max_dims=3, max_side=5), st.integers(-3, 2))
def test_sums_of_neighbours_do_not_run_over_the_ends(shape, axis):
    values = generate_random_tile(*shape)
    expected = convolve1d(values, [1, 1, 1], axis, mode="constant")
    np.testing.assert_allclose(compute_box_sum(values, (axis,)), expected, rtol=1e-6)


def test_a_buffer_is_reused_only_after_its_last_view_is_released():
    def allocate_addresses():
        enable_buffer_pool()
        like = np.empty((4, 500, 500), "f4")
        view = allocate_array(like)[:1].T
        first, second = view.ctypes.data, (other := allocate_array(like)).ctypes.data
        del view
        return first, second, allocate_array(other).ctypes.data

    with ThreadPoolExecutor(1) as pool:
        first, second, third = pool.submit(allocate_addresses).result()
    assert second != first == third


@given(
    st_numpy.arrays(np.float32, st_numpy.array_shapes(min_dims=2), elements=st.integers(-99, 99)),
    st.sampled_from([0, -1]),
)
def test_the_median_is_numpys(values, axis):
    np.testing.assert_array_equal(
        compute_median(values, axis), np.median(values, axis, keepdims=True)
    )


@pytest.mark.parametrize("count", range(1, 10))
def test_the_median_of_a_short_axis_is_numpys(count):
    values = generate_random_tile(40, count, 300)
    np.testing.assert_array_equal(compute_median(values, 1), np.median(values, 1, keepdims=True))
