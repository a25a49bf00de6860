"""The shipped weights on real scans that they were not trained on."""

import itertools
import json
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest
from pydicom.data import get_testdata_file

from hbformer_components import segment
from hbformer_components.io import read_scan
from tests.phantoms import load_nifti, save_nifti


def compute_dice(a, b):
    return 2 * np.sum(a & b) / (a.sum() + b.sum())


def test_demo_slice_has_liver_on_patient_right(tmp_path):
    segment(get_testdata_file("explicit_VR-UN.dcm"), "synapse", tmp_path)
    mask = nib.load(tmp_path / "explicit_VR-UN_seg.nii.gz")
    right = {i: nib.affines.apply_affine(mask.affine, np.argwhere(mask.get_fdata() == i)).mean(0)[0] for i in (1, 5)}
    assert right[5] > right[1] + 30
    assert json.loads((tmp_path / "explicit_VR-UN.json").read_text())["structures"][4]["voxels"] > 5000


@pytest.mark.slow
def test_body_scan_has_no_organs_in_lower_third(real_data, tmp_path):
    for bundle in ("synapse", "lits"):
        segment(real_data / "ct_3mm/example_ct.nii.gz", bundle, tmp_path / bundle, report=False)
        mask = nib.as_closest_canonical(nib.load(tmp_path / bundle / "example_ct_seg.nii.gz")).get_fdata()
        assert mask.any()
        assert not mask[..., : mask.shape[2] // 3].any()


@pytest.mark.slow
@pytest.mark.parametrize(("bundle", "ids"), [("synapse", [5]), ("lits", [1, 2])])
def test_chaos_liver_dice_is_equal_in_default_precision_and_fp32(bundle, ids, real_data, tmp_path):
    scores = []
    for precision in ("auto", "fp32"):
        segment(real_data / "chaos_ct/dicom.zip", bundle, tmp_path / precision, precision=precision)
        liver = np.isin(load_nifti(tmp_path / precision / "dicom_seg.nii.gz"), ids)
        scores.append(compute_dice(liver, load_nifti(real_data / "chaos_ct/liver.nii.gz") > 0))
    assert scores[0] > 0.93
    assert scores[0] > scores[1] - 0.002


@pytest.mark.slow
def test_chaos_mask_is_independent_of_file_order_and_packaging(real_data, tmp_path):
    inputs = tmp_path / "in"
    shutil.unpack_archive(real_data / "chaos_ct/dicom.zip", tmp_path / "unpacked")
    shutil.copy(real_data / "chaos_ct/dicom.zip", tmp_path)
    files = sorted((tmp_path / "unpacked").rglob("*.dcm"))
    for directory in ("shuffled", "mixed"):
        (inputs / directory).mkdir(parents=True)
        for file, number in zip(files, np.random.default_rng(0).permutation(len(files)), strict=True):
            shutil.copy(file, inputs / directory / f"IM{number}")
    for file in files[:5]:
        other = pydicom.dcmread(file)
        other.SeriesInstanceUID, other.SeriesNumber = "1.2.3", 99
        other.save_as(inputs / "mixed" / file.name)
    segment([tmp_path / "dicom.zip", inputs], "synapse", tmp_path / "out", report=False)
    masks = sorted((load_nifti(path) for path in (tmp_path / "out").glob("*_seg.nii.gz")), key=np.size)
    assert [mask.shape[2] for mask in masks] == [5, 78, 78, 78]
    assert all(np.array_equal(mask, masks[1]) for mask in masks[2:])


@pytest.mark.slow
def test_all_48_orientations_give_the_same_mask(real_data, tmp_path):
    scan = read_scan(real_data / "chaos_ct/dicom.zip")
    image = nib.Nifti1Image(scan.voxels[0, ..., 36:40], scan.affine)
    orders = itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3))
    for i, order in enumerate(orders):
        reoriented = image.as_reoriented(np.array(order).T)
        save_nifti(tmp_path / f"in/{i}.nii", np.asarray(reoriented.dataobj), reoriented.affine)
    segment(tmp_path / "in", "synapse", tmp_path / "out", report=False)
    masks = [
        np.asarray(nib.as_closest_canonical(nib.load(tmp_path / f"out/{i}_seg.nii.gz")).dataobj) for i in range(48)
    ]
    assert masks[0].any()
    assert all(np.array_equal(mask, masks[0]) for mask in masks)
