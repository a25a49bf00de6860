"""Decoding DICOM pixel data with permissively licensed decoders that install from wheels.

pydicom decodes uncompressed data, RLE and, through OpenJPEG, JPEG 2000. Its plugins for JPEG and JPEG-LS are GPL
(pylibjpeg-libjpeg), need a compiler (pyjpegls) or reject 12-bit JPEG (GDCM, Pillow), so imagecodecs decodes those.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from pydicom import Dataset

_JPEG_SYNTAXES = (
    "1.2.840.10008.1.2.4.50",  # Baseline
    "1.2.840.10008.1.2.4.51",  # Extended
    "1.2.840.10008.1.2.4.57",  # Lossless
    "1.2.840.10008.1.2.4.70",  # Lossless, first-order prediction
)
_JPEG_LS_SYNTAXES = (
    "1.2.840.10008.1.2.4.80",  # Lossless
    "1.2.840.10008.1.2.4.81",  # Near-lossless
)
# A codestream's own colour space markers are unreliable, so PhotometricInterpretation decides.
_JPEG_COLOUR_SPACES = {"RGB": "RGB", "YBR_FULL": "YCbCr", "YBR_FULL_422": "YCbCr"}
_END_OF_IMAGE_MARKER = b"\xff\xd9"
_JPEG_LS_FRAME_MARKER = b"\xff\xf7"
# The sample precision follows the two-byte marker and the two-byte segment length.
_PRECISION_OFFSET = 4


def decode_pixels(dataset: "Dataset") -> np.ndarray:
    """Decode the stored values of `dataset`, before rescaling.

    Returns:
        An array with the shape and dtype of `Dataset.pixel_array`: ([frame,] row, column[, sample]). Colour JPEG is
        converted to RGB.

    Raises:
        Exception: of the decoder's own type, if the pixel data is damaged or its transfer syntax is unsupported.
    """
    if dataset.file_meta.TransferSyntaxUID not in _JPEG_SYNTAXES + _JPEG_LS_SYNTAXES:
        return dataset.pixel_array
    frames = [_decode_frame(codestream, dataset) for codestream in _iterate_codestreams(dataset)]
    return frames[0] if len(frames) == 1 else np.stack(frames)


def _iterate_codestreams(dataset: "Dataset") -> Iterator[bytes]:
    """Yield the compressed bytes of each frame."""
    from pydicom import encaps

    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if hasattr(encaps, "generate_frames"):
        return encaps.generate_frames(dataset.PixelData, number_of_frames=frame_count)
    # pydicom 2, which MONAI Label requires.
    return encaps.generate_pixel_data_frame(dataset.PixelData, frame_count)


def _decode_frame(codestream: bytes, dataset: "Dataset") -> np.ndarray:
    """Decode one JPEG or JPEG-LS frame to (row, column[, sample])."""
    import imagecodecs

    # libjpeg-turbo fills the rest of a truncated frame with a constant and reports no error.
    if _END_OF_IMAGE_MARKER not in codestream:
        raise ValueError("the compressed frame is truncated: it has no end-of-image marker")
    if dataset.file_meta.TransferSyntaxUID in _JPEG_LS_SYNTAXES:
        samples = imagecodecs.jpegls_decode(codestream)
        bit_count = codestream[codestream.index(_JPEG_LS_FRAME_MARKER) + _PRECISION_OFFSET]
    else:
        colour_space = _JPEG_COLOUR_SPACES.get(dataset.get("PhotometricInterpretation"))
        samples = imagecodecs.jpeg8_decode(codestream, colorspace=colour_space, outcolorspace=colour_space and "RGB")
        bit_count = dataset.BitsStored
    if samples.shape[:2] != (dataset.Rows, dataset.Columns):
        raise ValueError(
            f"the compressed frame has shape {samples.shape}, but Rows={dataset.Rows} and Columns={dataset.Columns}"
        )
    # JPEG has no signed samples. Shifting up and down clears the unused high bits, or extends the sign into them.
    kind = "int" if dataset.PixelRepresentation == 1 else "uint"
    unused_bit_count = dataset.BitsAllocated - bit_count
    return (samples.astype(f"{kind}{dataset.BitsAllocated}") << unused_bit_count) >> unused_bit_count
