from tests.morphology.conftest import _use_small_slabs  # noqa: F401
