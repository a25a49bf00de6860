import pytest

from tests.phantoms import write_dataset
from tests.training import create_quick_bundle


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return create_quick_bundle(tmp_path / "bundle")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), cases=3)
