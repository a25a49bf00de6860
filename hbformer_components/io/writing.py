"""Writing masks and maps on the grid of their scan. Each file is written atomically."""

from pathlib import Path

import numpy as np

from hbformer_components.files import write_atomically
from hbformer_components.io.images_2d import write_png
from hbformer_components.io.nifti import write_nifti
from hbformer_components.io.scan import Scan
from hbformer_components.io.source import split_file_name


def write_mask(mask: np.ndarray, scan: Scan, path: Path) -> None:
    """Write `mask`, uint8 ids shaped (X, Y, Z) with any strides, as `.nii.gz`, `.nii` or `.png`."""
    check_mask(mask, scan)
    if path.suffix.lower() == ".png":
        with write_atomically(path) as partial_path:
            write_png(mask, scan, partial_path)
    else:
        write_volume(mask[None], scan, path)


def write_volume(voxels: np.ndarray, scan: Scan, path: Path, scale: float = 1.0) -> None:
    """Write `voxels`, shaped (C, X, Y, Z), as NIfTI in their own dtype. Channels are the fourth axis.

    Args:
        scale: the header's `scl_slope`, such as 1 / 255 for probabilities stored as uint8.
    """
    if split_file_name(path.name)[1] != "nifti":
        raise ValueError(f"Expected a name that ends in .nii.gz or .nii, but got {path.name}.")
    if voxels.shape[1:] != scan.voxels.shape[1:]:
        raise ValueError(f"Expected channels on the scan's grid {scan.voxels.shape[1:]}, but got {voxels.shape}.")
    with write_atomically(path) as partial_path:
        write_nifti(voxels, scan, partial_path, slope=scale)


def check_mask(mask: np.ndarray, scan: Scan) -> None:
    """Raise `ValueError` unless `mask` is uint8 and has the spatial shape of `scan`."""
    if mask.dtype != np.uint8 or mask.shape != scan.voxels.shape[1:]:
        raise ValueError(f"Expected a uint8 mask of shape {scan.voxels.shape[1:]}, but got {mask.dtype} {mask.shape}.")
