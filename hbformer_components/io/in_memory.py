"""Conversion of other libraries' in-memory images to a `Scan`."""

from typing import Any

import numpy as np
import SimpleITK
from monai.data import MetaTensor
from nibabel.spatialimages import SpatialImage

from hbformer_components.errors import InputError
from hbformer_components.io import limits
from hbformer_components.io.geometry import LPS_TO_RAS
from hbformer_components.io.monai_reader import scan_from_tensor
from hbformer_components.io.scan import IMAGE_2D_AFFINE, Scan

_MILLIMETRES_PER_NIFTI_UNIT = {"meter": 1000.0, "micron": 0.001}


def convert_to_scan(image: Any, affine: np.ndarray | None = None) -> Scan:
    """Return `image` as a `Scan`, sharing its memory where possible.

    Args:
        image: a `MetaTensor`, a nibabel or SimpleITK image, or an array. An array is a volume, ([C,] X, Y, Z), if
            `affine` is given, and otherwise a 2D image, (H, W) or (H, W, 3).
        affine: for an array, 4×4 from voxel indices to RAS millimetres.
    """
    if affine is not None and isinstance(image, MetaTensor | SpatialImage | SimpleITK.Image):
        raise InputError(f"affine applies to arrays only, but a {type(image).__name__} has its own geometry.")
    if isinstance(image, MetaTensor):
        # `LoadImage` adds a channel axis only on request.
        has_channel_axis = image.ndim == 4 or (image.ndim == 3 and len(image.meta.get("spatial_shape", "xyz")) == 2)
        return scan_from_tensor(image) if has_channel_axis else _create_volume(image.array, image.affine.numpy())
    if isinstance(image, SpatialImage):
        return _convert_nibabel_image(image)
    if isinstance(image, SimpleITK.Image):
        return _convert_simpleitk_image(image)
    return _create_image_2d(np.asarray(image)) if affine is None else _create_volume(np.asarray(image), affine)


def restore_axis_order(array: np.ndarray, image: Any, scan: Scan) -> np.ndarray:
    """View `array`, (..., X, Y, Z) on the grid of `scan`, in the axis order in which users index `image`."""
    if scan.is_2d_image:
        return array[..., 0] if isinstance(image, MetaTensor) else array[..., 0].swapaxes(-1, -2)
    return array.swapaxes(-1, -3) if isinstance(image, SimpleITK.Image) else array


def _convert_nibabel_image(image: Any) -> Scan:
    unit = image.header.get_xyzt_units()[0] if hasattr(image.header, "get_xyzt_units") else "mm"
    scale = _MILLIMETRES_PER_NIFTI_UNIT.get(unit, 1.0)
    voxels = np.asanyarray(image.dataobj)
    affine = np.diag([scale, scale, scale, 1]) @ image.affine
    return _create_volume(np.moveaxis(voxels, 3, 0) if voxels.ndim == 4 else voxels, affine)


def _convert_simpleitk_image(image: SimpleITK.Image) -> Scan:
    array = SimpleITK.GetArrayFromImage(image)
    if image.GetDimension() == 2:
        return _create_image_2d(array)
    if image.GetDimension() != 3:
        raise InputError(f"Expected a 2D or 3D SimpleITK image, got the size {image.GetSize()}.")
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    return _create_volume(array.T, LPS_TO_RAS @ affine)


def _create_volume(voxels: np.ndarray, affine: Any) -> Scan:
    affine = np.array(affine, float)
    if voxels.ndim not in (3, 4) or affine.shape != (4, 4):
        raise InputError(f"Expected a ([C,] X, Y, Z) volume and a 4×4 affine, got {voxels.shape} and {affine.shape}.")
    limits.check_shape(voxels.shape)
    limits.check_grid(affine, voxels.shape[-3:])
    return Scan(_to_native_numbers(voxels if voxels.ndim == 4 else voxels[None]), affine)


def _create_image_2d(pixels: np.ndarray) -> Scan:
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in (3, 4)):
        raise InputError(f"An array without affine must be a 2D image, (H, W) or (H, W, 3), got {pixels.shape}.")
    voxels = _to_native_numbers(np.atleast_3d(pixels)[..., :3].T[..., None])
    return Scan(voxels, IMAGE_2D_AFFINE, has_spacing=False, is_2d_image=True)


def _to_native_numbers(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "iuf":
        raise InputError(f"Expected an image of integers or floats, got the dtype {array.dtype}.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
