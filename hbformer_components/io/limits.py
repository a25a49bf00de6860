"""Limits on inputs. Each is checked against a header or a listing, before any voxel is decoded."""

import math
from collections.abc import Sequence
from zipfile import ZipFile

import numpy as np

from hbformer_components.errors import InputError
from hbformer_components.io.geometry import compute_voxel_spacing_mm

MAX_VOXELS = 2**31
MAX_IMAGE_2D_PIXELS = 80_000_000
MAX_EXTENT_MM = 10_000
MAX_PIXEL_SPACING_MM = 25
# Axes with a spacing above `COARSE_SPACING_MM` are upsampled for a network, so they may not exceed a patient's size.
COARSE_SPACING_MM = 2
MAX_BODY_LENGTH_MM = 3000
MAX_BODY_WIDTH_MM = 1500
MAX_DICOM_HEADER_BYTES = 256 * 2**20
MAX_ARCHIVE_BYTES = 16 * 2**30
MAX_ARCHIVE_FILES = 100_000
MAX_DIRECTORY_FILES = 1_000_000

_MAX_BYTES_PER_PIXEL = 8
# The smallest ratio of a voxel's volume to the product of its spacings. Below it, the axes are coplanar.
_MIN_VOLUME_RATIO = 1e-3


def format_shape(shape: Sequence[int]) -> str:
    """Format `shape` for a message, as in 512×512×80."""
    return "×".join(str(size) for size in shape)


def check_shape(shape: Sequence[int], *, max_voxel_count: int = MAX_VOXELS) -> None:
    """Raise `InputError` if `shape` is empty or has more than `max_voxel_count` voxels."""
    if min(shape, default=0) < 1:
        raise InputError(f"the shape {format_shape(shape)} has no voxels")
    if math.prod(int(size) for size in shape) > max_voxel_count:
        raise InputError(f"the shape {format_shape(shape)} exceeds the limit of {max_voxel_count:,} voxels")


def check_grid(affine: np.ndarray, shape: Sequence[int]) -> None:
    """Raise `InputError` if `affine` is degenerate, or the grid is so large that resampling would exhaust memory."""
    spacing_mm = compute_voxel_spacing_mm(affine)
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine[:3, :3])) <= _MIN_VOLUME_RATIO * spacing_mm.prod():
        raise InputError("the header has no usable spacing and orientation")
    sizes = np.array(shape[:3])
    extents_mm = spacing_mm * sizes
    coarse_extents_mm = sorted(extents_mm[spacing_mm > COARSE_SPACING_MM], reverse=True)
    body_limits = zip(coarse_extents_mm, (MAX_BODY_LENGTH_MM, MAX_BODY_WIDTH_MM), strict=False)
    for extent_mm, limit_mm in [(extents_mm.max(), MAX_EXTENT_MM), *body_limits]:
        if extent_mm > limit_mm:
            raise InputError(
                f"the extent of {extent_mm:,.0f} mm exceeds the limit of {limit_mm:,} mm. Check the header's spacing."
            )
    if np.sum((spacing_mm > MAX_PIXEL_SPACING_MM) & (sizes > 1)) > 1:
        raise InputError(
            f"the pixel spacing of {np.median(spacing_mm):g} mm exceeds the limit of {MAX_PIXEL_SPACING_MM} mm. "
            "Check the header's spacing."
        )


def check_dicom_size(byte_count: int, pixel_count: int) -> None:
    """Raise `InputError` if a DICOM file, which is read into memory whole, is much larger than its pixel data."""
    if byte_count > _MAX_BYTES_PER_PIXEL * pixel_count + MAX_DICOM_HEADER_BYTES:
        raise InputError(
            f"the file has {byte_count / 2**20:,.0f} MiB for {pixel_count:,} pixels, "
            "which exceeds the limit for a DICOM header"
        )


def check_archive(archive: ZipFile) -> None:
    """Raise `InputError` if `archive` is too large. `zipfile` never decompresses a member past its listed size."""
    members = archive.infolist()
    if len(members) > MAX_ARCHIVE_FILES:
        raise InputError(
            f"the zip has {len(members):,} files, which exceeds the limit of {MAX_ARCHIVE_FILES:,}. Extract it first."
        )
    byte_count = sum(member.file_size for member in members)
    if byte_count > MAX_ARCHIVE_BYTES:
        raise InputError(
            f"the uncompressed size of {byte_count / 2**30:,.1f} GiB exceeds the limit of "
            f"{MAX_ARCHIVE_BYTES / 2**30:g} GiB. Extract the zip first."
        )
