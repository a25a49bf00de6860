import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import decollate_batch, list_data_collate
from monai.transforms import Compose, LoadImaged
from PIL import Image

from hbformer_components.errors import find_user_error
from hbformer_components.io import ScanReader, find_scans, monai_reader, read_scan, scan_from_tensor
from tests.dicom_files import AXIAL, create_random_ct, write_series

CT = create_random_ct()


def load(source, channels=None, expanduser=False):
    reader = ScanReader(channels)
    loader = LoadImaged("image", reader, dtype=None, ensure_channel_first=True, expanduser=expanduser)
    return Compose([loader])({"image": source})["image"]


def test_volume_round_trips_through_tensor_without_copy(tmp_path, monkeypatch):
    nib.save(nib.Nifti1Image(CT, AXIAL), tmp_path / "ct.nii.gz")
    scan = read_scan(tmp_path / "ct.nii.gz")
    monkeypatch.setattr(monai_reader, "read_scan", lambda *_: scan)

    image = load(tmp_path / "ct.nii.gz")

    assert (image.shape, image.dtype) == ((1, 9, 7, 6), torch.int16)
    assert image.meta["filename_or_obj"] == str(tmp_path / "ct.nii.gz")
    for affine in (image.affine, image.meta["original_affine"]):
        np.testing.assert_allclose(affine, AXIAL, atol=1e-6)
    assert np.shares_memory(scan_from_tensor(image).voxels, scan.voxels)


@pytest.mark.parametrize("name", ["ct.nii", "grey.png", "colour.png"])
def test_scan_fields_survive_collation(tmp_path, name):
    nib.save(nib.Nifti1Image(CT, AXIAL), tmp_path / "ct.nii")
    Image.fromarray(CT[..., 0].astype("u2")).save(tmp_path / "grey.png")
    Image.fromarray(CT[..., :3].astype("u1")).save(tmp_path / "colour.png")
    image, expected = load(str(tmp_path / name)), read_scan(tmp_path / name)

    scan = scan_from_tensor(decollate_batch(list_data_collate([{"image": image}]))[0]["image"])

    assert image.ndim == (3 if expected.is_2d_image else 4)
    assert scan.voxels.dtype == expected.voxels.dtype
    np.testing.assert_equal(vars(scan), vars(expected))


def test_one_series_of_several_goes_through_load_image(tmp_path):
    write_series(tmp_path, CT, prefix="A", SeriesNumber=1)
    write_series(tmp_path, CT + 1, prefix="B", SeriesNumber=2)
    source = find_scans([tmp_path]).sources[1]
    np.testing.assert_array_equal(load(source)[0], CT + 1)

    with pytest.raises(RuntimeError) as caught:
        load(source, expanduser=True)
    assert "2 scans" in str(find_user_error(caught.value))


def test_read_error_does_not_fall_back_to_stock_readers(tmp_path):
    nib.save(nib.Nifti1Image(create_random_ct((9, 7, 6, 4)), AXIAL), tmp_path / "series.nii.gz")
    with pytest.raises(RuntimeError) as caught:
        load(tmp_path / "series.nii.gz")
    assert "has shape 9×7×6×4" in str(find_user_error(caught.value))
    assert load(tmp_path / "series.nii.gz", channels=4).shape == (4, 9, 7, 6)


def test_reading_nifti_and_dicom_loads_no_heavy_library(tmp_path):
    nib.save(nib.Nifti1Image(CT, AXIAL), tmp_path / "ct.nii.gz")
    write_series(tmp_path / "series", CT)
    script = (
        "import sys; from hbformer_components.io import read_scan; [read_scan(path) for path in sys.argv[1:]];"
        "print({'itk', 'SimpleITK', 'highdicom', 'monai', 'torch'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, tmp_path / "ct.nii.gz", tmp_path / "series"]
    assert subprocess.check_output(command, text=True).strip() == "set()"
