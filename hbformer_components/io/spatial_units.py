"""The length unit of a header's spacing."""

from collections.abc import Sequence

import numpy as np

from hbformer_components.errors import InputError
from hbformer_components.io.geometry import compute_voxel_spacing_mm

MISSING_SPACING_NOTE = "the header has no spacing, so measurements are in voxels"
MISSING_ORIENTATION_NOTE = "the header has no orientation, so left and right may be swapped"

# The largest spacing and extent of a patient's scan in metres.
_MAX_SPACING_M = 0.02
_MAX_EXTENT_M = 2.5


def check_spacing_is_millimetres(affine: np.ndarray, shape: Sequence[int]) -> None:
    """Check that the spacing of a header that states no unit can be taken as millimetres.

    Raises:
        InputError: if it fits a scan in metres. A microscopic volume in millimetres has the same numbers.
    """
    sizes = np.array(shape[:3])
    spacing = compute_voxel_spacing_mm(affine)[sizes > 1]
    if spacing.size and spacing.max() <= _MAX_SPACING_M and (spacing * sizes[sizes > 1]).max() <= _MAX_EXTENT_M:
        raise InputError(
            f"the spacing of {spacing.min():.3g} has no unit and may be in metres. "
            "State the unit in the header: xyzt_units in NIfTI, or `space units` in NRRD."
        )
