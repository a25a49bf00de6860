import numpy as np
import pytest

from hbformer_components.io.scan import Scan
from hbformer_components.labels import Labels


@pytest.fixture
def labels():
    return Labels(["liver", "tumour"], lesions=[2], contains={"1": [2]})


@pytest.fixture
def mask():
    """In RAS order: a liver at the patient's right and front, with a large and a small tumour."""
    mask = np.zeros((64, 64, 20), np.uint8)
    mask[34:62, 34:62, 3:17] = 1
    mask[38:48, 38:48, 5:8] = 2
    mask[54:57, 54:57, 13] = 2
    return mask


@pytest.fixture
def scan(mask):
    return Scan(100 * mask.astype(np.int16)[None], np.diag([2.0, 1.0, 4.0, 1.0]))
