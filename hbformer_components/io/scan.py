"""The in-memory representation of an image, independent of its file format."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from hbformer_components.io.geometry import compute_voxel_spacing_mm

# The first axis of a 2D image points right and the second points down, so `view_as_slices` shows it upright.
IMAGE_2D_AFFINE = np.diag([-1.0, -1.0, 1.0, 1.0])

Derivation = Literal["", "projection", "map"]


@dataclass(frozen=True)
class Scan:
    """A volume, or a 2D image stored as a volume of one slice.

    Args:
        voxels: (C, X, Y, Z) in the file's axis order, rescaled, in the narrowest exact dtype. It may have any strides.
        affine: (4, 4), from (X, Y, Z) indices to RAS millimetres.
        has_spacing: False if the file states no physical size, so that `affine` gives directions only.
        is_2d_image: True for PNG, JPEG, TIFF and BMP.
        note: a one-line warning on what the reader assumed or repaired. Usually empty.
        nifti_geometry: the qform, sform and units of a NIfTI input, which are copied to its mask.
        exif_orientation: the EXIF orientation of a 2D image, which is applied on reading and copied to its mask.
        modality: the DICOM code, such as "CT", "MR" or "PT". Empty if the file states none.
        units: "HU" once the voxels are known to be in Hounsfield units, otherwise empty.
        derivation: "projection" for a MIP and the like, "map" for a CT whose values are not attenuation, else empty.
        padding_range: the lowest and highest voxel value that the DICOM header declares as padding, or empty.
    """

    voxels: np.ndarray
    affine: np.ndarray
    has_spacing: bool = True
    is_2d_image: bool = False
    note: str = ""
    nifti_geometry: tuple[float, ...] = ()
    exif_orientation: int = 1
    modality: str = ""
    units: str = ""
    derivation: Derivation = ""
    padding_range: tuple[float, ...] = ()

    @property
    def spacing_mm(self) -> list[float] | None:
        """The voxel spacing along X, Y and Z, or None if the file states none."""
        return compute_voxel_spacing_mm(self.affine).tolist() if self.has_spacing else None
