"""Builders of small DICOM files for tests. Arrays are (X, Y, Z) with X along a row; affines are RAS, as in a Scan."""

import struct
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom import Dataset, FileDataset
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.dataset import FileMetaDataset
from pydicom.tag import Tag
from pydicom.uid import CTImageStorage, EnhancedCTImageStorage, ExplicitVRLittleEndian, generate_uid

PATIENT_NAME = "Secret^Patient"
AXIAL = np.array([[-0.8, 0, 0, 30], [0, -0.7, 0, 40], [0, 0, 2.5, -100], [0, 0, 0, 1]])
EMPTY_UIDS = dict.fromkeys(("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID"), "")


def create_random_ct(shape=(9, 7, 6), seed=0):
    """Return Hounsfield units that differ at every voxel, so that any reordering is detected."""
    return np.random.default_rng(seed).integers(-1000, 1500, shape).astype(np.int16)


def create_series_datasets(voxels, affine=AXIAL, slice_indices=None, **attributes):
    """Create one CT dataset per slice, stored with an intercept of -1024.

    Args:
        slice_indices: each slice's index along the affine's third axis, for non-uniform spacing.
        attributes: DICOM keywords to set on every slice; None removes one.
    """
    shared = {key: generate_uid() for key in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    datasets = []
    for index, slice_index in enumerate(range(voxels.shape[2]) if slice_indices is None else slice_indices):
        dataset = _create_image(voxels[..., index : index + 1], CTImageStorage)
        values = {
            "InstanceNumber": index + 1,
            "ImagePositionPatient": _format_decimals((lps @ [0, 0, slice_index, 1])[:3]),
            "ImageOrientationPatient": _format_decimals((lps[:3, :2] / spacing[:2]).T.ravel()),
            "PixelSpacing": _format_decimals(spacing[1::-1]),
            "SliceThickness": _format_decimals(spacing)[2],
            "RescaleSlope": 1,
            "RescaleIntercept": -1024,
        }
        dataset.update({key: value for key, value in (shared | values | attributes).items() if value is not None})
        for key in [key for key, value in attributes.items() if value is None and key in dataset]:
            delattr(dataset, key)
        datasets.append(dataset)
    return datasets


def save_datasets(directory, datasets, prefix="IM", suffix=".dcm"):
    """Save under names in a shuffled order. Returns the paths in the order of `datasets`."""
    directory.mkdir(parents=True, exist_ok=True)
    numbers = np.random.default_rng(0).permutation(len(datasets))
    paths = [directory / f"{prefix}{number:04}{suffix}" for number in numbers]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.save_as(path)
    return paths


def write_series(directory, voxels, affine=AXIAL, slice_indices=None, prefix="IM", suffix=".dcm", **attributes):
    """Write one file per slice into `directory`, and return their paths in the order of the slices."""
    return save_datasets(directory, create_series_datasets(voxels, affine, slice_indices, **attributes), prefix, suffix)


def write_enhanced(path, voxels, affine=AXIAL):
    """Write one multi-frame CT file whose frames are shuffled, each with an intercept of its own."""
    order = np.random.default_rng(0).permutation(voxels.shape[2])
    slices = create_series_datasets(voxels, affine)
    dataset = _create_image(voxels[..., order] + order, EnhancedCTImageStorage)
    dataset.NumberOfFrames = len(order)
    dataset.update(_copy_attributes(slices[0], "StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"))
    dataset.SharedFunctionalGroupsSequence = [
        _create_item(
            PixelMeasuresSequence=[_copy_attributes(slices[0], "PixelSpacing", "SliceThickness")],
            PlaneOrientationSequence=[_copy_attributes(slices[0], "ImageOrientationPatient")],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        _create_item(
            PlanePositionSequence=[_copy_attributes(slices[index], "ImagePositionPatient")],
            PixelValueTransformationSequence=[_create_item(RescaleSlope=1, RescaleIntercept=-1024 - index)],
        )
        for index in order.tolist()
    ]
    dataset.save_as(path)
    return path


def write_without_image(path, sop_class, **attributes):
    """Write a file with no pixels, such as a report or a DICOMDIR."""
    dataset = _create_file(sop_class)
    dataset.update(attributes)
    dataset.save_as(path)
    return path


def find_sample_file(name):
    """Find a file of pydicom or pydicom-data. pydicom's own lookup would try to download a missing one."""
    store = pytest.importorskip("data_store", reason="pydicom-data is not installed")
    directories = (Path(store.__file__).parent / "data", Path(pydicom.__file__).parent / "data/test_files")
    return next(directory / name for directory in directories if (directory / name).exists())


def set_raw_value(path, keyword, text):
    """Store `text` as the value of `keyword` in a file, without pydicom's validation."""
    dataset = pydicom.dcmread(path)
    value = text.encode().ljust(len(text) + len(text) % 2)
    placeholder = b"0" * len(value)
    tag = Tag(keyword)
    # pydicom parses some elements while it writes, so the value replaces a placeholder in the written bytes.
    dataset[tag] = RawDataElement(tag, dictionary_VR(tag), len(value), placeholder, 0, False, True)
    with warnings.catch_warnings(action="ignore"):
        dataset.save_as(path)
    prefix = struct.pack("<HH2sH", tag.group, tag.element, dictionary_VR(tag).encode(), len(value))
    content = path.read_bytes()
    assert prefix + placeholder in content
    path.write_bytes(content.replace(prefix + placeholder, prefix + value))


def zip_directory(directory, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(directory.rglob("*")):
            archive.write(file, file.relative_to(directory))
    return path


def _create_file(sop_class):
    meta = FileMetaDataset()
    meta.MediaStorageSOPClassUID = sop_class
    meta.MediaStorageSOPInstanceUID = generate_uid()
    meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset = FileDataset("", {}, preamble=bytes(128), file_meta=meta, is_implicit_VR=False)
    dataset.SOPClassUID = sop_class
    dataset.SOPInstanceUID = meta.MediaStorageSOPInstanceUID
    return dataset


def _create_image(voxels, sop_class):
    dataset = _create_file(sop_class)
    dataset.update(
        _create_item(
            Modality="CT",
            ImageType=["ORIGINAL", "PRIMARY", "AXIAL"],
            PatientName=PATIENT_NAME,
            PatientID="secret-id",
            StudyID="1",
            StudyDate="20200102",
            StudyTime="120000",
            SeriesNumber=2,
            Columns=voxels.shape[0],
            Rows=voxels.shape[1],
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            BitsAllocated=16,
            BitsStored=16,
            HighBit=15,
            PixelRepresentation=1,
            PixelData=(voxels + 1024).astype("<i2").tobytes("F"),
        )
    )
    return dataset


def _create_item(**attributes):
    item = Dataset()
    item.update(attributes)
    return item


def _copy_attributes(dataset, *keywords):
    return _create_item(**{keyword: dataset.get(keyword) for keyword in keywords})


def _format_decimals(values):
    return [f"{value:.6f}" for value in values]
