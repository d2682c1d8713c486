"""Whatever the cube, no unflagged sample moves far, and no error bar or value is impossible."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fidnet_runtime import QualityFlag
from tests.support import add_white_noise, generate_landscape

SIGMA = 4.0  # counts
MAX_UNFLAGGED_SIGMA = 15
REPAIR_FLAGS = QualityFlag.REPLACED | QualityFlag.FILLED | QualityFlag.DESTRIPED


def denoise_in_blocks(denoiser, cube, mode):
    options = {"uncertainty": True, "quality_mask": True}
    if mode == "file":
        return [denoiser.run(cube, **options)]
    return denoiser.stream([cube], delay=16, **options)


def delete_samples(cube, rng):
    cube[rng.random(cube.shape) < rng.choice([0.05, 0.45, 0.9])] = np.nan


def zero_lines(cube, rng):
    cube[:, rng.random(cube.shape[1]) < 0.2] = 0
    cube[..., rng.random(cube.shape[2]) < 0.2] = 0


def add_spikes(cube, rng):
    cube[rng.random(cube.shape) < 0.0005] = 65509


def add_stripes(cube, rng):
    cube += rng.normal(0, 30, cube.shape[1:]).round() * (rng.random(cube.shape[2]) < 0.3)


def saturate(cube, rng):
    np.minimum(cube, np.ceil(np.nanquantile(cube, rng.uniform(0.6, 1))), out=cube)


def copy_band(cube, rng):
    cube[..., -1] = cube[..., rng.integers(cube.shape[2])]


def splice_scenes(cube, rng):
    cube[len(cube) // 2 :] = cube[len(cube) // 2 :, :, rng.permutation(cube.shape[2])]


DEFECTS = [add_stripes, splice_scenes, saturate, add_spikes, zero_lines, copy_band, delete_samples]


@pytest.mark.parametrize("mode", ["file", "stream"])
@settings(max_examples=30)
@given(
    shape=st.tuples(st.integers(3, 70), st.integers(3, 60), st.integers(2, 70)),
    defects=st.sets(st.sampled_from(DEFECTS), max_size=4),
    seed=st.integers(0, 1000),
)
def test_every_change_is_bounded_or_flagged(default, mode, shape, defects, seed):
    cube = add_white_noise(250 * generate_landscape(*shape, seed), SIGMA, seed).round()
    for apply_defect in sorted(defects, key=DEFECTS.index):
        apply_defect(cube, np.random.default_rng(seed))
    minimum, maximum = (ufunc.reduce(cube, axis=(0, 1)) for ufunc in (np.fmin, np.fmax))
    for result in denoise_in_blocks(default, cube, mode):
        before, cube = np.split(cube, [len(result.cube)])
        np.testing.assert_array_equal(np.isnan(result.cube), np.isnan(before))
        assert not ((result.cube < minimum) | (result.cube > maximum)).any()
        change = np.nan_to_num(abs(result.cube - before))
        is_large = change > MAX_UNFLAGGED_SIGMA * result.findings.noise.clip(SIGMA)
        assert (result.quality_mask[is_large] & int(REPAIR_FLAGS)).all()
        assert (result.uncertainty[change > 0] >= 0.28).all()  # that of rounding to whole counts


@pytest.mark.parametrize("mode", ["file", "stream"])
def test_the_findings_count_the_flags(default, mode):
    cube = add_white_noise(250 * generate_landscape(90, 60, 30), SIGMA)
    add_spikes(cube, np.random.default_rng(0))
    cube[..., 8] = cube[..., 7]
    for result in denoise_in_blocks(default, cube, mode):
        is_replaced = result.quality_mask & int(QualityFlag.REPLACED) > 0
        np.testing.assert_array_equal(result.findings.replaced, is_replaced.sum(axis=(0, 1)))
        assert result.findings.error_left[8] == pytest.approx(result.findings.error_left[7])
        assert result.findings.error_left[8] > 0


def test_the_verdict_counts_a_single_outlier_and_names_faint_stripes(default):
    cube = add_white_noise(250 * generate_landscape(100, 90, 60), SIGMA)
    spiked = cube.copy()
    spiked[40, 40, 20] = 65509
    assert "Replaced as outliers: 1 sample." in default.run(spiked).verdict
    cube += np.random.default_rng(0).normal(0, 0.6 * SIGMA, cube.shape[1:])
    assert "vertical stripes across the image" in " ".join(default.run(cube).verdict)


def test_a_band_that_is_saturated_throughout_is_flagged(default):
    cube = add_white_noise(3000 * generate_landscape(40, 40, 20), SIGMA).round()
    cube[..., 5] = 4095
    assert (default.run(cube, quality_mask=True).quality_mask[..., 5] & 2).all()
