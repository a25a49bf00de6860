import gc
import os
from functools import cache
from pathlib import Path

import pytest
import torch

from hbformer_components.bundle import Bundle
from tests.format1.stored import extract_stored_files
from tests.trained import create_trained_copy


def pytest_unconfigure():
    """Commands freeze the garbage collector's objects, which Triton would report as leaks."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path_factory, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("HBFORMER_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Returns a function from a bundle name to a copy with weights. Tests share the copy and must not modify it."""
    parent = tmp_path_factory.mktemp("trained")
    by_full_name = cache(lambda name: create_trained_copy(name, parent))
    return lambda name: by_full_name(Bundle.find(name).name)


@pytest.fixture(scope="session")
def real_data():
    """The directory of real scans, which are not part of the repository."""
    if "HBFORMER_TEST_DATA" not in os.environ:
        pytest.skip("HBFORMER_TEST_DATA is not set")
    return Path(os.environ["HBFORMER_TEST_DATA"])


@pytest.fixture
def format1_root(tmp_path):
    """A directory with the bundles, runs and outputs that format 1 stored."""
    return extract_stored_files(tmp_path / "format1")
