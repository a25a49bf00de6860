import pytest

from hbformer_components.morphology import voxels


@pytest.fixture(autouse=True)
def _use_small_slabs(monkeypatch):
    """Make small masks span several slabs, as real ones do."""
    monkeypatch.setattr(voxels, "_SLAB_VOXELS", 1000)
