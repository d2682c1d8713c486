"""Data sets as researchers keep them: benchmark files, several layouts, and extreme samples."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from scipy.io import savemat

from fidnet.data.extremes import find_connected_range
from fidnet.evaluation.command import main as evaluate_command
from fidnet.training.command import main as train_command
from tests.support import add_white_noise, assert_input_error, generate_landscape

pytestmark = pytest.mark.usefixtures("in_tmp_path")

LANDSCAPE = generate_landscape(40, 48, 12)
CLEAN = (LANDSCAPE - LANDSCAPE.min()) / np.ptp(LANDSCAPE)
NOISY, RESULT = add_white_noise(CLEAN, 0.1), add_white_noise(CLEAN, 0.01)


def evaluate(command_line):
    return CliRunner().invoke(evaluate_command, [*command_line.split(), "--json"])


def get_psnr(command_line, role):
    return json.loads(evaluate(command_line).stdout)["means"][0][role]["psnr"]


def pack_data(options=""):
    command_line = f"--data data --out run --pack-only --synthetic-share 0 {options}"
    return CliRunner().invoke(train_command, command_line.split())


def read_packed(name="cube"):
    with h5py.File("run/data.h5") as file:
        return [scene[f"1/{name}"][()] for scene in file.values()]


def write_files(directory, **contents):
    Path(directory).mkdir()
    for name, arrays in contents.items():
        savemat(f"{directory}/{name}.mat", arrays)


def test_each_role_names_its_own_variable():
    write_files("data", scene={"gt": CLEAN, "input": NOISY, "output": RESULT})
    options = "--noisy data --variable gt --noisy-variable input"
    command_line = f"data {options} --denoised data --denoised-variable output"
    assert get_psnr(command_line, "noisy") == pytest.approx(20, abs=0.2)
    assert get_psnr(command_line, "denoised") == pytest.approx(40, abs=0.2)
    assert pack_data(options).exit_code == 0
    assert np.std(read_packed("noisy")[0] - CLEAN.transpose(2, 0, 1)) == pytest.approx(0.1, 0.03)


def test_a_file_with_one_cube_needs_no_variable():
    write_files("data", scene={"gt": CLEAN, "input": NOISY})
    write_files("results", scene={"R_hsi": RESULT})
    psnr = get_psnr("data --denoised results --variable gt", "denoised")
    assert psnr == pytest.approx(40, abs=0.2)


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ("--noisy data", "--noisy-variable"),
        ("--noisy data --noisy-variable counts", "--noisy-variable"),
        ("--denoised data", "--denoised-variable"),
        (
            "--noisy data --noisy-variable input --denoised data --denoised-variable input",
            "--denoised-variable",
        ),
    ],
)
def test_one_cube_in_two_roles_is_refused(options, flag):
    write_files("data", scene={"gt": CLEAN, "input": NOISY, "counts": 4095 * CLEAN})
    assert_input_error(evaluate(f"data --variable gt {options}"), "same cube", flag)
    if "denoised" not in options:
        assert_input_error(pack_data(f"--variable gt {options}"), "same cube", flag)


@pytest.mark.parametrize(("gain", "offset"), [(1 / 4095, 0), (255, 0), (2, -1), (1, 0.3)])
def test_a_result_in_another_unit_is_refused(gain, offset):
    np.save("clean.npy", CLEAN)
    np.save("result.npy", gain * RESULT + offset)
    assert_input_error(evaluate("clean.npy --denoised result.npy"), "another unit")


def test_a_poor_result_in_the_right_unit_is_scored():
    np.save("clean.npy", CLEAN)
    np.save("result.npy", 0.9 * add_white_noise(CLEAN, 0.05))
    assert 20 < get_psnr("clean.npy --denoised result.npy", "denoised") < 26


@pytest.mark.parametrize(
    ("index", "value"), [((4, 5, 6), 65509), ((4, 5), 65535), ((4, 5, 6), -30_000)]
)
def test_extreme_samples_cost_a_pack_no_precision(index, value):
    counts = np.rint(800 + 4000 * generate_landscape(96, 96, 12))
    counts[index] = value
    write_files("data", scene={"img": counts})
    assert "extreme samples" in pack_data().output
    assert len(np.unique(read_packed()[0])) > 1500


def test_a_long_tail_without_gaps_is_not_extreme():
    samples = np.random.default_rng(0).exponential(size=1_000_000)
    assert find_connected_range(samples) == (samples.min(), samples.max())


def test_training_checks_the_axis_order_as_denoising_does():
    texture = np.random.default_rng(1).uniform(0.5, 1, (64, 64, 1))
    write_files(
        "data", scene={"cube": (generate_landscape(64, 64, 31) * texture).transpose(2, 0, 1)}
    )
    assert "--layout bhw" in pack_data().output
    assert pack_data("--layout bhw").exit_code == 0
    assert read_packed()[0].shape == (31, 64, 64)


@pytest.mark.parametrize(("images", "band_counts"), [("bands", [12]), ("cubes", [12] * 3)])
def test_numbered_tiff_files_are_the_bands_of_a_scene_or_a_scene_each(images, band_counts):
    Path("data/scene").mkdir(parents=True)
    bands = CLEAN.transpose(2, 0, 1)
    for index, image in enumerate(bands if images == "bands" else [bands] * 3):
        tifffile.imwrite(f"data/scene/{index}.tif", image, photometric="minisblack")
    pack_data()
    assert [len(cube) for cube in read_packed()] == band_counts
    np.testing.assert_allclose(read_packed()[0] / 2047, bands, atol=1e-3)


def test_an_lmdb_database_is_refused_by_name():
    Path("data").mkdir()
    Path("data/data.mdb").write_bytes(bytes(8192))
    assert_input_error(pack_data(), "LMDB")


def test_standard_layouts_are_packed_with_their_own_bands():
    wavelengths = np.arange(400, 520, 10)
    write_files(
        "data",
        icvl={"rad": 4095 * CLEAN, "rgb": CLEAN[..., :3], "bands": wavelengths},
        arad={"cube": CLEAN, "bands": wavelengths, "norm_factor": 1},
        harvard={"ref": CLEAN, "lbl": np.ones(CLEAN.shape[:2])},
        mst={"img_expand": 65535 * CLEAN},
    )
    pack_data()
    assert [cube.shape for cube in read_packed()] == [(12, 40, 48)] * 4
