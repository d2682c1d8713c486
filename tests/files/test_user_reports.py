"""What users of other tools tried first. Other such reports are cited beside their tests."""

import numpy as np
import pytest
from scipy.io import loadmat, savemat

from fidnet_runtime import Denoiser
from tests.support import add_white_noise, compute_psnr, generate_landscape, run_fidnet


@pytest.mark.parametrize("shape", [(400, 400, 224), (37, 53, 224)])
def test_a_whole_cube_on_a_small_budget_without_seams(default, shape):
    """Vandermode/QRNN3D #12."""
    clean = generate_landscape(*shape)
    result = Denoiser(default.backend, memory_mb=100)(add_white_noise(clean, 0.03))
    errors = ((result - clean) ** 2).mean(axis=2)
    for axis in (0, 1):
        assert errors.mean(axis)[1:-1].max() < 1.7 * errors.mean()


def test_a_mat_file_in_raw_units_needs_no_options(in_tmp_path):
    """Vandermode/QRNN3D #1."""
    clean = generate_landscape(229, 334, 17) * 9000
    savemat("in.mat", {"image": add_white_noise(clean, 200)})
    assert run_fidnet("denoise", "in.mat", "out.mat").exit_code == 0
    assert (loadmat("out.mat")["image"] - clean).std() < 200 / 2.5


@pytest.mark.parametrize("backend", [None, "onnxruntime"])
def test_any_band_count(backend):
    """Zeqiang-Lai/HSDT #1."""
    denoiser = Denoiser(backend=backend)
    for bands in (1, 3, 17, 34, 210, 425):
        clean = generate_landscape(40, 40, bands)
        noisy = add_white_noise(clean, 0.04)
        assert compute_psnr(denoiser(noisy), clean) > compute_psnr(noisy, clean) + 3


def test_a_matched_filter_still_finds_a_narrow_absorption(default):
    """Helmholtz-AI-Energy/HyDe #23. The filter takes its covariance from the noisy cube."""
    clean, region = generate_landscape(64, 64, 80), np.s_[20:24, 30:34, 40:43]
    absorbed = clean.copy()
    absorbed[region] *= 0.98
    target, depths, false_alarm_counts = (absorbed - clean).sum(axis=(0, 1)), [], np.zeros(2)
    for seed in range(30):  # false alarms are rare, and come in bursts
        noisy = add_white_noise(absorbed, 0.002, seed)
        result = default(noisy)
        depths.append((result - clean)[region].mean() / (absorbed - clean)[region].mean())
        weights = np.linalg.solve(np.cov(noisy.reshape(-1, 80).T), target)
        for index, scores in enumerate((result @ weights, noisy @ weights)):
            false_alarm_counts[index] += np.count_nonzero(scores >= scores[region[:2]].min()) - 16
    assert np.mean(depths) > 0.8
    assert false_alarm_counts[0] <= false_alarm_counts[1]


def test_zero_bands_and_an_undeclared_fill_are_named(in_tmp_path):
    """EnSpec/hytools #18."""
    cube = add_white_noise(generate_landscape(40, 40, 20), 0.02)
    cube[:10], cube[..., :2] = -50 - np.arange(20), 0
    np.save("in.npy", cube)
    printed = run_fidnet("denoise", "in.npy", "out.npy").output
    assert "look like fill; --nodata" in printed
    assert "No signal was found in bands 0-1" in printed
    np.testing.assert_array_equal(np.load("out.npy")[:10], cube[:10])
