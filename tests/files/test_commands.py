"""fidnet denoise with its default model, on one file and on many; and fidnet info."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from fidnet_runtime import engines, survey_file
from tests.support import (
    add_white_noise,
    assert_input_error,
    compute_psnr,
    generate_landscape,
    read_back,
    run_fidnet,
    save_envi,
)

CLEAN = generate_landscape(40, 50, 16) * 4000
NOISY = add_white_noise(CLEAN, 50).astype(np.uint16)
NOISY[:, 7, 3] += 900
WAVELENGTHS = "wavelength = {" + ",".join(map(str, range(400, 560, 10))) + "}\n"

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_denoise_needs_no_options_and_lists_what_it_corrected():
    save_envi("in.img", NOISY)
    assert (
        "Corrected: vertical stripes at column 7 in band 3."
        in run_fidnet("denoise", "in.img", "out.tif").output
    )
    assert compute_psnr(read_back("out.tif"), CLEAN) > compute_psnr(NOISY, CLEAN) + 8
    printed = run_fidnet("denoise", "in.img", "left.npy", "--no-destripe", "--json").output
    assert json.loads(printed)["columns"] == {"3": [7]}
    assert (np.load("left.npy") - CLEAN)[:, 7, 3].mean() == pytest.approx(900, rel=0.05)


def test_a_terminal_gets_a_progress_bar():
    pty = pytest.importorskip("pty")
    np.save("in.npy", NOISY)
    reader, terminal = pty.openpty()
    code = "from fidnet_runtime.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, "denoise", "in.npy", "out.npy"], stderr=terminal)
    assert b"100%" in os.read(reader, 10_000)


def test_info_prints_the_shape_noise_and_bad_bands():
    save_envi("in.img", NOISY, more=WAVELENGTHS + "bbl = {" + "1," * 15 + "0}")
    metadata = json.loads(run_fidnet("info", "in.hdr", "--json").output)
    assert (metadata["shape"], metadata["wavelengths"][1]) == ([40, 50, 16], 410)
    assert (metadata["striped_bands"], metadata["flagged_bands"]) == ([3], [15])
    np.testing.assert_allclose(metadata["noise"][:15], 50, rtol=0.3)
    lines = run_fidnet("info", "in.img").output.splitlines()
    assert "40 rows x 50 columns x 16 bands" in lines[0]
    assert lines[-13].split()[:2] + lines[-13].split()[-1:] == ["3", "430", "striped"]


def test_a_survey_of_several_sections_matches_the_findings_of_denoising(default):
    noisy = add_white_noise(generate_landscape(60, 1500, 16), 0.02).astype("f4")
    noisy[:, 1300, 5] += 0.2
    np.save("in.npy", noisy)
    actual, expected = survey_file("in.npy").findings, default.run(noisy).findings
    assert actual.columns[5, 1300]
    assert np.array_equal(actual.columns, expected.columns)
    np.testing.assert_allclose(actual.noise, expected.noise, rtol=1e-6)


def test_the_report_is_self_contained_and_text_stays_text():
    name = "<img src=x onerror=alert(1)>&.img"
    save_envi(name, NOISY, more=WAVELENGTHS + "wavelength units = <b>\nnote = </table><script>")
    assert run_fidnet("denoise", name, "out.npy", "--report", "out.html").exit_code == 0
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed(Path("out.html").read_text("utf-8"))
    assert name in text
    assert any("</table><script>" in part for part in text)
    tag_names = [tag for tag, _ in tags]
    assert (tag_names.count("script"), tag_names.count("svg")) == (2, 2)
    assert all("class" in actual for tag, actual in tags if tag == "b")
    assert all(actual["src"].startswith("data:image/png") for _, actual in tags if "src" in actual)
    assert_input_error(run_fidnet("denoise", name, "b.npy", "--report", "out.html"), "--overwrite")


@pytest.mark.parametrize("cube", [np.ones((1, 1, 1)), np.full((9, 9, 3), [np.nan, 1, 2])])
def test_even_a_flat_cube_gets_a_report(cube):
    np.save("in.npy", cube)
    assert run_fidnet("denoise", "in.npy", "out.npy", "--report", "out.html").exit_code == 0
    assert not re.search(r"[ >]nan\b", Path("out.html").read_text())


def test_the_command_the_json_and_the_report_open_with_one_verdict():
    noisy = NOISY.copy()
    noisy[np.random.default_rng(0).random(NOISY.shape[:2]) < 0.6, 5] = 0
    np.save("in.npy", noisy)
    printed = run_fidnet("denoise", "in.npy", "a.npy", "--report", "out.html").stdout
    metadata = json.loads(run_fidnet("denoise", "in.npy", "b.npy", "--json").stdout)
    assert next(iter(metadata)) == "verdict"
    assert printed.startswith("\n".join(metadata["verdict"]))
    assert all(sentence in Path("out.html").read_text() for sentence in metadata["verdict"])
    assert re.search(
        r"deviation of [45]\d in .* up to (5|6)\d% in band 5.* noise alone", printed, re.S
    )


def test_a_batch_loads_once_skips_what_is_done_and_survives_a_bad_file(monkeypatch):
    save_envi("a.img", NOISY)
    Path("b.npy").write_bytes(b"damaged")
    np.save("c.npy", NOISY)
    opened, open_backend = [], engines.open_backend
    monkeypatch.setattr(engines, "open_backend", lambda *a: opened.append(1) or open_backend(*a))
    arguments = ("denoise", "a.hdr", "a.img", "b.npy", "c.npy", "--out-dir", "clean")
    result = run_fidnet(*arguments)
    assert (result.exit_code, len(opened)) == (1, 1)
    assert result.output.endswith("2 written, 0 skipped, 1 failed\n")
    np.testing.assert_array_equal(read_back("clean/a.hdr"), np.load("clean/c.npy"))
    shutil.copy("c.npy", "b.npy")
    result = run_fidnet(*arguments)
    assert (result.exit_code, result.output.splitlines()[-1]) == (
        0,
        "1 written, 2 skipped, 0 failed",
    )


def test_a_batch_rejects_names_that_collide():
    assert_input_error(run_fidnet("denoise", "x/a.npy", "y/a.npy", "--out-dir", "z"), "both")
    assert_input_error(run_fidnet("denoise", "a.npy", "--out-dir", "."), "already in")
    assert_input_error(run_fidnet("denoise", "a.npy", "b.npy", "c.npy"), "--out-dir")


@mock.patch.dict(os.environ)  # Dask sets thread limits there, which later tests would inherit
def test_a_cluster_finishes_although_a_worker_is_killed(default):
    distributed = pytest.importorskip("distributed")
    sources = [f"{index}.npy" for index in range(8)]
    for source in sources:
        np.save(source, NOISY)
    killed = []

    def kill_a_busy_worker(client):
        ids, deadline = client.run(os.getpid), time.monotonic() + 60
        while not killed and time.monotonic() < deadline:
            for worker in [worker for worker, tasks in client.processing().items() if tasks][:1]:
                os.kill(ids[worker], signal.SIGKILL)
                killed.append(worker)

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        killer = threading.Thread(target=kill_a_busy_worker, args=[client])
        killer.start()
        result = run_fidnet(
            "denoise", *sources, "--out-dir", "clean", "--scheduler", cluster.scheduler_address
        )
        killer.join()
    assert (result.exit_code, len(killed)) == (0, 1), result.output
    for source in sources:
        np.testing.assert_allclose(np.load(f"clean/{source}"), default(NOISY), atol=0.51)
