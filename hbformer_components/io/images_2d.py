"""PNG, JPEG, TIFF and BMP images through Pillow."""

from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from hbformer_components.errors import InputError
from hbformer_components.io import limits
from hbformer_components.io.scan import IMAGE_2D_AFFINE, Scan
from hbformer_components.io.values import rescale_values

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")
_UPRIGHT_ORIENTATION = 1
# For each EXIF orientation, the transpose from the upright image to the stored image.
_INVERSE_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def open_image_2d(file: IO[bytes] | Path) -> Image.Image:
    """Open a 2D image without decoding it. The caller closes it.

    Raises:
        InputError: if the format is not supported, or the image has more than `MAX_IMAGE_2D_PIXELS` pixels.
    """
    try:
        image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError as error:
        raise InputError("the file is not a PNG, JPEG, TIFF or BMP image") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"the image exceeds the limit of {limits.MAX_IMAGE_2D_PIXELS:,} pixels") from error
    try:
        limits.check_shape(image.size, max_voxel_count=limits.MAX_IMAGE_2D_PIXELS)
    except InputError:
        image.close()
        raise
    return image


def read_image_2d(file: IO[bytes], *, keep_palette_indices: bool) -> Scan:
    """Read a 2D image as (1 or 3, column, row, 1), with its EXIF orientation applied."""
    with open_image_2d(file) as image:
        _check_single_page(image)
        # Pillow applies a TIFF's orientation while loading, and removes the tag.
        image.load()
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        ImageOps.exif_transpose(image, in_place=True)
        pixels = _convert_to_array(image, keep_palette_indices=keep_palette_indices)
    return Scan(
        np.atleast_3d(pixels).T[..., None],
        IMAGE_2D_AFFINE.copy(),
        has_spacing=False,
        is_2d_image=True,
        exif_orientation=orientation if orientation in _INVERSE_EXIF_TRANSPOSES else _UPRIGHT_ORIENTATION,
    )


def write_png(mask: np.ndarray, scan: Scan, path: Path) -> None:
    """Write `mask`, (X, Y, 1), in the stored orientation of `scan`, so that they overlay with or without EXIF."""
    if mask.shape[2] != 1:
        raise ValueError(f"A PNG holds one slice, but the mask has shape {mask.shape}.")
    image = Image.fromarray(mask[..., 0].T)
    exif = Image.Exif()
    if scan.exif_orientation in _INVERSE_EXIF_TRANSPOSES:
        image = image.transpose(_INVERSE_EXIF_TRANSPOSES[scan.exif_orientation])
        exif[ExifTags.Base.Orientation] = scan.exif_orientation
    image.save(path, format="PNG", exif=exif or None)


def _check_single_page(image: Image.Image) -> None:
    """Reject a TIFF stack. A second page of another size is a thumbnail."""
    page_count = getattr(image, "n_frames", 1)
    first_page_size = image.size
    if image.format == "TIFF" and page_count > 1:
        image.seek(1)
        if image.size == first_page_size:
            raise InputError(f"the TIFF is a stack of {page_count} images without spacing. Convert it to NIfTI.")
        image.seek(0)


def _convert_to_array(image: Image.Image, *, keep_palette_indices: bool) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return rescale_values(np.array(image))
    if image.mode in ("P", "PA") and keep_palette_indices:
        return np.array(image.getchannel(0))
    image.info.pop("transparency", None)
    return np.array(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
