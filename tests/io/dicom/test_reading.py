import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.uid import generate_uid

from hbformer_components.errors import InputError
from hbformer_components.io import find_scans, limits, read_scan
from tests.dicom_files import (
    AXIAL,
    EMPTY_UIDS,
    create_random_ct,
    create_series_datasets,
    find_sample_file,
    save_datasets,
    write_enhanced,
    write_series,
    write_without_image,
    zip_directory,
)

CT = create_random_ct()
OTHER_CT = create_random_ct(seed=1)


def assert_reads_as(source, voxels=CT, affine=AXIAL):
    scan = read_scan(source)
    np.testing.assert_array_equal(scan.voxels, voxels[None])
    np.testing.assert_allclose(scan.affine, affine, atol=1e-5)
    assert scan.note == ""
    return scan


def shift_affine(x=0.0, z=0.0):
    return nib.affines.from_matvec(np.eye(3), [x, 0, z]) @ AXIAL


def create_ramp(slice_indices):
    """Return a volume whose value is 100 times the slice index."""
    return np.broadcast_to(np.round(100 * np.array(slice_indices)).astype(np.int16), (9, 7, len(slice_indices)))


@pytest.mark.parametrize("zipped", [False, True])
def test_series_is_read_from_shuffled_nested_files_among_unrelated_files(tmp_path, zipped):
    disc = tmp_path / "disc"
    datasets = create_series_datasets(CT)
    for dataset, number in zip(datasets, [3, 1, 6, 2, 2, 4], strict=True):
        dataset.InstanceNumber = number
    save_datasets(disc / "a", datasets[::2], suffix="")
    save_datasets(disc / "b" / "c", datasets[1::2], prefix="1.2.840.", suffix="")
    write_without_image(disc / "DICOMDIR", "1.2.840.10008.1.3.10")
    (disc / "viewer").mkdir()
    for unrelated_name in ("README", "a/notes.txt", "a/._IM0000", "a/Thumbs.db", "viewer/logo.png", "viewer/run.exe"):
        (disc / unrelated_name).write_text("unrelated")
    (disc / "index.bin").write_bytes(np.array([2, 7, 9], "<i4").tobytes())
    assert assert_reads_as(zip_directory(disc, tmp_path / "disc.zip") if zipped else disc).voxels.dtype == np.int16


def test_files_without_preamble_or_file_meta_are_read(tmp_path):
    for index, dataset in enumerate(create_series_datasets(CT)):
        with pydicom.filebase.DicomFile(tmp_path / str(index), "wb") as file:
            file.is_little_endian = True
            file.is_implicit_VR = True
            pydicom.filewriter.write_dataset(file, dataset)
    assert_reads_as(tmp_path)


@pytest.mark.parametrize(
    ("affine", "attributes"),
    [
        (AXIAL, {"FrameOfReferenceUID": "1.2.4"}),
        (AXIAL, {"SeriesNumber": 3}),
        (AXIAL @ np.diag([2, 2, 1, 1]), {}),
        (AXIAL @ np.diag([1, 1, 2, 1]), {}),
        (shift_affine(x=20), {}),
    ],
)
def test_empty_uids_are_grouped_by_geometry_and_frame_of_reference(tmp_path, affine, attributes):
    empty_uids = EMPTY_UIDS | {"FrameOfReferenceUID": "1.2.3"}
    write_series(tmp_path, CT, prefix="A", **empty_uids)
    write_series(tmp_path, OTHER_CT, affine, prefix="B", **empty_uids | attributes)
    first, second = find_scans([tmp_path]).sources
    assert_reads_as(first)
    assert_reads_as(second, OTHER_CT, affine)


@pytest.mark.parametrize("z", [0, 0.7, 100])
def test_patients_without_uids_are_split_by_directory(tmp_path, z):
    write_series(tmp_path / "p1", CT, FrameOfReferenceUID=None, **EMPTY_UIDS)
    write_series(tmp_path / "p2", OTHER_CT, shift_affine(z=z), FrameOfReferenceUID=None, **EMPTY_UIDS)
    first, second = find_scans([tmp_path]).sources
    assert_reads_as(first)
    assert_reads_as(second, OTHER_CT, shift_affine(z=z))


@pytest.mark.parametrize("z", [0, 0.7])
def test_patients_with_equal_uids_are_split_by_directory(tmp_path, z):
    uids = {"SeriesInstanceUID": "1.2.3", "StudyInstanceUID": "1.2.4"}
    write_series(tmp_path / "p1", CT, **uids)
    write_series(tmp_path / "p2", OTHER_CT, shift_affine(z=z), **uids)
    first, second = find_scans([tmp_path]).sources
    assert_reads_as(first)
    assert_reads_as(second, OTHER_CT, shift_affine(z=z))


@pytest.mark.parametrize("zipped", [False, True])
def test_study_lists_each_volume_and_skips_other_objects(tmp_path, zipped):
    directory = tmp_path / "study"
    study = {"StudyInstanceUID": generate_uid()}
    write_series(directory, CT, prefix="A", SeriesNumber=2, **study)
    write_series(directory, OTHER_CT, prefix="B", SeriesNumber=3, **study)
    write_series(directory, CT[..., :2], prefix="scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **study)
    write_series(directory, CT[..., :1], prefix="key", **study)
    capture = {"SOPClassUID": "1.2.840.10008.5.1.4.1.1.7", "ImagePositionPatient": None}
    write_series(directory, CT[..., :1], prefix="capture", **capture, **study)
    write_without_image(directory / "dose.dcm", "1.2.840.10008.5.1.4.1.1.88.67", Modality="SR")
    path = zip_directory(directory, tmp_path / "study.zip") if zipped else directory

    found = find_scans([path])

    assert [(source.name, source.path) for source in found.sources] == [("study_2", path), ("study_3", path)]
    assert_reads_as(found.sources[0])
    assert_reads_as(found.sources[1], OTHER_CT)
    reasons = {skipped.path.name: skipped.reason for skipped in found.skipped}
    assert list(reasons) == ["capture0000.dcm", "dose.dcm", "scout0000.dcm", "key0000.dcm"]
    assert "dose report" in reasons["dose.dcm"] and reasons["scout0000.dcm"].startswith(
        "a localizer (scout) (and 1 more"
    )
    assert "secret" not in repr(found).lower()
    with pytest.raises(InputError, match="study_2, study_3"):
        read_scan(path)
    with pytest.raises(InputError, match="localizer"):
        read_scan(directory / "scout0000.dcm")


def test_rotating_projection_views_are_skipped(tmp_path):
    uids = {"SeriesInstanceUID": "1.2.3", "StudyInstanceUID": "1.2.4"}
    write_series(tmp_path, CT[..., :1], prefix="A", **uids)
    write_series(tmp_path, CT[..., :1], AXIAL[[2, 0, 1, 3]], prefix="B", **uids)
    with pytest.raises(InputError, match="single view"):
        read_scan(tmp_path)


def test_phases_are_split_by_acquisition_number_or_rejected(tmp_path):
    uids = {"SeriesInstanceUID": "1.2.3", "StudyInstanceUID": "1.2.4"}
    write_series(tmp_path, CT, prefix="A", AcquisitionNumber=1, **uids)
    write_series(tmp_path, OTHER_CT, prefix="B", AcquisitionNumber=2, **uids)
    first, second = find_scans([tmp_path]).sources
    assert_reads_as(first)
    assert_reads_as(second, OTHER_CT)

    write_series(tmp_path, OTHER_CT, prefix="B", AcquisitionNumber=1, **uids)
    with pytest.raises(InputError, match="4D series of 9×7×6×2"):
        read_scan(tmp_path)


@pytest.mark.parametrize("numbers", [(1, 1, 1, 2, 2, 2), (1, 2, 1, 2, 1, 2), range(6)])
def test_consecutive_or_interleaved_acquisitions_form_one_volume(tmp_path, numbers):
    datasets = create_series_datasets(CT)
    for dataset, number in zip(datasets, numbers, strict=True):
        dataset.AcquisitionNumber = number
    save_datasets(tmp_path, datasets)
    assert_reads_as(tmp_path)


def test_rounded_positions_count_as_uniform_spacing(tmp_path):
    datasets = create_series_datasets(CT, np.diag([-1, -1, 0.625, 1]))
    for index, dataset in enumerate(datasets):
        dataset.ImagePositionPatient = [round(value, 1) for value in dataset.ImagePositionPatient]
        dataset.ImageOrientationPatient[1] = 1e-6 * index
        dataset.FrameOfReferenceUID = generate_uid()
    save_datasets(tmp_path, datasets)
    assert_reads_as(tmp_path, affine=np.diag([-1, -1, 0.62, 1]))


def test_rescaling_is_applied_per_slice(tmp_path):
    datasets = create_series_datasets(CT)
    slopes = np.array([1, 2, 50, 0.5, 1, 0.25])
    for index, dataset in enumerate(datasets):
        dataset.RescaleSlope = slopes[index]
        dataset.RescaleIntercept = -index
    save_datasets(tmp_path, datasets)
    assert_reads_as(tmp_path, (CT + 1024) * slopes - np.arange(6))


def test_enhanced_multi_frame_file_is_read(tmp_path):
    assert_reads_as(write_enhanced(tmp_path / "ct.dcm", CT))


def test_single_slice_uses_thickness_as_spacing(tmp_path):
    assert_reads_as(write_series(tmp_path, CT[..., :1])[0], CT[..., :1])


@pytest.mark.parametrize("slice_indices", [(0, 1, 2, 3, 5, 7, 9), (0, 1.5, 3, 4, 5, 6.2, 7.4)])
def test_non_uniform_spacing_is_resampled(tmp_path, slice_indices, caplog):
    write_series(tmp_path, create_ramp(slice_indices), slice_indices=slice_indices)
    scan = read_scan(tmp_path)
    z_mm = scan.affine[2, 3] + scan.affine[2, 2] * np.arange(scan.voxels.shape[3])
    np.testing.assert_allclose(z_mm[[0, -1]], [-100, -100 + 2.5 * slice_indices[-1]])
    np.testing.assert_allclose(scan.voxels[0, 0, 0], (z_mm + 100) / 2.5 * 100, atol=2)
    assert "resampled" in scan.note and scan.note in caplog.text


def test_one_missing_slice_is_interpolated_with_warning(tmp_path):
    paths = write_series(tmp_path, create_ramp(range(6)))
    paths[3].unlink()
    scan = read_scan(tmp_path)
    np.testing.assert_array_equal(scan.voxels[0], create_ramp(range(6)))
    np.testing.assert_allclose(scan.affine, AXIAL)
    assert f"5 mm between {paths[2].name} and {paths[4].name}" in scan.note


@pytest.mark.parametrize("slice_indices", [(0, 1, 2, 5, 6, 7), (0, 1, 2, 22, 41, 42, 43, 44)])
def test_consecutive_missing_slices_are_rejected_with_position(tmp_path, slice_indices):
    paths = write_series(tmp_path, create_ramp(slice_indices), slice_indices=slice_indices)
    with pytest.raises(InputError, match=f"missing.* between {paths[2].name} and {paths[3].name}, at -95 mm"):
        read_scan(tmp_path)


def test_duplicate_slice_is_dropped_if_equal_and_otherwise_rejected(tmp_path):
    paths = write_series(tmp_path, CT)
    shutil.copy(paths[2], tmp_path / "copy.dcm")
    assert_reads_as(tmp_path)

    dataset = pydicom.dcmread(paths[2])
    dataset.PixelData = dataset.PixelData[::-1]
    dataset.save_as(tmp_path / "copy.dcm")
    with pytest.raises(InputError, match=rf"{paths[2].name} and copy.dcm .* \(-30, -40, -95\) mm"):
        read_scan(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("index", [0, 3])
def test_truncated_slice_is_rejected_with_file_name(tmp_path, index):
    path = write_series(tmp_path, CT)[index]
    content = path.read_bytes()
    for size in range(0, len(content) - 1, 13):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=path.name):
            read_scan(tmp_path)


def test_slice_with_in_plane_offset_is_rejected(tmp_path):
    datasets = create_series_datasets(CT)
    datasets[2].ImagePositionPatient[0] += 5
    paths = save_datasets(tmp_path, datasets)
    with pytest.raises(InputError, match=f"{paths[2].name} .* 5 mm"):
        read_scan(tmp_path)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"ImagePositionPatient": None}, "position.*5 more"),
        ({"PixelSpacing": [0, 0]}, "pixel spacing"),
        ({"ImageOrientationPatient": [0] * 6}, "orientation"),
        ({"Rows": 60000, "Columns": 60000}, "60000×60000"),
        ({"Rows": 30000, "Columns": 30000}, "30000×30000×6"),
        ({"NumberOfFrames": 10**9}, "×1000000000"),
    ],
)
def test_invalid_headers_are_rejected(tmp_path, attributes, message):
    write_series(tmp_path, CT, **attributes)
    with pytest.raises(InputError, match=message):
        read_scan(tmp_path)


def test_file_much_larger_than_pixel_data_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DICOM_HEADER_BYTES", 2000)
    write_series(tmp_path / "ct", CT, PixelData=bytes(10_000))
    with pytest.raises(InputError, match="63 pixels"):
        read_scan(zip_directory(tmp_path / "ct", tmp_path / "ct.zip"))


@pytest.mark.parametrize(
    "name",
    [
        "explicit_VR-UN.dcm",
        "693_J2KR.dcm",
        "MR2_J2KR.dcm",
        "MR_small_jpeg_ls_lossless.dcm",
        "MR_small_RLE.dcm",
        "MR_small_bigendian.dcm",
    ],
)
def test_real_files_match_itk(name):
    scan = read_scan(find_sample_file(name))
    image = sitk.ReadImage(find_sample_file(name))
    np.testing.assert_allclose(scan.voxels[0], sitk.GetArrayFromImage(image).T, rtol=1e-6)
    point_lps = image.TransformIndexToPhysicalPoint((5, 9, 0))
    np.testing.assert_allclose((scan.affine @ [5, 9, 0, 1])[:3] * [-1, -1, 1], point_lps, atol=1e-3)


def test_real_jpeg_lossless_matches_itk(tmp_path):
    dataset = pydicom.dcmread(find_sample_file("JPEG-LL.dcm"))
    dataset.ImagePositionPatient = [0, 0, 0]
    dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    dataset.save_as(tmp_path / "positioned.dcm")
    expected = sitk.GetArrayFromImage(sitk.ReadImage(find_sample_file("JPEG-LL.dcm"))).T
    np.testing.assert_array_equal(read_scan(tmp_path / "positioned.dcm").voxels[0], expected)


def test_real_enhanced_ct_has_each_frame_at_its_position():
    scan = read_scan(find_sample_file("eCT_Supplemental.dcm"))
    dataset = pydicom.dcmread(find_sample_file("eCT_Supplemental.dcm"))
    for pixels, group in zip(dataset.pixel_array, dataset.PerFrameFunctionalGroupsSequence, strict=True):
        position = np.multiply(group.PlanePositionSequence[0].ImagePositionPatient, [-1, -1, 1])
        index = nib.affines.apply_affine(np.linalg.inv(scan.affine), position).round(3)
        np.testing.assert_array_equal(scan.voxels[0, :, :, int(index[2])].T, pixels.astype(int) - 1024)
        assert index.tolist() == [0, 0, int(index[2])]


def test_chaos_series_matches_reference_grid(real_data):
    scan = read_scan(real_data / "chaos_ct/dicom.zip")
    liver = nib.load(real_data / "chaos_ct/liver.nii.gz")
    np.testing.assert_allclose(scan.affine, liver.affine, atol=1e-4)
    inside = scan.voxels[0][np.asarray(liver.dataobj) > 0]
    assert np.mean((inside > 30) & (inside < 250)) > 0.97
