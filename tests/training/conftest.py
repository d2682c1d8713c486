import numpy as np
import pytest

from tests.support import generate_scene


@pytest.fixture(scope="session")
def cubes(tmp_path_factory):
    """A directory of three small scenes, of different sizes and band counts."""
    directory = tmp_path_factory.mktemp("cubes")
    for seed, shape in enumerate([(32, 40, 6), (48, 32, 9), (20, 33, 3)]):
        np.save(
            directory / f"scene_{seed}.npy", (4000 * generate_scene(*shape, seed)).astype(np.uint16)
        )
    return directory
