from pathlib import Path

import pytest
import torch

from fidnet import FIDNet, NetworkConfig, load_checkpoint, save_checkpoint
from fidnet_runtime import ModelError

CONFIG = NetworkConfig(4, 2, "baseline+f", training_tile=32)


@pytest.fixture
def path(tmp_path):
    save_checkpoint(FIDNet(CONFIG), tmp_path / "best.pt")
    return tmp_path / "best.pt"


def test_round_trip_keeps_config_and_weights(tmp_path):
    network = FIDNet(CONFIG)
    save_checkpoint(network, tmp_path / "best.pt")
    loaded = load_checkpoint(str(tmp_path / "best.pt"))
    assert loaded.config == CONFIG
    assert not loaded.training
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), rtol=0, atol=0)


def test_pickled_objects_are_never_instantiated(tmp_path):
    class FileCreatingPayload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"weights": FileCreatingPayload()}, tmp_path / "objects.pt")
    with pytest.raises(ModelError, match="unsafe"):
        load_checkpoint(tmp_path / "objects.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept", [0, 10, 5000])
def test_truncated_checkpoint_raises_model_error(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match="cut off"):
        load_checkpoint(path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda saved: saved.update(fidnet_format_version=99), "upgrade"),
        (lambda saved: saved.clear(), "not a FIDNet checkpoint"),
        (lambda saved: saved["config"].update(height=3), "config"),
        (lambda saved: saved["weights"].pop("stem.bias"), "'stem.bias' is missing"),
        (lambda saved: saved["weights"].update(extra=torch.ones(1)), "'extra' is not part"),
        (lambda saved: saved["weights"].update({"stem.bias": torch.ones(9)}), "shape"),
        (lambda saved: saved["weights"]["stem.bias"].fill_(torch.nan), "not finite"),
    ],
)
def test_wrong_contents_are_named(path, damage, cause):
    saved = torch.load(path)
    damage(saved)
    torch.save(saved, path)
    with pytest.raises(ModelError, match=cause):
        load_checkpoint(path)
