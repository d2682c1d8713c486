"""The default model on each kind of degradation, with few bands and many, in any unit."""

import numpy as np
import pytest

from tests.degradations import DEGRADATIONS, compute_gain_db
from tests.support import generate_landscape


@pytest.mark.parametrize("degradation", DEGRADATIONS)
@pytest.mark.parametrize(("seed", "bands", "unit"), [(0, 30, 1), (1, 110, 7300)])
def test_error_decreases_and_band_totals_are_preserved(default, degradation, seed, bands, unit):
    noisy, truth = degradation(generate_landscape(80, 72, bands, seed), np.random.default_rng(seed))
    result = default((unit * noisy).astype(np.float32)) / unit
    assert compute_gain_db(noisy, result, truth) > DEGRADATIONS[degradation]
    assert np.nanmean(result - truth) == pytest.approx(0, abs=0.02 * float(truth.mean()))
