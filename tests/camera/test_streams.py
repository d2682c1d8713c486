"""Streams with a delay, pauses and failures."""

import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest

from fidnet_runtime import Denoiser, InputError, fit_camera
from fidnet_runtime.streaming import online
from tests.degradations import DEGRADATIONS, compute_gain_db, generate_many_materials
from tests.support import ROOT, add_white_noise, compute_psnr, generate_landscape


def denoise_stream(denoiser, blocks, **options):
    return np.concatenate(list(denoiser.stream(blocks, **options)))


@pytest.mark.parametrize(("delay", "height"), [(0, 1), (3, 2), (16, 1), (16, 23), (200, 5)])
def test_backlog_does_not_exceed_delay(default, clean, delay, height):
    noisy, outputs, backlogs = add_white_noise(clean[:50], 0.02), [], []

    def generate_blocks():
        for top in range(0, len(noisy), height):
            backlogs.append(top - sum(map(len, outputs)))
            yield noisy[top : top + height]

    outputs.extend(default.stream(generate_blocks(), delay=delay))
    assert max(backlogs) <= delay
    assert compute_psnr(np.concatenate(outputs), clean[:50]) > compute_psnr(noisy, clean[:50]) + 7


def test_result_is_independent_of_block_heights(default, clean):
    noisy = add_white_noise(clean[:70], 0.02)
    assert (
        compute_psnr(*(denoise_stream(default, cut, delay=16) for cut in ([noisy], noisy[:, None])))
        > 100
    )


@pytest.mark.parametrize("change", ["none", "product", "light"])
def test_stream_is_within_1_db_of_the_file(default, clean, camera, change):
    later = {"none": clean, "product": generate_landscape(160, 64, 40, 5), "light": clean / 4}[
        change
    ]
    scene = np.concatenate([clean, later[::-1]])
    raw, denoiser = camera.take(scene), Denoiser(default.backend, **camera.capture_references())
    live = denoise_stream(denoiser, raw[:, None], delay=16)
    assert (
        compute_psnr(live[100:], scene[100:]) > compute_psnr(denoiser(raw)[100:], scene[100:]) - 1
    )


@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_stream_does_not_increase_mse(default, degradation):
    noisy, truth = degradation(generate_landscape(90, 64, 30), np.random.default_rng(0))
    result = denoise_stream(default, noisy[:, None].astype("f4"), delay=16)
    assert np.array_equal(np.isnan(result), np.isnan(noisy))
    assert compute_gain_db(noisy, result, truth) > 0


@pytest.mark.parametrize("shape", [(1, 1, 1), (40, 1, 9), (40, 3, 1), (3, 50, 2), (40, 9, 300)])
def test_tiny_and_blank_streams_return_every_row(default, shape):
    for cube in (
        add_white_noise(generate_landscape(*shape), 0.02),
        np.zeros(shape),
        np.full(shape, np.nan),
    ):
        np.testing.assert_allclose(
            denoise_stream(default, cube[:, None], delay=16), cube, atol=0.15
        )


@pytest.mark.parametrize("delay", [None, 16])
def test_a_pause_or_an_exception_flushes_every_row(default, clean, delay):
    noisy, outputs = add_white_noise(clean, 0.02), []

    def generate_blocks():
        yield from noisy[:41, None]
        yield None
        assert sum(map(len, outputs)) == 41
        yield None
        yield from noisy[41:90, None]
        raise TimeoutError("the cable came loose")

    with pytest.raises(TimeoutError, match="cable"):
        outputs.extend(default.stream(generate_blocks(), delay=delay))
    assert compute_psnr(np.concatenate(outputs), clean[:90]) > compute_psnr(noisy, clean) + 10


def test_status_reports_noise_backlog_and_a_new_dead_pixel(default, clean):
    noisy = add_white_noise(clean, 0.005)
    noisy[100:, 20, 7] = 0
    stream, first_seen_rows = default.stream(noisy[:, None], delay=16), {}
    for rows in stream:
        status = stream.status
        assert status.backlog <= 16
        assert np.median(status.noise) == pytest.approx(0.005, rel=0.15)
        first_seen_rows |= dict.fromkeys(status.new_dead_pixels, status.rows_out)
        last = rows
    assert first_seen_rows.keys() == {(20, 7)}
    assert 100 < first_seen_rows[20, 7] <= 140
    assert (status.rows_out, status.backlog, status.rows_per_second > 0) == (160, 0, True)
    assert compute_psnr(last[:, 20, 7], clean[-len(last) :, 20, 7]) > 45


def test_status_reports_a_frozen_camera(default, clean):
    noisy = add_white_noise(clean, 0.005)
    noisy[60:110] = noisy[60]
    stream = default.stream(noisy[:, None], delay=16)
    frozen_rows = [stream.status.rows_out for _ in stream if stream.status.is_frozen]
    assert 68 <= frozen_rows[0] <= 92
    assert frozen_rows[-1] <= 110


def test_memory_does_not_grow_with_the_rows(default):
    noisy, sizes = add_white_noise(generate_landscape(80, 16, 8), 0.02), []
    tracemalloc.start()
    for _ in default.stream((noisy for _ in range(60)), delay=80):
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(sizes[40:]) < max(sizes[10:20]) + 100_000


def test_bad_delays_are_rejected(default):
    with pytest.raises(InputError, match="row count"):
        default.stream([], delay=-1)
    with pytest.raises(InputError, match="destriping"):
        Denoiser(default.backend, destripe=False).stream([], delay=16)


def test_the_conveyor_sorts_better_after_denoising():
    command = [sys.executable, ROOT / "examples/conveyor.py"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    before, after = (float(line.split()[-1].rstrip("%")) for line in lines[1:])
    assert lines[0].startswith("300 rows")
    assert after < before / 5


@pytest.fixture(params=["inline", "background"])
def fit_mode(request, monkeypatch):
    """Small frames are fitted inline. The patch makes them behave like those of 640 x 224."""
    if request.param == "background":
        monkeypatch.setattr(online, "HISTORY_SAMPLE_COUNT", 62 * 64 * 40)
        monkeypatch.setattr(online, "INLINE_FIT_SAMPLE_COUNT", 10 * 64 * 40)


@pytest.mark.parametrize("start", ["stationary", "empty", "dim"])
@pytest.mark.parametrize("has_camera_file", [False, True])
def test_stream_recovers_from_an_atypical_start(
    default, camera, fit_mode, tmp_path, start, has_camera_file
):
    moving = generate_landscape(700, 64, 40)
    first = {
        "stationary": moving[:1],
        "empty": np.full((1, 64, 40), 0.08),
        "dim": moving[-300:] / 5,
    }[start]
    scene = np.concatenate([np.resize(first, (300, 64, 40)), moving])
    raw, denoiser = camera.take(scene), Denoiser(default.backend, **camera.capture_references())
    expected = compute_psnr(denoiser(raw[-200:]), scene[-200:])
    if has_camera_file:
        np.save(tmp_path / "start.npy", raw[:300])
        fit_camera([tmp_path / "start.npy"], tmp_path / "camera.npz", denoiser)
        denoiser = Denoiser(default.backend, camera=tmp_path / "camera.npz")
    result, calibrated = denoise_stream(denoiser, [raw], delay=16), camera.capture_ideal(scene)
    assert compute_psnr(result[-200:], scene[-200:]) > expected - 1.5
    for rows in np.split(np.arange(len(scene)), 20):
        assert (
            compute_psnr(result[rows], scene[rows])
            > compute_psnr(calibrated[rows], scene[rows]) - 0.3
        )


def test_result_is_independent_of_background_fit_duration(default, clean, monkeypatch):
    monkeypatch.setattr(online, "INLINE_FIT_SAMPLE_COUNT", 10 * 64 * 40)
    noisy = np.concatenate([add_white_noise(clean, 0.01), add_white_noise(clean[::-1], 0.05)])
    expected = denoise_stream(default, [noisy], delay=16)
    refit = online.OnlineDenoiser._refit
    threads = []

    def refit_slowly(*arguments):
        threads.append(threading.current_thread())
        time.sleep(0.3)
        return refit(*arguments)

    monkeypatch.setattr(online.OnlineDenoiser, "_refit", refit_slowly)
    assert compute_psnr(denoise_stream(default, noisy[:, None], delay=16), expected) > 100
    assert [thread is threading.current_thread() for thread in threads[:3]] == [True, False, False]
    assert (
        compute_psnr(expected[-40:], clean[39::-1]) > compute_psnr(noisy[-40:], clean[39::-1]) + 8
    )


def test_many_materials_lose_nothing_in_a_stream(default, fit_mode):
    noisy, truth = generate_many_materials(
        generate_landscape(240, 72, 30), np.random.default_rng(0)
    )
    assert (
        compute_gain_db(noisy, denoise_stream(default, [noisy.astype("f4")], delay=16), truth) > 0
    )
