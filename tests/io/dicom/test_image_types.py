import numpy as np
import pytest
from pydicom.uid import MRImageStorage, SecondaryCaptureImageStorage

from hbformer_components.errors import InputError
from hbformer_components.io import find_scans, read_scan
from tests.dicom_files import create_random_ct, write_series
from tests.phantoms import create_phantom

MR = {"Modality": "MR", "SOPClassUID": MRImageStorage}
PHILIPS_SUMMARY = {"ImageType": ["DERIVED", "SECONDARY", "REF_SURVIEW"], "SOPClassUID": SecondaryCaptureImageStorage}
SIEMENS_MOSAIC = MR | {"ImageType": ["ORIGINAL", "PRIMARY", "M", "ND", "MOSAIC"]}
UNSIGNED_MONOCHROME1 = {
    "PhotometricInterpretation": "MONOCHROME1",
    "PixelRepresentation": 0,
    "BitsStored": 12,
    "HighBit": 11,
}
PHANTOM = create_phantom()[0]


@pytest.mark.parametrize(("attributes", "name"), [(PHILIPS_SUMMARY, "summary"), (SIEMENS_MOSAIC, "mosaic")])
def test_exam_summary_and_mosaic_are_skipped_by_name(tmp_path, attributes, name):
    path = write_series(tmp_path, create_random_ct((9, 7, 1)), **attributes)[0]
    result = find_scans([tmp_path])
    assert not result.sources
    assert name in result.skipped[0].reason
    with pytest.raises(InputError, match=name):
        read_scan(path)


@pytest.mark.parametrize("attributes", [MR, {}], ids=["MR", "CT"])
def test_monochrome1_is_inverted(tmp_path, attributes):
    inverted_stored_values = 4095 - (PHANTOM + 1024)
    write_series(tmp_path, inverted_stored_values - 1024, **UNSIGNED_MONOCHROME1, **attributes)
    np.testing.assert_array_equal(read_scan(tmp_path).voxels[0], PHANTOM)


def test_monochrome1_ct_in_hounsfield_units_is_not_inverted(tmp_path):
    write_series(tmp_path, PHANTOM, **UNSIGNED_MONOCHROME1)
    np.testing.assert_array_equal(read_scan(tmp_path).voxels[0], PHANTOM)
