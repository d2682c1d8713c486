from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from hypothesis import settings

import fidnet
from fidnet_export.command import main as export_command
from fidnet_runtime import Denoiser
from fidnet_runtime.backends.gpu import has_gpu
from tests.support import SHARED, get_shared_file

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
HAS_REAL_GPU = has_gpu()  # before any test installs the fake


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_REAL_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def released():
    return fidnet.load_checkpoint(get_shared_file("reference/fidnet.pth"))


@pytest.fixture(scope="session")
def network():
    """The released weights where they are at hand, and random ones of their shape elsewhere."""
    if (SHARED / "reference/fidnet.pth").exists():
        return fidnet.load_checkpoint(SHARED / "reference/fidnet.pth")
    torch.manual_seed(0)
    return fidnet.FIDNet().eval()


@pytest.fixture(scope="session")
def exports(network, tmp_path_factory):
    """Both precisions, made once by the real command: tracing is slow."""
    directory = tmp_path_factory.mktemp("models")
    fidnet.save_checkpoint(network, directory / "best.pt")
    models = {}
    for precision, options, name in (
        ("fp16", ["--fp16"], "best.onnx"),
        ("fp32", ["-o", str(directory / "full.onnx")], "full.onnx"),
    ):
        result = CliRunner().invoke(
            export_command, ["--ckpt", str(directory / "best.pt"), *options]
        )
        assert result.exit_code == 0, result.output
        models[precision] = SimpleNamespace(path=directory / name, printed=result.output)
    return models


@pytest.fixture(scope="session")
def run_pytorch(network):
    def run_network(tile):
        with torch.inference_mode():
            return network(torch.from_numpy(tile)[None])[0].numpy()

    return run_network


@pytest.fixture(scope="session")
def default():
    return Denoiser()


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
