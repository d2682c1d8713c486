import pytest

from fidnet_runtime import Denoiser
from tests.fake_gpu import install_fake_gpu


@pytest.fixture
def device():
    """The fake GPU. Its engines and their passed self-check are in the session's cache."""
    with install_fake_gpu() as fake_device:
        yield fake_device


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def host():
    return Denoiser(backend="onnxruntime", device="cpu")
