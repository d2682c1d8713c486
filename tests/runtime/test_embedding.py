"""Live rows, sections, threads and resources."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info

from fidnet_runtime import BackendError, Denoiser, InputError
from fidnet_runtime.core.resources import Resources, one_blas_thread
from fidnet_runtime.pipeline.selection import create_pipeline
from fidnet_runtime.tiling import windows
from fidnet_runtime.tiling.sections import process_sections
from fidnet_runtime.tiling.tiles import Tiling
from tests.support import (
    INFO,
    add_white_noise,
    compute_psnr,
    generate_landscape,
    generate_random_tile,
)

# The light falls to a third, and the noise with it.
LIGHT = np.linspace(1, 0.3, 700, dtype=np.float32)[:, None, None]
CLEAN = generate_landscape(700, 48, 12) * LIGHT
NOISY = add_white_noise(CLEAN, 0.02 * np.sqrt(LIGHT))


def get_window_config(info):
    return create_pipeline(Tiling(info)).sections


@given(
    st.tuples(st.integers(1, 4), st.integers(1, 300), st.integers(1, 300)),
    st.lists(st.integers(1, 299), max_size=6, unique=True),
    st.integers(1, 3),
    st.sampled_from(["components", "bands"]),
)
def test_sections_cover_every_sample_and_have_correct_windows(
    default, shape, cuts, threads, domain
):
    cube = generate_random_tile(*shape) * np.where(np.arange(shape[1]) < 77, 1, 9)[:, None].astype(
        "f4"
    )

    rules = get_window_config(default.backend.info if domain == "components" else INFO)
    blocks = [block for block in np.split(cube, sorted(cuts), axis=1) if block.size]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "_SECTION_SAMPLE_COUNT", 1000)
        patch.setattr(windows, "_MAX_BUFFERED_SAMPLE_COUNT", 15_000)
        done = list(
            process_sections(
                blocks, lambda: lambda seen: ((2 * seen,), seen), rules, Resources(threads)
            )
        )
    np.testing.assert_array_equal(np.hstack([rows.denoised for rows in done]), 2 * cube)
    np.testing.assert_array_equal(np.hstack([rows.original for rows in done]), cube)
    for window, seen in (pair for rows in done for pair in rows.diagnostics):
        np.testing.assert_array_equal(seen, cube[:, window.rows.slice, window.columns.slice])


def test_sections_run_concurrently(default):
    both_started = threading.Barrier(2, timeout=60)
    cube, rules = generate_random_tile(2, 20, 1300), get_window_config(default.backend.info)
    [done] = process_sections(
        [cube], lambda: lambda seen: ((seen.copy(),), both_started.wait()), rules, Resources(2)
    )
    np.testing.assert_array_equal(done.denoised, cube)


def test_a_stream_gives_the_finished_cubes_rows_after_a_bounded_delay(default):
    sent, buffer = 0, np.empty((7, 48, 12), np.float32)

    def generate_blocks():
        nonlocal sent
        while sent < len(NOISY):
            block = buffer[: min(sent % 7 + 1, len(NOISY) - sent)]
            block[...] = NOISY[sent : sent + len(block)]
            sent += len(block)
            yield block
            yield block[:0]

    received, delays = [], []
    for rows in Denoiser(default.backend, threads=1).stream(generate_blocks()):
        delays.append(sent - sum(map(len, received)))
        received.append(rows)
    np.testing.assert_array_equal(np.concatenate(received), default(NOISY))
    assert max(delays) <= 2.5 * get_window_config(default.backend.info).choose_height(12, 48)
    errors = ((np.concatenate(received) - CLEAN) / np.sqrt(LIGHT)).mean(axis=(1, 2))
    assert np.abs(np.diff(errors)).max() < 0.25 * 0.02


def test_a_stream_that_changes_shape_is_rejected(default):
    assert list(default.stream([])) == []
    with pytest.raises(InputError, match="47 columns"):
        list(default.stream([NOISY[:2], NOISY[:2, 1:]]))


@pytest.mark.parametrize("backend", [None, "onnxruntime"])
def test_threads_share_one_denoiser_and_nothing_is_printed(backend, capfd):
    cubes = [NOISY[: 20 + 9 * index, index:] for index in range(8)]
    with (
        Denoiser(backend=backend, threads=2, memory_mb=1) as denoiser,
        ThreadPoolExecutor(4) as pool,
    ):
        for together, cube in zip(list(pool.map(denoiser, cubes)), cubes, strict=True):
            assert compute_psnr(together, denoiser(cube)) > 100
    assert capfd.readouterr() == ("", "")
    with pytest.raises(InputError, match="closed"):
        denoiser(NOISY)


def test_blas_thread_count_is_restored_after_overlapping_limits():
    def get_blas_threads():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    before, first, second = get_blas_threads(), one_blas_thread(), one_blas_thread()
    with ThreadPoolExecutor(1) as other:
        other.submit(first.__enter__).result()
        with second:
            other.submit(first.__exit__, None, None, None).result()
            assert set(get_blas_threads()) <= {1}
        assert get_blas_threads() == before


def test_an_engine_that_opens_in_the_background_fails_the_first_call_even_on_a_blank_cube():
    with Denoiser(backend="none", wait=False) as denoiser, pytest.raises(BackendError):
        denoiser(np.zeros((8, 8, 8)))


def test_masked_arrays_keep_their_mask_and_masked_values(default):
    masked = np.ma.masked_greater(NOISY[:50], 0.6)
    result = default(masked)
    np.testing.assert_array_equal(result.mask, masked.mask)
    np.testing.assert_array_equal(result.data[masked.mask], masked.data[masked.mask])
    assert (result - CLEAN[:50]).std() < (masked - CLEAN[:50]).std() / 1.5


def test_starting_up_loads_no_engine_and_no_file_library():
    code = "import sys, fidnet_runtime.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    heavy = {"openvino", "onnxruntime", "scipy", "h5py", "rasterio", "PIL", "jinja2", "spectral"}
    assert "numpy" in loaded.split()
    assert not heavy & set(loaded.split())
