import logging
import traceback

import numpy as np
import pytest

from hbformer_components.errors import UserError
from hbformer_components.io import find_scans, read_scan, write_dicom_seg
from hbformer_components.labels import Labels
from tests.dicom_files import create_random_ct, set_raw_value, write_series

pytest.importorskip("highdicom")

CT = create_random_ct((9, 7, 3))
MARKER = "Leaked"
OPTIONAL_KEYWORDS = [
    *("PatientBirthDate", "PatientSex", "PatientName", "PatientID", "PatientAge", "PatientWeight"),
    *("StudyDate", "StudyTime", "AcquisitionTime", "AcquisitionNumber", "AccessionNumber", "StudyID"),
    *("SpecificCharacterSet", "SeriesNumber", "StudyInstanceUID", "SeriesInstanceUID", "SpacingBetweenSlices"),
]
REQUIRED_KEYWORDS = [
    *("ImagePositionPatient", "RescaleSlope", "NumberOfFrames", "Modality", "RescaleType"),
    *("PhotometricInterpretation", "SOPClassUID"),
]


@pytest.mark.parametrize("keyword", OPTIONAL_KEYWORDS + REQUIRED_KEYWORDS)
def test_malformed_value_reaches_no_message_warning_or_log(tmp_path, keyword, caplog, recwarn):
    prefix = "MONOCHROME" if keyword == "PhotometricInterpretation" else ""
    for path in write_series(tmp_path / "ct", CT):
        set_raw_value(path, keyword, prefix + MARKER * 12)
    recwarn.clear()
    caplog.clear()
    caplog.set_level(logging.DEBUG)

    messages = [repr(find_scans([tmp_path / "ct"], modality="CT"))]
    try:
        scan = read_scan(tmp_path / "ct")
        write_dicom_seg(np.ones(CT.shape, np.uint8), scan, tmp_path / "ct", Labels(["liver"]), tmp_path / "seg.dcm")
    except UserError as error:
        messages += traceback.format_exception(error)

    messages += [caplog.text, *(str(warning.message) for warning in recwarn)]
    assert MARKER.lower() not in "".join(messages).lower()
    if keyword in OPTIONAL_KEYWORDS:
        assert (tmp_path / "seg.dcm").exists(), messages
