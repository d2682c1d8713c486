"""Whatever cannot be done, or kept, is refused or named."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from fidnet_runtime import InputError, read_cube
from fidnet_runtime.core.atomic import lock_output
from tests.files.scenes import NOISY, WAVELENGTHS, read_denoised_cube
from tests.support import assert_input_error, run_fidnet, save_envi


def test_a_thumbnail_is_never_selected_as_the_cube(denoise):
    with h5py.File("in.h5", "w") as file:
        file["movie"], file["Preview/Image"] = np.stack([NOISY, NOISY]), NOISY[..., :3]
    with pytest.raises(InputError, match="three axes"):
        denoise("in.h5", "out.h5")


def test_every_name_of_the_cube_holds_the_result(denoise):
    with h5py.File("in.h5", "w") as file:
        file["first"] = (NOISY * 10000).astype("u2")
        file["second"], file["third"] = file["first"], h5py.SoftLink("/first")
    denoise("in.h5", "out.h5", dtype="f4")
    for name in ("first", "second", "third"):
        assert read_denoised_cube("out.h5", 10000, variable=name).values.dtype == np.float32


def test_external_data_is_neither_copied_nor_read_as_zeros(add_one):
    Path("notes.txt").write_text("private")
    with h5py.File("part.h5", "w") as file:
        file["rows"] = NOISY
    with h5py.File("in.h5", "w") as file:
        layout = h5py.VirtualLayout(NOISY.shape, "f4")
        layout[:] = h5py.VirtualSource("part.h5", "rows", NOISY.shape)
        file.create_virtual_dataset("cube", layout)
        file.create_dataset("notes", (7,), "u1", external=[("notes.txt", 0, 7)])
    with h5py.File("link.h5", "w") as file:
        file["cube"] = h5py.ExternalLink("part.h5", "rows")
    assert add_one("in.h5", "out.npz").left_out == ["notes"]
    assert b"private" not in Path("out.npz").read_bytes()
    with pytest.raises(InputError, match="also an input"):
        add_one("in.h5", "part.h5", overwrite=True)
    with pytest.raises(InputError, match=r"denoise part\.h5 itself"):
        add_one("link.h5", "out.h5")
    Path("part.h5").unlink()
    with pytest.raises(InputError, match=r"part\.h5, which is missing"):
        add_one("in.h5", "out.h5")


def test_the_summary_names_what_the_output_cannot_hold(in_tmp_path):
    np.savez("in.npz", cube=NOISY, wavelength=WAVELENGTHS, labels=np.ones((32, 40)))
    printed = run_fidnet("denoise", "in.npz", "out.npy").stdout
    assert "Left out: the wavelengths; the other arrays (labels)\n" in printed
    assert "Left out" not in run_fidnet("denoise", "in.npz", "out.h5").stdout


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("fwhm = {5, 5\nbbl = {1, 0}\n", "'fwhm' has no closing brace"),
        ("description = {a cube\nwavelength = {1, 2}\n", "'description' has no closing brace"),
        ("file type = ENVI Spectral Library\n", "spectral library"),
        ("data ignore value = 3\n", "only no-data samples"),
    ],
)
def test_headers_that_would_mislead_are_rejected(in_tmp_path, more, words):
    save_envi("in.img", np.full((4, 5, 2), 3, "u2"), more=more)
    assert_input_error(run_fidnet("denoise", "in.hdr", "out.hdr"), words)
    assert len(list(Path().iterdir())) == 2


def test_limits_are_checked_before_any_work(in_tmp_path):
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("cube", (10**9, 1000, 200), "f4", chunks=(8, 64, 50))
    np.save("deep.npy", np.zeros((1, 1, 200_000), "u1"))
    assert_input_error(run_fidnet("denoise", "huge.h5", "out.npy"), "GB free")
    assert_input_error(run_fidnet("info", "deep.npy"), "the limit is 4,096")
    arguments = ("--variable", "a", "--variable", "b")
    assert_input_error(run_fidnet("denoise", "huge.h5", "out.npy", *arguments), "give it once")


def test_a_second_run_for_one_output_is_rejected(in_tmp_path):
    np.save("in.npy", NOISY)
    with lock_output(Path("out.npy")):
        assert_input_error(run_fidnet("denoise", "in.npy", "out.npy"), "another run")
    assert run_fidnet("denoise", "in.npy", "out.npy").exit_code == 0


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".mat", ".h5", ".tif", ".img"])
def test_a_batch_skips_only_what_it_made_from_this_input_with_these_options(add_one, suffix):
    def run_batch(*arguments):
        return run_fidnet(
            "denoise", f"in{suffix}", "--out-dir", "out", *arguments
        ).stdout.splitlines()[-1]

    np.save("first.npy", NOISY[:9, :9])
    add_one("first.npy", f"in{suffix}")
    assert [run_batch(), run_batch()] == [
        "1 written, 0 skipped, 0 failed",
        "0 written, 1 skipped, 0 failed",
    ]
    assert read_cube(f"out/in{suffix}").values.shape == (9, 9, 24)
    assert run_batch("--keep-noise", 0.5).endswith("1 failed")
    np.save("first.npy", NOISY[9:18, :9])
    add_one("first.npy", f"in{suffix}", overwrite=True)
    assert run_batch().endswith("1 failed")
    shutil.copyfile("/dev/null", f"out/in{suffix}")
    assert run_batch().endswith("1 failed")
    assert run_batch("--overwrite").startswith("1 written")
