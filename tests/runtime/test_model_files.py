"""What users give as a model: checkpoints, and ONNX files with external weights."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from fidnet.checkpoint import DEFAULT_CHECKPOINT
from fidnet_runtime import Denoiser, ModelError
from fidnet_runtime.model.file import DEFAULT_MODEL
from tests.support import add_white_noise, generate_landscape

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def external_model():
    Path("models").mkdir()
    path = Path("models/model.onnx")
    onnx.save(onnx.load(DEFAULT_MODEL), path, save_as_external_data=True, location="weights")
    return path


@pytest.mark.parametrize("name", ["best.pt", "model.PTH", "model.pth.tar", "model.safetensors"])
def test_a_checkpoint_names_the_command_that_converts_it(name):
    shutil.copy(DEFAULT_CHECKPOINT, name)
    with pytest.raises(ModelError, match=f"fidnet-export --ckpt {name}"):
        Denoiser(name)


def test_external_weights_give_the_same_result(default, external_model):
    noisy = add_white_noise(generate_landscape(32, 32, 8), 0.05)
    np.testing.assert_array_equal(Denoiser(external_model)(noisy), default(noisy))


def test_missing_or_truncated_external_weights_are_named(external_model):
    Path("models/weights").write_bytes(bytes(100))
    with pytest.raises(ModelError, match="weights is cut off"):
        Denoiser(external_model)
    Path("models/weights").unlink()
    with pytest.raises(ModelError, match="no file in models"):
        Denoiser(external_model)


def test_external_weights_outside_the_directory_are_refused(external_model):
    shutil.move("models/weights", "weights")
    model = onnx.load(external_model, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = "../weights" if entry.key == "location" else entry.value
    external_model.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="no file in models"):
        Denoiser(external_model)
