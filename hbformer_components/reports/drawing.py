"""Rendering of one slice and its masks as small encoded images."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from hbformer_components.labels import Labels, get_label_colour
from hbformer_components.morphology.voxels import select_labels

_PALETTE = bytes(value for label_id in range(256) for value in get_label_colour(label_id))
_OUTLINE_PX = 2
_FILL_ALPHA = 72
_JPEG_QUALITY = 70


@dataclass(frozen=True)
class Layers:
    """The images of one view, as data URLs. They have equal sizes, and are separate so that masks can be hidden.

    Args:
        image: the slice.
        reference: the reference mask as a translucent fill, if there is one.
        outline: the predicted mask's outlines.
    """

    image: str
    reference: str | None
    outline: str

    def flatten(self) -> Image.Image:
        """Return the layers composited into one RGBA image."""
        image = _decode_image(self.image)
        for layer in filter(None, (self.reference, self.outline)):
            image.alpha_composite(_decode_image(layer))
        return image


def draw_layers(
    pixels: np.ndarray,
    mask: np.ndarray,
    reference: np.ndarray | None,
    labels: Labels,
    *,
    window: tuple[float, float],
    size: tuple[int, int],
    region: tuple[float, float, float, float] | None = None,
) -> Layers:
    """Draw a slice.

    Args:
        pixels: (1 or 3, row, column).
        mask: the predicted ids, (row, column).
        reference: the reference ids, (row, column), or None.
        labels: the structures to outline.
        window: the intensities shown as black and as white.
        size: the width and height of the result.
        region: the left, top, right and bottom of the crop, in pixels of the slice. None draws the whole slice.
    """

    def resize_ids(ids: np.ndarray) -> np.ndarray:
        image = Image.fromarray(np.ascontiguousarray(ids, dtype=np.uint8))
        return np.asarray(image.resize(size, Image.Resampling.NEAREST, region))

    low, high = window
    # Unlike `clip`, `fmax` turns NaN into black.
    levels = np.fmin(np.fmax((pixels.astype(np.float32) - low) * (255 / (high - low or 1)), 0), 255).astype(np.uint8)
    image = Image.fromarray(np.ascontiguousarray(levels[0] if len(levels) == 1 else np.moveaxis(levels, 0, -1)))
    return Layers(
        image=_encode_image(image.resize(size, Image.Resampling.BICUBIC, region), "jpeg", quality=_JPEG_QUALITY),
        reference=None if reference is None else _encode_ids(resize_ids(reference), _FILL_ALPHA),
        outline=_encode_ids(_compute_outlines(resize_ids(mask), labels, is_cropped=region is not None), 255),
    )


def encode_data_url(content: bytes, image_format: str) -> str:
    """Return `content`, an encoded image of the MIME subtype `image_format`, as a data URL."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _compute_outlines(mask: np.ndarray, labels: Labels, is_cropped: bool) -> np.ndarray:
    """Return the ids along the inner edge of each structure, and 0 elsewhere. The border of a crop is not an edge."""
    edges = np.zeros_like(mask)
    # A structure is drawn before those it contains, which stay visible where the two edges coincide.
    for label_id in sorted(labels.ids, key=lambda label_id: -len(labels.get_member_ids(label_id))):
        inside = select_labels(mask, labels.get_member_ids(label_id))
        if inside.any():
            width = _OUTLINE_PX
            padded = np.pad(inside, width, "edge" if is_cropped else "constant")
            above = padded[: -2 * width, width:-width]
            below = padded[2 * width :, width:-width]
            left = padded[width:-width, : -2 * width]
            right = padded[width:-width, 2 * width :]
            edges[inside & ~(above & below & left & right)] = label_id
    return edges


def _encode_ids(ids: np.ndarray, alpha: int) -> str:
    colour_count = int(ids.max()) + 1
    image = Image.fromarray(ids)
    image.putpalette(_PALETTE[: 3 * colour_count])
    return _encode_image(image, "png", transparency=bytes([0] + [alpha] * (colour_count - 1)))


def _encode_image(image: Image.Image, image_format: str, **options: Any) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return encode_data_url(buffer.getvalue(), image_format)


def _decode_image(url: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGBA")
