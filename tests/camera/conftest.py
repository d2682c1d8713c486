import pytest

from simulated_camera import SimulatedCamera
from tests.support import generate_landscape


@pytest.fixture(scope="package")
def clean():
    return generate_landscape(160, 64, 40)


@pytest.fixture
def camera():
    return SimulatedCamera(64, 40, 1500)
