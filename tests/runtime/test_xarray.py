"""DataArrays, in memory and backed by Dask."""

import os
import pickle
from unittest import mock

import dask
import distributed
import numpy as np
import pytest
import xarray

from fidnet_runtime import Denoiser, InputError
from fidnet_runtime.integrations import data_arrays
from tests.support import add_white_noise, compute_psnr, generate_landscape

CLEAN = generate_landscape(170, 250, 12)
NOISY = add_white_noise(CLEAN, 0.02)


def create_data_array(values=NOISY):
    coordinates = {"band": np.arange(12) + 400, "x": 2.0 * np.arange(values.shape[1])}
    return xarray.DataArray(values, coordinates, ("y", "x", "band"), "radiance", {"units": "W"})


@pytest.mark.parametrize("order", [("band", "y", "x"), ("x", "time", "band", "y")])
def test_dimensions_give_the_axes_and_labels_are_preserved(default, order):
    original = create_data_array(NOISY[:40, :50]).expand_dims("time").transpose(..., *order)
    result = default.run(original)
    xarray.testing.assert_identical(result.cube.copy(data=original.data), original)
    assert (
        compute_psnr(result.cube.transpose("time", "y", "x", "band")[0], default(NOISY[:40, :50]))
        > 90
    )
    assert "noise" in result._repr_html_()


def test_undecoded_fill_and_bad_bands_are_nodata(default):
    counts = (NOISY[:40, :50] * 10000).astype("i2")
    counts[3, 4:9, 2], counts[..., 5] = 31000, counts[::-1, :, 5]
    original = create_data_array(counts).assign_attrs(_FillValue=31000)
    result = default(original.assign_coords(good_wavelengths=("band", np.arange(12) != 5))).values
    assert (result[3, 4:9, 2] == 31000).all()
    assert np.array_equal(result[..., 5], counts[..., 5])
    assert compute_psnr(result[..., 6:] / 10000, CLEAN[:40, :50, 6:]) > 41


def test_ambiguous_dimension_names_are_rejected(default):
    with pytest.raises(InputError, match="give the layout"):
        default(xarray.DataArray(NOISY, dims=("a", "b", "c")))


def test_a_dask_array_stays_lazy_and_has_no_seams(default, monkeypatch):
    monkeypatch.setattr(data_arrays, "_CHUNK_SAMPLE_COUNT", 80 * 80 * 12)
    noisy = NOISY.copy()
    noisy[84, 83] = np.nan
    original = create_data_array(noisy).chunk(y=33, x=41, band=5)
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("it was computed")):
        lazy = default(original)
    assert lazy.chunks == original.chunks
    assert np.array_equal(lazy.isnull(), np.isnan(noisy))
    errors = [np.nan_to_num(cube - CLEAN) ** 2 for cube in (lazy.values, default(noisy))]
    for others in ((0, 2), (1, 2)):
        assert (errors[0].mean(others) / errors[1].mean(others)).max() < 1.35


@mock.patch.dict(os.environ)  # a cluster sets thread counts there, which later tests would inherit
def test_a_denoiser_pickles_and_works_on_a_cluster(default):
    original = create_data_array(NOISY[:40, :50])
    noise_keeping = pickle.loads(pickle.dumps(Denoiser("default", keep_noise=1)))
    assert (
        compute_psnr(noise_keeping(original), original)
        > compute_psnr(default(original), original) + 6
    )
    cluster = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with distributed.Client(**cluster, host="127.0.0.1"):
        assert compute_psnr(default(original.chunk(y=9)).values, default(original)) > 90
