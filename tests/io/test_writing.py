import errno
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from hbformer_components.io import Scan, nifti, read_scan, write_mask, write_seg_nrrd, write_volume
from hbformer_components.labels import Labels, get_label_colour
from tests.dicom_files import AXIAL, create_random_ct

SCAN = Scan(create_random_ct()[None], AXIAL)
MASK = (create_random_ct() % 3).astype(np.uint8)


@pytest.mark.parametrize("name", ["mask.nii.gz", "mask.nii"])
def test_mask_file_is_independent_of_strides(tmp_path, name):
    write_mask(MASK, SCAN, tmp_path / name)
    write_mask(np.asfortranarray(MASK[::-1])[::-1], SCAN, tmp_path / f"other{name}")
    image = nib.load(tmp_path / name)
    assert image.get_data_dtype() == np.uint8 and image.header.get_xyzt_units()[0] == "mm"
    np.testing.assert_array_equal(image.dataobj, MASK)
    assert (tmp_path / name).read_bytes() == (tmp_path / f"other{name}").read_bytes()


def test_mask_copies_only_geometry_and_only_for_unchanged_affine(tmp_path):
    image = nib.Nifti1Image(create_random_ct(), AXIAL)
    image.header["descrip"] = "Secret Patient"
    nib.save(image, tmp_path / "ct.nii")
    scan = read_scan(tmp_path / "ct.nii")
    moved = np.diag([1, 2, 3, 1.0])

    write_mask(MASK, scan, tmp_path / "mask.nii")
    write_mask(MASK, replace(scan, affine=moved), tmp_path / "moved.nii")

    assert b"Secret" not in (tmp_path / "mask.nii").read_bytes()
    np.testing.assert_allclose(nib.load(tmp_path / "moved.nii").affine, moved)


def test_probabilities_are_stored_as_bytes_and_read_as_fractions(tmp_path):
    stored = (create_random_ct((3, 9, 7, 6)) % 256).astype(np.uint8)
    write_volume(stored, SCAN, tmp_path / "prob.nii.gz", scale=1 / 255)
    image = nib.load(tmp_path / "prob.nii.gz")
    assert image.get_data_dtype() == np.uint8
    np.testing.assert_allclose(image.get_fdata(), np.moveaxis(stored, 0, -1) / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("mask", "name"), [(MASK.T, "a.nii"), (MASK.astype(int), "a.nii"), (MASK, "a.png"), (MASK, "a.txt")]
)
def test_mask_with_wrong_shape_dtype_or_suffix_is_not_written(tmp_path, mask, name):
    with pytest.raises(ValueError, match="but"):
        write_mask(mask, SCAN, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_full_disk_preserves_previous_mask(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_mask(MASK, SCAN, path := tmp_path / "mask.nii.gz")
    monkeypatch.setattr(nifti.igzip.IGzipFile, "write", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_mask(MASK * 0, SCAN, path)
    monkeypatch.undo()
    assert list(tmp_path.iterdir()) == [path]
    np.testing.assert_array_equal(nib.load(path).dataobj, MASK)


def test_seg_nrrd_has_names_and_colours(tmp_path):
    write_seg_nrrd(MASK, SCAN, Labels(["foie", "lésion\nhépatique"]), tmp_path / "ct.seg.nrrd")
    image = sitk.ReadImage(tmp_path / "ct.seg.nrrd")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image).T, MASK)
    assert [image.GetMetaData(f"Segment1_{key}") for key in ("Name", "LabelValue")] == ["lésion hépatique", "2"]
    colour = np.array(image.GetMetaData("Segment1_Color").split(), float)
    np.testing.assert_allclose(colour * 255, get_label_colour(2), atol=0.01)
