"""The copy of Synapse that TransUNet's authors prepared: `train_npz` slices and `test_vol_h5` volumes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hbformer_components.errors import InputError, wrap_read_errors
from hbformer_components.io import IMAGE_2D_AFFINE, Scan

SUFFIXES = (".npz", ".h5")
WINDOW_HU = (-125, 275)
STRUCTURE_NAMES = ("aorta", "gallbladder", "left kidney", "right kidney", "liver", "pancreas", "spleen", "stomach")
VALUE_NAMES = dict(enumerate(STRUCTURE_NAMES, 1))

_INTENSITY_TOLERANCE = 0.01
# The orientation of TransUNet's original files, which were written from nibabel's arrays of BTCV.
_DEFAULT_AFFINE = np.array([[0.0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def read_pair(paths: Sequence[Path]) -> tuple[Scan, np.ndarray]:
    """Read the files of one case as a scan in Hounsfield units and its mask, (1, X, Y, Z)."""
    images, masks = zip(*map(_read_arrays, paths), strict=True)
    image = np.concatenate(images).T[None]
    mask = np.concatenate(masks).T[None]
    return Scan(image, _infer_affine(mask[0]), has_spacing=False, modality="CT", units="HU"), mask


def _read_arrays(path: Path) -> tuple[np.ndarray, np.ndarray]:
    import h5py

    with wrap_read_errors(path), np.load(path) if path.suffix == ".npz" else h5py.File(path) as file:
        image, mask = (np.array(file[key], ndmin=3) for key in ("image", "label"))
        is_normalized = image.min() >= -_INTENSITY_TOLERANCE and image.max() <= 1 + _INTENSITY_TOLERANCE
        if image.shape != mask.shape or not is_normalized:
            raise InputError("expected TransUNet's format: an image scaled to 0–1, and a label of the same shape")
    low, high = WINDOW_HU
    return np.rint(low + image * (high - low)).astype(np.int16), mask.astype(np.uint8)


def _infer_affine(mask: np.ndarray) -> np.ndarray:
    """Infer the in-plane orientation from organ centroids. The files have no header, and copies are rotated."""

    def compute_centroid(*names: str) -> np.ndarray | None:
        indices = np.argwhere(np.isin(mask[::2, ::2], [STRUCTURE_NAMES.index(name) + 1 for name in names]))
        return indices[:, :2].mean(0) if len(indices) else None

    liver = compute_centroid("liver")
    spleen = compute_centroid("spleen")
    posterior = compute_centroid("left kidney", "right kidney")
    anterior = compute_centroid("gallbladder", "pancreas", "stomach")
    if liver is None or spleen is None or posterior is None or anterior is None:
        return _DEFAULT_AFFINE.copy()
    lateral_axis = int(np.abs(spleen - liver).argmax())
    sagittal_axis = 1 - lateral_axis
    index_to_lps = np.diag([0.0, 0.0, 1.0, 1.0])
    index_to_lps[0, lateral_axis] = np.copysign(1, (spleen - liver)[lateral_axis])
    index_to_lps[1, sagittal_axis] = np.copysign(1, (posterior - anterior)[sagittal_axis])
    return IMAGE_2D_AFFINE @ index_to_lps
