from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from scipy.io import loadmat, savemat

from fidnet_runtime import Denoiser, InputError
from fidnet_runtime.cli import main
from tests.support import add_white_noise, assert_input_error, generate_scene, run_fidnet

COUNTS = (add_white_noise(generate_scene(13, 22, 6), 0.02) * 4000 + 500).astype(np.uint16)


@pytest.fixture
def denoise(exports, in_tmp_path):
    np.save("in.npy", COUNTS)

    def run(*arguments, model=exports["fp16"].path):
        return CliRunner().invoke(main, ["denoise", *arguments, "--model", str(model)])

    return run


def test_mat_to_mat_gives_the_apis_result_in_the_files_type(denoise, exports):
    savemat("noisy.mat", {"scene": COUNTS, "nm": [[400.0]]})
    result, denoiser = denoise("noisy.mat", "clean.mat"), Denoiser(exports["fp16"].path)
    assert "13 rows x 22 columns x 6 bands" in result.output
    assert denoiser.backend.description in result.output
    written = loadmat("clean.mat")
    assert (written["scene"].dtype, written["nm"]) == (np.uint16, 400)
    np.testing.assert_allclose(written["scene"], denoiser(COUNTS), atol=0.51)


def test_options_reach_the_denoiser(denoise, exports):
    cube = (COUNTS / np.float32(4000)).transpose(2, 0, 1)
    np.save("bands.npy", cube)
    options = "--layout bhw --plain --tile 12 --overlap 2 --backend onnxruntime"
    assert denoise("bands.npy", "out.npy", *options.split()).exit_code == 0
    denoiser = Denoiser(exports["fp16"].path, backend="onnxruntime", tile=12, overlap=2, plain=True)
    np.testing.assert_allclose(np.load("out.npy"), denoiser(cube, layout="bhw"), atol=1e-6)


def test_overwriting_needs_the_flag_and_excludes_the_input(denoise):
    Path("out.npy").write_bytes(b"precious")
    Path("link.npy").symlink_to("in.npy")
    assert_input_error(denoise("in.npy", "out.npy"), "--overwrite")
    assert_input_error(denoise("in.npy", "link.npy", "--overwrite"), "also an input")
    assert Path("out.npy").read_bytes() == b"precious"
    assert denoise("in.npy", "out.npy", "--overwrite").exit_code == 0
    assert np.load("out.npy").shape == COUNTS.shape


def test_invalid_cubes_and_options_print_one_error_line_and_write_no_file(denoise):
    np.save("four.npy", np.ones((2, 4, 4, 3)))
    np.save("objects.npy", np.array([{}]))
    assert_input_error(denoise("four.npy", "out.npy"), "(2, 4, 4, 3)", "one cube at a time")
    assert_input_error(denoise("objects.npy", "out.npy"), "objects")
    assert_input_error(denoise("absent.npy", "out.npy"), "no file")
    assert_input_error(denoise("in.npy", "out.txt"), ".npy")
    assert_input_error(denoise("in.npy", "absent/out.npy"), "does not exist")
    assert_input_error(denoise("in.npy", "out.npy", "--tile", "30"), "multiple of 4")
    assert_input_error(denoise("in.npy", "out.npy", "--layout", "xyz"), "hwb")
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize("kept", [0, 1, 1000, 500_000, -20_000, -1])
def test_truncated_model_prints_one_error_line_and_writes_no_file(denoise, exports, kept):
    Path("cut.onnx").write_bytes(exports["fp16"].path.read_bytes()[:kept])
    assert_input_error(denoise("in.npy", "out.npy", model="cut.onnx"), "cut.onnx", "fidnet-export")
    assert not Path("out.npy").exists()


def test_other_files_are_rejected_as_models(denoise, exports):
    checkpoint = exports["fp16"].path.with_suffix(".pt")
    assert_input_error(denoise("in.npy", "out.npy", model=checkpoint), "fidnet-export")
    model = onnx.load(exports["fp16"].path)
    for metadata, remedy in (({}, "fidnet-export"), ({"fidnet.format_version": "99"}, "upgrade")):
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, "other.onnx")
        assert_input_error(denoise("in.npy", "out.npy", model="other.onnx"), remedy)


def test_an_error_names_the_flag_in_a_command_and_the_argument_in_python(in_tmp_path):
    np.save("in.npy", np.ones((8, 8, 3)))
    assert_input_error(
        run_fidnet("denoise", "in.npy", "out.npy", "--keep-noise", 2), "--keep-noise must"
    )
    assert_input_error(
        run_fidnet("denoise", "in.npy", "out.npy", "--variable", "a"), "drop --variable"
    )
    with pytest.raises(InputError, match="`keep_noise` must be from 0 to 1, got 2"):
        Denoiser(keep_noise=2)
