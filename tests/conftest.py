import keras
import pytest

from tests.paths import require_path
from tests.utils import enable_x64


@pytest.fixture(autouse=True)
def set_random_seed():
    keras.utils.set_random_seed(0)


@pytest.fixture(params=["kernel", "compiled", "portable"])
def execution_path(request):
    """Sends inputs of any size down one path, and fails unless that path ran."""
    with require_path(request.param):
        yield request.param


@pytest.fixture
def float64():
    with enable_x64():
        yield "float64"
