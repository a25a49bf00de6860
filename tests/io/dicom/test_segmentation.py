import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pydicom
import pytest
from scipy.spatial.transform import Rotation

from hbformer_components.errors import MissingDependencyError, OutputError
from hbformer_components.io import read_scan, write_dicom_seg
from hbformer_components.io.dicom.codes import get_segment_codes
from hbformer_components.labels import Labels
from tests.dicom_files import (
    AXIAL,
    EMPTY_UIDS,
    PATIENT_NAME,
    create_random_ct,
    create_series_datasets,
    save_datasets,
    set_raw_value,
    write_enhanced,
    write_series,
    zip_directory,
)

pytest.importorskip("highdicom")

CT = create_random_ct()
LABELS = Labels(["left kidney", "tumour", "something else"], lesions=[2])
TILTED = AXIAL.copy()
TILTED[:3, 1] = Rotation.from_euler("x", 20, degrees=True).apply(AXIAL[:3, 1])
ANONYMISED = EMPTY_UIDS | dict.fromkeys(("FrameOfReferenceUID", "PatientName", "PatientID", "SliceThickness"))
SERIES = {
    "plain": {},
    "reversed": {"affine": AXIAL @ np.diag([1, 1, -1, 1])},
    "sagittal": {"affine": AXIAL[[2, 0, 1, 3]]},
    "tilted": {"affine": TILTED},
    "non-uniform": {"slice_indices": (0, 1, 2, 4, 6, 8)},
    "anonymised": ANONYMISED,
    "non-ASCII name": {"PatientName": "Secrét", "SpecificCharacterSet": "ISO_IR 100"},
}


def threshold_to_ids(hounsfield):
    return np.digitize(hounsfield, [0, 1000]).astype(np.uint8)


def write_and_read_seg(source, path, labels=LABELS):
    scan = read_scan(source)
    write_dicom_seg(threshold_to_ids(scan.voxels[0]), scan, source, labels, path)
    return pydicom.dcmread(path)


def get_position(dataset):
    return tuple(np.round(dataset.ImagePositionPatient, 3))


def decode_masks_by_position(seg):
    """Rebuild each slice's ids from the frames, with pydicom alone."""
    masks = {}
    for pixels, group in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
        position = get_position(group.PlanePositionSequence[0])
        masks[position] = (
            masks.get(position, 0) + pixels * group.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        )
    return masks


@pytest.mark.parametrize("kind", SERIES)
def test_frames_match_source_slices(tmp_path, kind, recwarn, caplog):
    slices = list(map(pydicom.dcmread, write_series(tmp_path / "ct", CT, **SERIES[kind])))

    seg = write_and_read_seg(zip_directory(tmp_path / "ct", tmp_path / "ct.zip"), tmp_path / "seg.dcm")

    np.testing.assert_equal(
        decode_masks_by_position(seg),
        {get_position(item): threshold_to_ids(item.pixel_array - 1024) for item in slices},
    )
    shared = seg.SharedFunctionalGroupsSequence[0]
    assert shared.PlaneOrientationSequence[0].ImageOrientationPatient == slices[0].ImageOrientationPatient
    assert shared.PixelMeasuresSequence[0].PixelSpacing == slices[0].PixelSpacing
    uids = {get_position(item): item.file_meta.MediaStorageSOPInstanceUID for item in slices}
    for group in seg.PerFrameFunctionalGroupsSequence:
        referenced = group.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        assert referenced == uids[get_position(group.PlanePositionSequence[0])]
    assert seg.PatientName == slices[0].get("PatientName", "")
    assert ("UIDs" in caplog.text) == (kind == "anonymised")
    assert "Secr" not in caplog.text + str([str(warning.message) for warning in recwarn])


def test_enhanced_source_frames_are_referenced_by_number(tmp_path):
    source = pydicom.dcmread(write_enhanced(tmp_path / "ct.dcm", CT))
    seg = write_and_read_seg(tmp_path / "ct.dcm", tmp_path / "seg.dcm")
    expected = {(-30, -40, -100 + 2.5 * index): threshold_to_ids(CT[..., index].T) for index in range(6)}
    np.testing.assert_equal(decode_masks_by_position(seg), expected)
    for group in seg.PerFrameFunctionalGroupsSequence:
        number = group.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber
        referenced = source.PerFrameFunctionalGroupsSequence[number - 1]
        assert get_position(referenced.PlanePositionSequence[0]) == get_position(group.PlanePositionSequence[0])


def test_segments_are_coded_automatic_and_in_the_source_study(tmp_path):
    source = pydicom.dcmread(write_series(tmp_path / "ct", CT)[0])
    seg = write_and_read_seg(tmp_path / "ct", tmp_path / "seg.dcm")
    assert (seg.StudyInstanceUID, seg.FrameOfReferenceUID) == (source.StudyInstanceUID, source.FrameOfReferenceUID)
    assert seg.PatientName == PATIENT_NAME
    assert [item.SegmentLabel for item in seg.SegmentSequence] == list(LABELS.names)
    assert {item.SegmentAlgorithmType for item in seg.SegmentSequence} == {"AUTOMATIC"}
    types = [item.SegmentedPropertyTypeCodeSequence[0] for item in seg.SegmentSequence]
    assert [item.CodeMeaning for item in types] == ["Kidney", "Neoplasm", "Tissue"]
    assert types[0].SegmentedPropertyTypeModifierCodeSequence[0].CodeMeaning == "Left"


@pytest.mark.parametrize("name", ["aorta", "gallbladder", "liver", "pancreas", "spleen", "stomach"])
def test_each_shipped_organ_has_its_own_code(name):
    assert get_segment_codes(name, is_lesion=False).property_type.meaning.lower() == name


def test_wall_is_coded_as_bladder_only_for_bladder_model():
    assert (
        get_segment_codes("wall", is_lesion=False, model_name="hbformer_bladder_mri_segmentation").property_type.meaning
        == "Bladder"
    )
    assert get_segment_codes("wall", is_lesion=False, model_name="colon").property_type.meaning == "Tissue"


@pytest.mark.parametrize("slices", [1, 6])
def test_empty_mask_is_written(tmp_path, slices):
    write_series(tmp_path / "ct", np.full((9, 7, slices), -1000))
    assert write_and_read_seg(tmp_path / "ct", tmp_path / "seg.dcm").pixel_array.max() == 0


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="dicom3tools is not installed")
@pytest.mark.parametrize("kind", [*SERIES, "enhanced"])
def test_dciodvfy_finds_no_error(tmp_path, kind):
    if kind == "enhanced":
        write_enhanced(tmp_path / "ct", CT)
    else:
        write_series(tmp_path / "ct", CT, **SERIES[kind])
    write_and_read_seg(tmp_path / "ct", tmp_path / "seg.dcm")
    report = subprocess.run(["dciodvfy", tmp_path / "seg.dcm"], capture_output=True, text=True, errors="replace")
    lines = report.stderr.splitlines()
    assert "Segmentation" in lines
    assert [line for line in lines if "Error" in line] == []


def test_non_dicom_source_and_missing_highdicom_are_errors(tmp_path, monkeypatch):
    nib.save(nib.Nifti1Image(CT, AXIAL), tmp_path / "ct.nii")
    with pytest.raises(OutputError, match="ct.nii"):
        write_and_read_seg(tmp_path / "ct.nii", tmp_path / "seg.dcm")
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(MissingDependencyError, match="highdicom"):
        write_and_read_seg(tmp_path / "ct.nii", tmp_path / "seg.dcm")


@pytest.mark.parametrize(
    ("keyword", "value", "expected"),
    [
        ("PatientSex", "U", ""),
        ("PatientSex", "f", "F"),
        ("PatientBirthDate", "19701340", ""),
        ("PatientBirthDate", "00000000", ""),
        ("PatientBirthDate", "1970-01-02", "19700102"),
        ("StudyDate", "02/01/2020", ""),
        ("StudyDate", "20200102\\20200103", ""),
        ("StudyTime", "12:30:05", "123005"),
        ("StudyTime", "256100", ""),
    ],
)
def test_malformed_patient_and_study_values_are_repaired_or_emptied(tmp_path, keyword, value, expected):
    for path in write_series(tmp_path / "ct", CT):
        set_raw_value(path, keyword, value)
    seg = write_and_read_seg(tmp_path / "ct", tmp_path / "seg.dcm")
    assert seg.get(keyword) == expected
    assert seg.PatientName == PATIENT_NAME


@pytest.mark.parametrize("index", [0, 3])
@pytest.mark.parametrize("noise", [1e-6, 5e-4])
def test_rounding_noise_in_image_plane_is_tolerated(tmp_path, index, noise):
    datasets = create_series_datasets(CT)
    datasets[index].ImageOrientationPatient[1] = noise
    datasets[index].PixelSpacing[0] = round(0.7 + noise, 6)
    save_datasets(tmp_path / "ct", datasets)
    seg = write_and_read_seg(tmp_path / "ct", tmp_path / "seg.dcm")
    expected = {get_position(dataset): threshold_to_ids(dataset.pixel_array - 1024) for dataset in datasets}
    np.testing.assert_equal(decode_masks_by_position(seg), expected)


def test_rounding_noise_in_per_frame_orientation_is_tolerated(tmp_path):
    dataset = pydicom.dcmread(write_enhanced(tmp_path / "ct.dcm", CT))
    del dataset.SharedFunctionalGroupsSequence[0].PlaneOrientationSequence
    for index, group in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        group.PlaneOrientationSequence = [pydicom.Dataset()]
        group.PlaneOrientationSequence[0].ImageOrientationPatient = [1, f"{index}e-6", 0, 0, 1, 0]
    dataset.save_as(tmp_path / "ct.dcm")
    assert len(decode_masks_by_position(write_and_read_seg(tmp_path / "ct.dcm", tmp_path / "seg.dcm"))) == 6
