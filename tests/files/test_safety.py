"""Interruptions, full disks and memory."""

import errno
import itertools
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from fidnet_runtime import denoise_file
from fidnet_runtime.io import source
from fidnet_runtime.report import page
from fidnet_runtime.tiling import windows
from tests.support import generate_counts, save_envi

resource = pytest.importorskip("resource")

# The signal comes as the last rows are stored, when most of the output has been written.
SIGNALLED = """
import os, signal, sys
from fidnet_runtime.cli import main
from fidnet_runtime.jobs import denoise as job

def write_then_signal(target, blocks, outputs, write=job.write_cube):
    def signalled():
        yield from blocks
        os.kill(os.getpid(), int(sys.argv[1]))
    write(target, signalled(), outputs)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
job.write_cube = write_then_signal
main(["denoise", "in.img", "out.img", "--overwrite", "--backend", "onnxruntime"])
"""


def list_names():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_the_earlier_output(add_one, number):
    save_envi("in.img", generate_counts())
    earlier = [path.read_bytes() for path in add_one("in.img", "out.img").files]
    result = subprocess.run(
        [sys.executable, "-c", SIGNALLED, str(int(number))], capture_output=True
    )
    assert result.returncode != 0
    assert b"Traceback" not in result.stderr
    assert [Path(name).read_bytes() for name in ("out.img", "out.hdr")] == earlier
    if number == signal.SIGKILL:  # the next run clears up after it
        add_one("in.img", "out.img", overwrite=True)
    assert list_names() == ["in.hdr", "in.img", "out.hdr", "out.img"]


@pytest.mark.parametrize("suffix", [".img", ".npy", ".npz", ".mat", ".tif", ".h5"])
@pytest.mark.parametrize("size_limit", [5000, 79_000])
def test_a_full_disk_leaves_nothing(add_one, suffix, size_limit):
    np.save("in.npy", generate_counts(50, 40, 20))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
    try:
        with pytest.raises(OSError, match=r"out\..* could not be written"):
            add_one("in.npy", f"out{suffix}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list_names() == ["in.npy"]


@pytest.mark.parametrize("suffix", [".bsq", ".tif", ".h5", ".npz"])
def test_memory_does_not_grow_with_the_rows(add_one, monkeypatch, suffix):
    """spectralpython/spectral #105."""
    monkeypatch.setattr(source, "BLOCK_SAMPLES", 100_000)
    monkeypatch.setattr(windows, "_SECTION_SAMPLE_COUNT", 100_000)
    peaks = []
    for rows in (1200, 12_000):
        np.save("in.npy", np.ones((rows, 64, 7), np.float32))
        add_one("in.npy", f"{rows}{suffix}")
        tracemalloc.start()
        add_one(f"{rows}{suffix}", f"out{rows}{suffix}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 5e6


COMPANIONS = {"uncertainty": "errors.hdr", "quality_mask": "mask.tif", "report": "page.html"}


def test_a_failure_in_a_companion_file_leaves_no_output(default, in_tmp_path, monkeypatch):
    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    np.save("in.npy", generate_counts(30, 20, 8))
    monkeypatch.setattr(page, "write_report", fail_to_write)
    with pytest.raises(OSError, match="No space"):
        denoise_file("in.npy", "out.npy", default, **COMPANIONS)
    assert list_names() == ["in.npy"]


@pytest.mark.parametrize("rename_count", range(5))
def test_a_signal_between_renames_leaves_all_outputs(
    default, in_tmp_path, monkeypatch, rename_count
):
    counts, rename = itertools.count(), Path.replace

    def rename_then_interrupt(path, target):
        rename(path, target)
        if next(counts) == rename_count:
            raise KeyboardInterrupt

    np.save("in.npy", generate_counts(30, 20, 8))
    monkeypatch.setattr(Path, "replace", rename_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        denoise_file("in.npy", "out.npy", default, **COMPANIONS)
    assert set(list_names()) == {"in.npy", "out.npy", "errors.img", *COMPANIONS.values()}
