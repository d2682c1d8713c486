import pytest

from fidnet_runtime import Denoiser, denoise_file
from tests.support import FunctionBackend


@pytest.fixture
def add_one(in_tmp_path):
    """Runs the file job with a stand-in that adds 1, so that every result is known exactly."""
    denoiser = Denoiser(FunctionBackend(lambda tile: tile + 1), plain=True, tile=512)
    return lambda source, target, **options: denoise_file(source, target, denoiser, **options)


@pytest.fixture
def denoise(in_tmp_path, default):
    """Runs the file job with the default pipeline."""
    return lambda source, target, **options: denoise_file(source, target, default, **options)
