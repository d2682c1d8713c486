from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fidnet import TorchBackend
from fidnet_runtime import Denoiser, InputError
from fidnet_runtime.model.tile_rules import MAX_BANDS_PER_TILE
from fidnet_runtime.tiling.tiles import Tiling, cover_axis
from tests.support import (
    INFO,
    FunctionBackend,
    add_white_noise,
    generate_random_tile,
    generate_scene,
)


@st.composite
def tilings(draw):
    tile = 4 * draw(st.integers(1, 12))
    return Tiling(INFO, tile, draw(st.integers(0, tile // 2)))


@given(tilings(), st.integers(1, 3), st.integers(1, 70), st.integers(1, 70))
def test_tiles_are_equal_legal_and_add_up_to_the_cube(tiling, bands, rows, columns):
    cube = generate_random_tile(bands, rows, columns)
    backend = FunctionBackend(lambda tile: 2 * tile)
    np.testing.assert_allclose(tiling.apply(backend.run, cube), 2 * cube, rtol=1e-5)
    [(_, *sides)] = set(backend.shapes)
    assert all(side % 4 == 0 and side <= tiling.tile for side in sides)


@given(tilings(), st.integers(1, 5000))
def test_neighbours_overlap_as_asked(tiling, size):
    extents = [span.extent for span in cover_axis(size, tiling.tile, tiling.overlap, 4)]
    assert (extents[0].start, extents[-1].stop) == (0, size)
    for left, right in pairwise(extents):
        assert left.stop - right.start >= tiling.overlap


def test_a_cube_that_fits_runs_at_its_own_size():
    backend = FunctionBackend(np.copy)
    Tiling(INFO, 96).apply(backend.run, generate_random_tile(7, 37, 52))
    assert backend.shapes == [(7, 40, 52)]


@given(st.integers(MAX_BANDS_PER_TILE - 1, 1200))
def test_splitting_the_bands_changes_nothing(bands):
    def blur(tile):
        return ndimage.uniform_filter1d(tile, 2 * INFO.band_reach + 1, axis=0, mode="constant")

    cube, backend = generate_random_tile(bands, 4, 4), FunctionBackend(blur)
    np.testing.assert_allclose(Tiling(INFO).apply(backend.run, cube), blur(cube), atol=1e-6)
    assert backend.shapes[0][0] <= MAX_BANDS_PER_TILE


def test_overlapping_tiles_are_blended():
    levels = iter([0, 1])
    backend = FunctionBackend(lambda tile: np.full_like(tile, next(levels)))
    row = Tiling(INFO, 32, 8).apply(backend.run, generate_random_tile(1, 4, 56))[0, 0]
    assert (row[0], row[-1]) == (0, 1)
    assert np.abs(np.diff(row)).max() == pytest.approx(1 / 8)


def test_error_is_no_higher_at_seams_than_inside_tiles(released):
    """kreshuklab/panseg #190."""
    clean = generate_scene(168, 168, 10)
    denoiser = Denoiser(TorchBackend(released), tile=64, plain=True)
    error = ((denoiser(add_white_noise(clean, 0.15)) - clean) ** 2).mean(axis=2)
    shared = np.zeros(168, bool)
    for span in cover_axis(168, 64, 8, 4):
        shared[span.extent] |= span.weights < 1
    seams, inner = shared[:, None] | shared, np.s_[4:-4, 4:-4]
    assert error[inner][seams[inner]].mean() <= 1.05 * error[inner][~seams[inner]].mean()


@pytest.mark.parametrize(("tile", "overlap"), [(0, 0), (-8, 0), (30, 4), (32, 17), (32, -1)])
def test_impossible_settings_are_rejected(tile, overlap):
    with pytest.raises(InputError, match="does not suit"):
        Tiling(INFO, tile, overlap)
