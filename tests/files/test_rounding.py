"""Counts stay integers only where rounding them adds less error than is left."""

import json

import numpy as np
import pytest

from fidnet_runtime import denoise_file
from tests.support import generate_landscape, run_fidnet

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def generate_photon_counts(mean, rows=48):
    clean = generate_landscape(rows, 48, 24)
    return np.random.default_rng(0).poisson(clean * mean / clean.mean()).astype(np.uint16)


@pytest.mark.parametrize(("mean", "dtype"), [(0.1, "float32"), (2, "float32"), (900, "uint16")])
def test_faint_counts_become_floats_and_keep_their_total(mean, dtype):
    np.save("in.npy", counts := generate_photon_counts(mean))
    printed = run_fidnet("denoise", "in.npy", "out.npy").output
    assert (result := np.load("out.npy")).dtype == dtype
    assert ("Stored as float32" in printed) == (dtype == "float32")
    assert result.min() >= 0
    assert result.sum(dtype=float) == pytest.approx(counts.sum(), rel=0.005)


def test_requested_dtype_is_kept():
    np.save("in.npy", generate_photon_counts(2))
    metadata = json.loads(
        run_fidnet("denoise", "in.npy", "out.npy", "--dtype=uint16", "--json").output
    )
    assert (np.load("out.npy").dtype, metadata["widened"]) == (np.uint16, False)


def test_late_low_counts_restart_the_output_in_floats(default):
    np.save("in.npy", np.vstack([generate_photon_counts(900, 400), generate_photon_counts(1, 300)]))
    assert denoise_file("in.npy", "out.npy", default).widened
    np.testing.assert_allclose(np.load("out.npy"), default(np.load("in.npy")), atol=1e-3)
