"""Cropping the air around the body in a CT."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

Box = tuple[slice, slice]

# Between air and fat.
_BODY_THRESHOLD_HU = -500
# A window that starts above this value maps fat to 0, as it does air.
_MAX_FAT_HU = -50
_TISSUE_MARGIN_FRACTION = 0.03
# Restores the sample that erosion removes, and the pixels up to the next sample.
_EROSION_MARGIN = 2
# Thicker than skin and subcutaneous vessels.
_MIN_NODULE_MM = 4.0


def find_crop_box(
    voxels: np.ndarray, sample: np.ndarray, stride: int, window_low: float, pixel_mm: Sequence[float]
) -> Box:
    """Return the rows and columns that contain the body.

    If the window hides fat, subcutaneous fat looks like air to the network. It is then cropped too, unless it contains
    a nodule.

    Args:
        voxels: (slices, C, H, W), in Hounsfield units.
        sample: some of those slices, with every `stride`-th row and column.
        stride: converts the indices of `sample` to those of `voxels`.
        window_low: the lower end of the window.
        pixel_mm: the spacing of rows and columns.
    """
    margin = _EROSION_MARGIN + round(_TISSUE_MARGIN_FRACTION * max(sample.shape[2:]))
    if (tissue_box := _find_box_above(sample, window_low, margin, stride)) is None:
        return slice(None), slice(None)
    # In a scan that was clipped to a window, air has the minimum value.
    body_threshold = max(_BODY_THRESHOLD_HU, float(np.nanmin(sample)))
    body_box = _find_box_above(sample, body_threshold, _EROSION_MARGIN, stride) or tissue_box
    rows, columns = (
        slice(min(tissue.start, body.start), max(tissue.stop, body.stop))
        for tissue, body in zip(tissue_box, body_box, strict=True)
    )
    if window_low <= _MAX_FAT_HU or _contains_outer_nodule(voxels, (rows, columns), tissue_box, window_low, pixel_mm):
        return rows, columns
    return tissue_box


def _find_box_above(sample: np.ndarray, threshold: float, margin: int, stride: int) -> Box | None:
    # Erosion removes the scanner table, which is a thin shell.
    eroded_mask = ndimage.minimum_filter((sample > threshold).any(1), size=(1, 3, 3)).any(0)
    if not len(indices := np.argwhere(eroded_mask)):
        return None
    top, left = np.maximum(indices.min(0) - margin, 0) * stride
    bottom, right = (indices.max(0) + 1 + margin) * stride
    return slice(top, bottom), slice(left, right)


def _contains_outer_nodule(
    voxels: np.ndarray, outer_box: Box, inner_box: Box, threshold: float, pixel_mm: Sequence[float]
) -> bool:
    """Return whether `outer_box` has a nodule above `threshold` that extends past `inner_box`."""
    size = [max(int(_MIN_NODULE_MM / spacing), 2) for spacing in pixel_mm]
    for axis, (outer, inner) in enumerate(zip(outer_box, inner_box, strict=True)):
        overlap = size[axis] - 1
        for strip in (slice(outer.start, inner.start + overlap), slice(inner.stop - overlap, outer.stop)):
            box = (strip, outer_box[1]) if axis == 0 else (outer_box[0], strip)
            is_tissue = (voxels[(..., *box)] > threshold).any(1)
            if (
                strip.stop - strip.start > overlap
                and ndimage.minimum_filter(is_tissue, (1, *size), mode="constant").any()
            ):
                return True
    return False
