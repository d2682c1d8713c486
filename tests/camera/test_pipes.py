"""fidnet stream, through real pipes."""

import itertools
import json
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fidnet_runtime import Denoiser, fit_camera
from fidnet_runtime.streaming import pipes
from fidnet_runtime.streaming.alignment import SpectrumShiftDetector
from tests.support import compute_psnr

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
ROW_BYTES = 64 * 40 * 4


def start(*arguments, **pipes):
    program = Path(sys.executable).with_name("fidnet")
    size = ["--columns", "64", "--bands", "40", "--dtype", "uint16"]
    return subprocess.Popen([program, "stream", *size, *map(str, arguments)], **PIPES | pipes)


def test_stream_command_matches_the_api(default, clean, camera, tmp_path):
    references, raw = camera.capture_references(), camera.take(clean)
    for name, rows in references.items():
        np.save(tmp_path / name, rows.swapaxes(1, 2))
    arguments = [
        "--dark",
        tmp_path / "dark.npy",
        "--white",
        tmp_path / "white.npy",
        "--layout",
        "hbw",
    ]
    with start(*arguments) as process:
        written, messages = process.communicate(raw.swapaxes(1, 2).tobytes())
    result = np.frombuffer(written, "f4").reshape(-1, 40, 64).swapaxes(1, 2)
    assert process.returncode == 0
    assert compute_psnr(result, Denoiser(default.backend, **references)(raw)) > 80
    assert b"dead or hot detector pixels" in messages


def test_a_pause_flushes_rows_and_a_truncated_row_is_reported(clean, camera):
    raw = camera.take(clean)
    with start("--delay", 16) as process:
        process.stdin.write(raw[:5].tobytes())
        process.stdin.flush()
        assert len(process.stdout.read(5 * ROW_BYTES)) == 5 * ROW_BYTES
        written, messages = process.communicate(raw[5:9].tobytes()[:-100])
    assert (len(written), process.returncode) == (3 * ROW_BYTES, 1)
    assert b"the last row is cut off" in messages.splitlines()[-1]


def test_a_reader_that_closes_early_ends_the_stream_quietly(clean, camera, tmp_path):
    camera.take(clean).tofile(tmp_path / "rows")
    with (tmp_path / "rows").open("rb") as rows, start("--delay", 16, stdin=rows) as process:
        process.stdout.read(100)
        process.stdout.close()
        assert process.wait(60) == 141
        assert b"Error" not in process.stderr.read()


def parse_events(stderr):
    return [json.loads(line) for line in stderr.splitlines() if line.startswith(b"{")]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("options", [["--delay", 16], []])
def test_a_signal_writes_every_pending_row_to_a_slow_reader(clean, camera, number, options):
    raw = camera.take(clean[:101])
    with start("--json", "--flush-after", 60, *options) as process:
        process.stdin.write(raw.tobytes() + b"half a row")  # more than the pipe holds
        process.stdin.flush()
        time.sleep(1.5)
        process.send_signal(number)
        time.sleep(0.5)
        written, stderr = process.stdout.read(), process.stderr.read()
    assert (len(written), process.returncode) == (101 * ROW_BYTES, 128 + number)
    total = parse_events(stderr)[-1]
    assert (total["event"], total["rows_in"], total["rows_out"], total["backlog"]) == (
        "total",
        101,
        101,
        0,
    )
    assert 0 < total["latency_seconds"]["median"] <= total["latency_seconds"]["max"]


def test_a_signal_ends_a_stream_with_endless_input(clean, camera):
    content = camera.take(clean).tobytes()
    with start("--json", "--delay", 16, bufsize=0) as process:

        def send_forever():
            with suppress(BrokenPipeError, ValueError):  # the pipe is closed at the end
                while True:
                    process.stdin.write(content)

        threading.Thread(target=send_forever, daemon=True).start()
        byte_count = len(process.stdout.read(1))
        process.terminate()
        byte_count += len(process.stdout.readall())
        total = parse_events(process.stderr.readall())[-1]
    assert byte_count == total["rows_in"] * ROW_BYTES


def test_a_stalled_reader_blocks_the_camera_instead_of_filling_memory():
    content, sent = np.zeros((100, 64, 40), "u2").tobytes(), []
    with start("--delay", 16, bufsize=0) as process:

        def send_forever():
            with suppress(BrokenPipeError, ValueError):  # the pipe is closed at the end
                while True:
                    sent.append(process.stdin.write(content))

        threading.Thread(target=send_forever, daemon=True).start()
        wait_until(lambda: 100 * len(sent) >= pipes.MAX_BUFFERED_ROWS)
        time.sleep(3)
        process.kill()
    assert 100 * len(sent) <= pipes.MAX_BUFFERED_ROWS + 100


def test_metrics_are_served_on_loopback(clean, camera):
    port = find_free_port()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape_metrics():
        with opener.open(f"http://127.0.0.1:{port}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {sample.name: sample.value for family in families for sample in family.samples}

    with start("--delay", 16, "--metrics-port", port) as process:
        process.stdin.write(camera.take(clean[:40]).tobytes())
        process.stdin.flush()
        process.stdout.read(40 * ROW_BYTES)
        wait_until(lambda: scrape_metrics()["fidnet_rows_written_total"] == 40)
        metrics, connections = scrape_metrics(), psutil.Process(process.pid).net_connections()
        with start("--metrics-port", port) as second:
            assert b"cannot serve metrics" in second.communicate()[1]
        process.communicate()
    assert {item.laddr.ip for item in connections if item.status == "LISTEN"} == {"127.0.0.1"}
    assert (metrics["fidnet_backlog_rows"], metrics["fidnet_row_latency_seconds_count"]) == (0, 40)
    assert metrics["fidnet_dead_pixels"] > 0
    assert 10 < metrics["fidnet_median_noise"] < 40


@pytest.mark.parametrize(("layout", "lost_count"), [("hwb", 10), ("hwb", 80), ("hbw", 10)])
def test_lost_samples_fail_the_run(clean, camera, tmp_path, layout, lost_count):
    axes = ["hwb".index(axis) for axis in layout]
    np.save(tmp_path / "dark.npy", camera.capture_references()["dark"].transpose(axes))
    samples, first = camera.take(clean).transpose(axes).ravel(), 50 * 64 * 40 + 700
    content = np.delete(np.r_[samples, samples[:lost_count]], np.s_[first : first + lost_count])
    with start(
        "--json", "--delay", 16, "--layout", layout, "--dark", tmp_path / "dark.npy"
    ) as process:
        written, stderr = process.communicate(content.tobytes())
    total = parse_events(stderr)[-1]
    assert process.returncode == 1
    assert "has lost samples" in total["error"]
    assert 50 < total["rows_out"] == len(written) / ROW_BYTES < 60


def test_a_change_of_material_is_no_loss_of_samples():
    rng, bands = np.random.default_rng(0), np.arange(31)
    peaks = [np.exp(-0.5 * ((bands - center) / 2.5) ** 2) for center in (9, 15, 21)]
    ramps = [1 / (1 + np.exp(sign * (bands - edge))) for sign in (1, -1) for edge in (10, 20)]
    for first, second in itertools.permutations(peaks + ramps, 2):
        rows = rng.normal(np.repeat([first, second], 20, axis=0)[:, None], 0.01, (40, 64, 31))
        detector = SpectrumShiftDetector()
        assert not any(detector.detect_shift(row) for row in rows)


def test_a_camera_file_gives_the_frame_size(clean, camera, tmp_path):
    np.save(tmp_path / "raw.npy", raw := camera.take(clean[:60]))
    fit_camera([tmp_path / "raw.npy"], tmp_path / "camera.npz")
    raw[20:] = raw[20]
    options = ["--dtype", "uint16", "--delay", "16", "--json", "--camera", tmp_path / "camera.npz"]
    command = [sys.executable, "-c", "from fidnet_runtime.cli import main; main()", "stream"]
    process = subprocess.run([*command, *options], input=raw.tobytes(), capture_output=True)
    assert len(process.stdout) == 4 * raw.size
    assert [event["event"] for event in parse_events(process.stderr)].count("frozen") == 1
