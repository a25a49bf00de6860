"""NIfTI files. nibabel parses and writes the header. The voxels are streamed, so that memory holds one copy."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal import igzip
from nibabel import Nifti1Header, Nifti2Header, aff2axcodes

from hbformer_components.errors import InputError
from hbformer_components.io import limits
from hbformer_components.io.geometry import AFFINE_TOLERANCE_MM, compute_voxel_spacing_mm, remove_shear
from hbformer_components.io.scan import Scan
from hbformer_components.io.spatial_units import (
    MISSING_ORIENTATION_NOTE,
    MISSING_SPACING_NOTE,
    check_spacing_is_millimetres,
)
from hbformer_components.io.values import concatenate_chunks, normalize_volume_shape, rescale_values

_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
_GZIP_MAGIC = b"\x1f\x8b"
_SPATIAL_UNIT_MASK = 0b111
_MM_PER_UNIT_CODE = {1: 1000.0, 2: 1.0, 3: 0.001}
_RELATIVE_SPACING_TOLERANCE = 0.01
_CHUNK_VOXEL_COUNT = 2**19


def read_nifti(file: IO[bytes], channels: int | None) -> Scan:
    """Read a NIfTI-1 or NIfTI-2 file, compressed or not. As in nibabel, the sform takes precedence over the qform."""
    is_compressed = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    file.seek(0)
    with igzip.open(file) if is_compressed else nullcontext(file) as stream:
        header = _read_header(stream)
        # nibabel's validation replaces a pixdim of 0 by 1.
        stored_pixdim = np.abs(header["pixdim"][1:4])
        header.check_fix()
        stream.seek(header.get_data_offset() or header.single_vox_offset)
        shape = normalize_volume_shape(header.get_data_shape(), channels)
        affine = _compute_affine_mm(header)
        limits.check_grid(affine, shape)
        if _get_unit_code(header) not in _MM_PER_UNIT_CODE:
            check_spacing_is_millimetres(affine, shape)
        voxels = concatenate_chunks(_iterate_chunks(stream, header), shape)
        # gzip verifies its checksum only at the end of the stream.
        stream.read(1)
    spacing_note = _describe_unknown_spacing(header, stored_pixdim, shape)
    geometry = np.concatenate([np.ravel(header[name]) for name in _GEOMETRY_FIELDS], dtype=float)
    return Scan(
        np.moveaxis(voxels, 3, 0),
        affine,
        has_spacing=not spacing_note,
        note="; ".join(filter(None, [spacing_note, _describe_uncertain_orientation(header)])),
        nifti_geometry=tuple(geometry.tolist()),
    )


def write_nifti(voxels: np.ndarray, scan: Scan, path: Path, *, slope: float = 1.0) -> None:
    """Write `voxels`, (C, X, Y, Z) with any strides, to a `.nii` or `.nii.gz` file on the grid of `scan`."""
    header = Nifti1Header()
    header.set_data_shape(voxels.shape[1:] if len(voxels) == 1 else (*voxels.shape[1:], len(voxels)))
    header.set_data_dtype(voxels.dtype)
    header.set_slope_inter(slope, 0.0)
    _set_geometry(header, scan)
    header_buffer = BytesIO()
    header.write_to(header_buffer)
    is_compressed = path.suffix.lower() == ".gz"
    with (
        path.open("wb") as file,
        # Without a name or a time in the gzip header, equal masks give identical files.
        igzip.IGzipFile("", "wb", 1, file, mtime=0) if is_compressed else nullcontext(file) as stream,
    ):
        stream.write(header_buffer.getvalue().ljust(header.get_data_offset(), b"\0"))
        for channel in voxels:
            for plane in channel.T:
                stream.write(plane.tobytes())


def _read_header(stream: IO[bytes]) -> Any:
    """Read the header without validating it. Extensions do not affect the grid and are not read."""
    block = stream.read(Nifti1Header.sizeof_hdr)
    if block[344:347] == b"n+1":
        return Nifti1Header(block, check=False)
    if block[4:7] == b"n+2":
        return Nifti2Header(block + stream.read(Nifti2Header.sizeof_hdr - len(block)), check=False)
    raise InputError("the file has no NIfTI header")


def _iterate_chunks(stream: IO[bytes], header: Any) -> Iterator[np.ndarray]:
    """Yield the rescaled voxels in file order, and stop early if the stream is truncated."""
    dtype = header.get_data_dtype()
    voxel_count = math.prod(header.get_data_shape())
    slope, intercept = header.get_slope_inter()
    for start in range(0, voxel_count, _CHUNK_VOXEL_COUNT):
        byte_count = min(_CHUNK_VOXEL_COUNT, voxel_count - start) * dtype.itemsize
        block = stream.read(byte_count)
        if len(block) < byte_count:
            return
        yield rescale_values(np.frombuffer(block, dtype), slope or 1.0, intercept or 0.0)


def _get_unit_code(header: Any) -> int:
    return int(header["xyzt_units"]) & _SPATIAL_UNIT_MASK


def _compute_affine_mm(header: Any) -> np.ndarray:
    affine = np.array(header.get_best_affine(), float)
    affine[:3] *= _MM_PER_UNIT_CODE.get(_get_unit_code(header), 1.0)
    return affine


def _describe_unknown_spacing(header: Any, pixdim: np.ndarray, shape: Sequence[int]) -> str:
    """Return why the header does not determine the spacing, or "" if it does."""
    is_extended = np.array(shape[:3]) > 1
    has_pixdim = bool((pixdim[is_extended] > 0).all())
    if not header["sform_code"]:
        return "" if has_pixdim else MISSING_SPACING_NOTE
    # A writer that sets only the sform leaves pixdim at its default of 1.
    if not has_pixdim or (not header["qform_code"] and (pixdim == 1).all()):
        return ""
    sform = header.get_sform()
    sform_spacing = compute_voxel_spacing_mm(sform)
    is_consistent = np.allclose(sform_spacing[is_extended], pixdim[is_extended], rtol=_RELATIVE_SPACING_TOLERANCE)
    # With gantry tilt, pixdim may hold the perpendicular distance between slices. The voxel volume is then equal.
    has_equal_volume = math.isclose(abs(np.linalg.det(sform)), pixdim.prod(), rel_tol=_RELATIVE_SPACING_TOLERANCE)
    if is_consistent or has_equal_volume:
        return ""
    spacings = ["×".join(f"{value:.4g}" for value in spacing) for spacing in (sform_spacing, pixdim)]
    return f"the sform's spacing ({spacings[0]}) contradicts pixdim ({spacings[1]}), so measurements are in voxels"


def _describe_uncertain_orientation(header: Any) -> str:
    if not header["sform_code"] and not header["qform_code"]:
        return MISSING_ORIENTATION_NOTE
    if header["sform_code"] and header["qform_code"] and _has_conflicting_orientations(header):
        return "the qform and the sform have different orientations; the sform was used"
    return ""


def _has_conflicting_orientations(header: Any) -> bool:
    try:
        return aff2axcodes(header.get_qform()) != aff2axcodes(header.get_sform())
    except ValueError:
        # The quaternion is not a rotation.
        return True


def _set_geometry(header: Any, scan: Scan) -> None:
    """Copy the input's qform and sform if possible. Readers differ in which they use, so only both overlay in all."""
    if scan.nifti_geometry:
        ends = np.cumsum([header[name].size for name in _GEOMETRY_FIELDS])
        for name, values in zip(_GEOMETRY_FIELDS, np.split(np.array(scan.nifti_geometry), ends[:-1]), strict=True):
            header[name] = values.reshape(header[name].shape)
        # The caller may have replaced the affine since the scan was read.
        if np.allclose(_compute_affine_mm(header), scan.affine, atol=AFFINE_TOLERANCE_MM):
            return
    header.set_xyzt_units("mm" if scan.has_spacing else "unknown")
    header.set_sform(scan.affine, code="scanner")
    header.set_qform(remove_shear(scan.affine), code="scanner")
