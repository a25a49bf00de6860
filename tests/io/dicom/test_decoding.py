"""Compressed pixel data, compared with uncompressed copies and with the GDCM inside SimpleITK."""

from pathlib import Path

import data_store
import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate

from hbformer_components.io.dicom.decoding import decode_pixels

SAMPLE_DIRECTORIES = (Path(data_store.__file__).parent / "data", Path(pydicom.__file__).parent / "data" / "test_files")
# pydicom ships these to test its error handling.
DAMAGED_SAMPLES = {"JPEG-lossy.dcm", "JPEG2000-embedded-sequence-delimiter.dcm"}
ENCODERS = {
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEGLosslessSV1: lambda frame: imagecodecs.jpeg8_encode(frame, lossless=True, bitspersample=12),
}


def find_sample(name):
    """Return a sample's path. pydicom's own look-up would download a missing one."""
    return next(directory / name for directory in SAMPLE_DIRECTORIES if (directory / name).exists())


def create_dataset(transfer_syntax, codestreams, *, shape=(16, 24), is_signed=False, fragments_per_frame=1):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    dataset.NumberOfFrames = len(codestreams)
    dataset.Rows, dataset.Columns = shape
    dataset.BitsAllocated = 16
    dataset.BitsStored = 12
    dataset.PixelRepresentation = int(is_signed)
    dataset.PixelData = encapsulate([bytes(codestream) for codestream in codestreams], fragments_per_frame)
    return dataset


def create_frames(low=0, high=4096):
    return np.random.default_rng(0).integers(low, high, (3, 16, 24)).astype(np.int16)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_compressed_sample_decodes():
    transfer_syntaxes = set()
    for path in (path for directory in SAMPLE_DIRECTORIES for path in directory.glob("*.dcm")):
        dataset = pydicom.dcmread(path, force=True, stop_before_pixels=True)
        transfer_syntax = dataset.file_meta.get("TransferSyntaxUID")
        is_large = dataset.get("Rows", 0) > 1024
        if not transfer_syntax or not transfer_syntax.is_compressed or path.name in DAMAGED_SAMPLES or is_large:
            continue
        dataset = pydicom.dcmread(path, force=True)
        if "PixelData" in dataset:
            frame_size = dataset.Rows * dataset.Columns * dataset.SamplesPerPixel
            assert decode_pixels(dataset).size == int(dataset.get("NumberOfFrames", 1)) * frame_size, path.name
            transfer_syntaxes.add(transfer_syntax)
    # Three of JPEG, two of JPEG-LS, two of JPEG 2000, and RLE.
    assert len(transfer_syntaxes) >= 8


@pytest.mark.parametrize(
    ("compressed_name", "uncompressed_name"),
    [
        ("MR_small_jpeg_ls_lossless.dcm", "MR_small.dcm"),
        ("MR_small_jp2klossless.dcm", "MR_small.dcm"),
        ("MR_small_RLE.dcm", "MR_small.dcm"),
        ("emri_small_jpeg_ls_lossless.dcm", "emri_small.dcm"),
    ],
)
def test_lossless_sample_equals_uncompressed_copy(compressed_name, uncompressed_name):
    pixels = decode_pixels(pydicom.dcmread(find_sample(compressed_name)))
    np.testing.assert_array_equal(pixels, pydicom.dcmread(find_sample(uncompressed_name)).pixel_array, strict=True)


@pytest.mark.parametrize(
    "name",
    [
        "JPEG-LL.dcm",
        "JPGLosslessP14SV1_1s_1f_8b.dcm",
        "JPGExtended.dcm",
        "JPEGLSNearLossless_16.dcm",
        "SC_rgb_jpeg_gdcm.dcm",
        "SC_rgb_dcmtk_+eb+cr.dcm",
    ],
)
def test_jpeg_sample_matches_gdcm(name):
    path = find_sample(name)
    expected = sitk.GetArrayFromImage(sitk.ReadImage(path))[0]
    np.testing.assert_array_equal(decode_pixels(pydicom.dcmread(path)), expected)


@pytest.mark.parametrize("transfer_syntax", ENCODERS)
def test_signed_fragmented_frames_round_trip(transfer_syntax):
    frames = create_frames(-2048, 2048)
    stored_frames = frames.view(np.uint16)
    if transfer_syntax == uid.JPEGLosslessSV1:
        stored_frames = stored_frames & 0x0FFF
    codestreams = [ENCODERS[transfer_syntax](frame) for frame in stored_frames]
    dataset = create_dataset(transfer_syntax, codestreams, is_signed=True, fragments_per_frame=2)
    np.testing.assert_array_equal(decode_pixels(dataset), frames, strict=True)


@pytest.mark.parametrize("transfer_syntax", ENCODERS)
def test_truncated_frame_raises(transfer_syntax):
    codestream = ENCODERS[transfer_syntax](create_frames()[0].view(np.uint16))
    with pytest.raises(ValueError, match="truncated"):
        decode_pixels(create_dataset(transfer_syntax, [codestream[: len(codestream) // 2]]))


@pytest.mark.parametrize("transfer_syntax", ENCODERS)
def test_frame_shape_must_match_header(transfer_syntax):
    codestream = ENCODERS[transfer_syntax](create_frames()[0].view(np.uint16))
    with pytest.raises(ValueError, match="Rows=24"):
        decode_pixels(create_dataset(transfer_syntax, [codestream], shape=(24, 16)))
