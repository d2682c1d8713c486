import csv
import json
import math

import numpy as np
import pytest
from click.testing import CliRunner

from fidnet.evaluation.command import main
from fidnet.evaluation.metrics import (
    compute_psnr,
    compute_sam,
    compute_ssim,
    compute_whole_band_ssim,
)
from fidnet.evaluation.published import compare_data
from tests.support import assert_input_error, generate_random_tile, generate_scene


def test_psnr_is_the_mean_over_bands():
    assert compute_psnr(
        np.array([0.1, 0.001])[:, None, None], np.zeros((2, 1, 1))
    ) == pytest.approx(40)


def test_sam_is_in_radians_and_ignores_brightness():
    first, second = np.array([[1.0, 2], [0, 2]])[:, None], np.array([[3.0, 1], [3, 1]])[:, None]
    assert compute_sam(first, second) == pytest.approx(math.pi / 8, abs=1e-3)


def test_whole_band_ssim_has_its_known_value_and_underrates_local_damage():
    clean = np.tile([0.0, 1.0], (1, 32, 1)).repeat(16, axis=2)
    assert compute_whole_band_ssim(clean, clean) == compute_ssim(clean, clean) == pytest.approx(1)
    assert compute_whole_band_ssim(0.25 + clean / 2, clean) == pytest.approx(0.2509 / 0.3134)
    noisy = clean + (generate_random_tile(1, 32, 32) - 0.5) / 3
    assert compute_ssim(noisy, clean) < 0.6 < 0.97 < compute_whole_band_ssim(noisy, clean)


@pytest.fixture
def evaluate(exports):
    def run(*arguments, model=exports["fp32"].path):
        return CliRunner().invoke(main, [*map(str, arguments), "--model", str(model)])

    return run


def test_tables_cover_every_scene_and_the_five_cases(evaluate, cubes):
    table_1, table_2, footnote = evaluate(cubes).stdout.split("\n\n")
    assert "whole-band SSIM" in table_1
    scenes = [line.split()[0] for line in table_1.splitlines() if " denoised " in line]
    assert scenes == [*(f"scene_{n}.npy" for n in range(3)), "mean"]
    cases = [line.split()[0] for line in table_2.splitlines() if " denoised " in line]
    assert cases == ["gaussian", "stripes", "deadlines", "impulse", "mixture"]
    assert ["CAVE", "paper", "37.89"] in [line.split()[:3] for line in table_1.splitlines()]
    assert table_2.splitlines()[-1].split()[:4] == ["mixture", "paper,", "KAIST", "38.84"]
    assert "not comparable" in footnote


def test_only_scenes_of_the_number_and_size_of_a_published_set_are_called_comparable():
    assert "paper's CAVE set" in compare_data(30 * [(31, 512, 512)])
    assert "not comparable" in compare_data(29 * [(31, 512, 512)])


def test_scores_depend_on_the_seed_but_not_on_other_scenes_format_or_engine(
    evaluate, cubes, exports
):
    options = ("--case", "sensor", "--plain")
    together = json.loads(evaluate(cubes, *options, "--json", "--backend", "onnxruntime").stdout)
    checkpoint = exports["fp32"].path.with_name("best.pt")
    alone = evaluate(cubes / "scene_1.npy", *options, "--csv", model=checkpoint).stdout
    row, expected = next(csv.DictReader(alone.splitlines())), together["scores"][1]
    assert float(row["noisy_psnr"]) == expected["noisy"]["psnr"]
    assert float(row["denoised_psnr"]) == pytest.approx(expected["denoised"]["psnr"], abs=0.05)
    reseeded = json.loads(evaluate(cubes, *options, "--json", "--seed", 1).stdout)
    assert reseeded["means"][0]["noisy"] != together["means"][0]["noisy"]


def test_a_name_stays_text_in_csv(evaluate, tmp_path):
    np.save(tmp_path / '=1+1,"é".npy', generate_scene(12, 12, 2))
    [_, row, _] = csv.reader(evaluate(tmp_path, "--case", "gaussian", "--csv").stdout.splitlines())
    assert row[0] == '\'=1+1,"é".npy'


def test_invalid_input_prints_one_error_line(evaluate, tmp_path):
    assert_input_error(evaluate(tmp_path), "no cube")
    with_nodata = generate_scene(12, 12, 2)
    with_nodata[0, 0, 0] = np.nan
    np.save(tmp_path / "holed.npy", with_nodata)
    np.save(tmp_path / "thin.npy", generate_scene(5, 30, 2))
    assert_input_error(evaluate(tmp_path / "holed.npy"), "no-data")
    assert_input_error(evaluate(tmp_path / "thin.npy"), "11 pixels")
    assert_input_error(evaluate(tmp_path / "absent.npy"), "absent.npy")
