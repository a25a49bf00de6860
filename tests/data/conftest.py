import numpy as np
import pytest

from tests.phantoms import save_nifti


@pytest.fixture
def write_cases(tmp_path):
    """Return a function that writes an image and a mask for each name, and returns the dataset's directory.

    Each image has its own random voxels, which `seeds` determine.
    """

    def write(names, image="images/{}.nii", mask="labels/{}.nii", directory="data", seeds=None):
        for name, seed in zip(names, seeds or range(len(names)), strict=True):
            voxels = np.random.default_rng(seed).integers(-1000, 1000, (4, 3, 2), np.int16)
            save_nifti(tmp_path / directory / image.format(name), voxels)
            save_nifti(tmp_path / directory / mask.format(name), (voxels > 0).astype(np.uint8))
        return tmp_path / directory

    return write
