"""Inputs of any size for the benchmarks."""

import os
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
from pydicom.data import get_testdata_file

from hbformer_components.io import Scan

SAMPLE_SLICE_PATH = get_testdata_file("explicit_VR-UN.dcm")
LIVER_ID = 5


def write_volume(path: Path, scan: Scan, slice_count: int) -> Path:
    """Write a NIfTI file that repeats the slices of `scan`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(scan.voxels[0][..., np.arange(slice_count) % scan.voxels.shape[3]], scan.affine), path)
    return path


def write_series(directory: Path, slice_count: int) -> Path:
    """Write an uncompressed DICOM series that repeats `SAMPLE_SLICE_PATH` every 2 mm."""
    directory.mkdir(parents=True)
    dataset = pydicom.dcmread(SAMPLE_SLICE_PATH)
    dataset.decompress()
    for index in range(slice_count):
        dataset.SOPInstanceUID = pydicom.uid.generate_uid()
        dataset.ImagePositionPatient = [0, 0, 2 * index]
        dataset.save_as(directory / f"{index}.dcm")
    return directory


def write_dataset(directory: Path, case_count: int, shift: float = 0.0) -> Path:
    """Write `images` and `labels` as hard links to one 512×512×60 phantom, with its liver `shift` half-widths left."""
    x, y, z = np.ogrid[-1:1:512j, -1:1:512j, -1:1:60j]
    mask = np.where((x + 0.3 + shift) ** 2 + y**2 + z**2 / 4 < 0.1, LIVER_ID, 0).astype(np.uint8)
    image = np.where(x**2 + 2 * y**2 < 0.8, 20 * mask + np.random.default_rng(0).normal(0, 20, mask.shape), -1000)
    for role, voxels in (("images", image.astype(np.int16)), ("labels", mask)):
        (directory / role).mkdir(parents=True)
        nib.save(nib.Nifti1Image(voxels, np.diag([0.76, 0.76, 3, 1])), directory / role / "0.nii")
        for case in range(1, case_count):
            os.link(directory / role / "0.nii", directory / role / f"{case}.nii")
    return directory
