import pydicom
import pytest
from pydicom.uid import MRImageStorage, PositronEmissionTomographyImageStorage, SecondaryCaptureImageStorage

from hbformer_components.errors import IncompatibleInputError
from hbformer_components.io import Scan, check_modality, find_scans, read_scan
from tests.dicom_files import AXIAL, create_random_ct, find_sample_file, write_enhanced, write_series

CT = create_random_ct()
PET = {"Modality": "PT", "SOPClassUID": PositronEmissionTomographyImageStorage}
MR = {"Modality": "MR", "SOPClassUID": MRImageStorage}


def create_image_type(*terms):
    return {"ImageType": ["DERIVED", "SECONDARY", *terms]}


def assert_verdict(path, modality, *, is_accepted):
    """Assert that discovery and `check_modality` agree with `is_accepted`."""
    result = find_scans([path], modality=modality)
    assert (len(result.sources), len(result.skipped)) == ((1, 0) if is_accepted else (0, 1))
    scan = read_scan(path)
    check_modality(scan, None)
    if is_accepted:
        check_modality(scan, modality)
    else:
        with pytest.raises(IncompatibleInputError) as caught:
            check_modality(scan, modality)
        assert str(caught.value) == result.skipped[0].reason


@pytest.mark.parametrize(
    "attributes",
    [
        PET,
        MR,
        MR | {"Modality": ""},
        {"RescaleType": "MGML"},
        {"RescaleType": "Z_EFF"},
        create_image_type("AXIAL", "IODINE"),
        create_image_type("AXIAL", "MAT_SPECIFIC"),
        create_image_type("AXIAL", "CT_SOM5 MIP"),
        create_image_type("REFORMATTED", "MIP"),
        create_image_type("PERFUSION"),
        create_image_type("AXIAL", "CBF"),
    ],
    ids=str,
)
def test_series_that_is_not_plain_ct_is_skipped(tmp_path, attributes):
    write_series(tmp_path, CT, **attributes)
    assert_verdict(tmp_path, "CT", is_accepted=False)


@pytest.mark.parametrize(
    "attributes",
    [
        {"RescaleType": "HU"},
        {"RescaleType": "US"},
        {"ImageType": None, "Modality": None},
        {"Modality": "OT", "SOPClassUID": SecondaryCaptureImageStorage},
        {"ImageType": ["ORIGINAL", "PRIMARY", "PERFUSION", "NONE"]},
        create_image_type(),
        create_image_type("AXIAL", "CT_SOM5 MPR"),
        create_image_type("REFORMATTED", "AVERAGE"),
        create_image_type("AXIAL", "VMI"),
    ],
    ids=str,
)
def test_plain_and_reformatted_ct_is_accepted(tmp_path, attributes):
    write_series(tmp_path, CT, **attributes)
    assert_verdict(tmp_path, "CT", is_accepted=True)


@pytest.mark.parametrize(
    ("attributes", "is_accepted"), [(MR, True), ({}, False), (MR | create_image_type("MIP_COR"), False)]
)
def test_mr_bundle_accepts_only_mr_slices(tmp_path, attributes, is_accepted):
    write_series(tmp_path, CT, **attributes)
    assert_verdict(tmp_path, "MRI", is_accepted=is_accepted)


@pytest.mark.parametrize(
    ("sequence", "keyword", "value", "is_accepted"),
    [
        ("CTImageFrameTypeSequence", "FrameType", ["DERIVED", "PRIMARY", "VOLUME", "NONE"], True),
        ("CTImageFrameTypeSequence", "FrameType", ["DERIVED", "PRIMARY", "VOLUME", "RCBV"], False),
        ("CTImageFrameTypeSequence", "VolumeBasedCalculationTechnique", "MAX_IP", False),
        ("PixelValueTransformationSequence", "RescaleType", "MGML", False),
    ],
)
def test_functional_groups_of_enhanced_ct_are_checked(tmp_path, sequence, keyword, value, is_accepted):
    dataset = pydicom.dcmread(write_enhanced(tmp_path / "ct.dcm", CT))
    for group in dataset.PerFrameFunctionalGroupsSequence:
        group.setdefault(sequence, [pydicom.Dataset()])
        group[sequence][0].update({keyword: value})
    dataset.save_as(tmp_path / "ct.dcm")
    assert_verdict(tmp_path, "CT", is_accepted=is_accepted)


@pytest.mark.parametrize(
    ("name", "is_accepted"), [("explicit_VR-UN.dcm", True), ("eCT_Supplemental.dcm", False), ("MR_small.dcm", False)]
)
def test_real_files_are_checked(name, is_accepted):
    assert_verdict(find_sample_file(name), "CT", is_accepted=is_accepted)


def test_pet_of_pet_ct_study_is_skipped_and_names_do_not_change(tmp_path):
    write_series(tmp_path / "study", CT, prefix="CT", SeriesNumber=2, StudyInstanceUID="1.2.3")
    write_series(tmp_path / "study", CT, prefix="PT", SeriesNumber=3, StudyInstanceUID="1.2.3", **PET)
    result = find_scans([tmp_path], modality="CT")
    assert [source.name for source in result.sources] == ["study_2"]
    assert [skipped.path.name[:2] for skipped in result.skipped] == ["PT"]
    assert [source.name for source in find_scans([tmp_path]).sources] == ["study_2", "study_3"]


def test_scan_without_modality_is_accepted():
    check_modality(Scan(CT[None], AXIAL), "CT")
