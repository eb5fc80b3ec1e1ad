import pytest

from tests.execution.matrix import remove_size_thresholds


@pytest.fixture
def no_size_thresholds(monkeypatch):
    remove_size_thresholds(monkeypatch)
