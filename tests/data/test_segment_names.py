import json

import numpy as np
import pytest

from hbformer_components.data import find_cases
from hbformer_components.data.cases import CaseReader, convert_to_case
from hbformer_components.errors import LabelError
from hbformer_components.io import read_scan, write_seg_nrrd
from hbformer_components.labels import Labels
from tests.phantoms import create_phantom, save_nifti

LABELS = Labels(["liver", "tumour"])
IMAGE, MASK = create_phantom()


def submit_mask(studies, values, segments, suffix=".nii.gz"):
    """Store a mask as MONAI Label's datastore does, and return what its trainer would pass on."""
    image = save_nifti(studies / "scan.nii.gz", IMAGE)
    mask = studies / "labels" / "final" / f"scan{suffix}"
    if suffix == ".nrrd":
        write_seg_nrrd(np.array(values, np.uint8)[MASK], read_scan(image), Labels(["Tumor", "Liver"]), mask)
    else:
        save_nifti(mask, np.array(values, np.uint8)[MASK])
    info = {"name": mask.name} | ({"label_info": segments} if segments else {})
    (studies / "datastore_v2.json").write_text(json.dumps({"objects": {"scan": {"labels": {"final": {"info": info}}}}}))
    return {"image": str(image), "label": str(mask)}


def create_segments(**indices):
    return [{"name": name, "idx": index} for name, index in indices.items()]


@pytest.mark.parametrize(
    ("values", "segments", "ids"),
    [
        pytest.param([0, 1, 2], None, [0, 1, 2], id="no names"),
        pytest.param([0, 2, 1], create_segments(Tumor=1, Liver=2), [0, 1, 2], id="reordered"),
        pytest.param([0, 0, 1], create_segments(tumour=1), [0, 0, 2], id="one deleted"),
        pytest.param([0, 0, 2], create_segments(aorta=1, tumour=2), [0, 0, 2], id="empty unknown segment"),
        pytest.param([1, 2, 3], create_segments(aorta=1, liver=2, tumour=3), [0, 1, 2], id="segments of another model"),
        pytest.param([0, 1, 2], create_segments(liver=2, tumour=3), [0, 1, 2], id="after a background segment"),
        pytest.param([0, 5, 0], [{"name": "liver", "segmentIndex": 5}], [0, 1, 0], id="OHIF"),
    ],
)
def test_segments_are_matched_by_name(tmp_path, values, segments, ids):
    case = convert_to_case(submit_mask(tmp_path, values, segments))
    np.testing.assert_array_equal(CaseReader(LABELS)(case).mask, np.array(ids)[MASK])


def test_seg_nrrd_names_take_precedence_over_the_datastore(tmp_path):
    case = convert_to_case(submit_mask(tmp_path, [0, 2, 1], create_segments(liver=1, tumour=2), ".nrrd"))
    np.testing.assert_array_equal(CaseReader(LABELS)(case).mask, MASK)


@pytest.mark.parametrize(
    ("values", "segments", "message"),
    [
        ([0, 1, 2], create_segments(liver=1, Segment_2=2), "Segment_2"),
        ([0, 2, 2], create_segments(liver=2, tumour=3), "scan"),
        ([0, 1, 2], create_segments(liver=1), "value 2"),
    ],
)
def test_unmatched_segment_is_an_error(tmp_path, values, segments, message):
    with pytest.raises(LabelError, match=message):
        CaseReader(LABELS)(convert_to_case(submit_mask(tmp_path, values, segments)))


def test_dataset_masks_with_different_segment_orders_are_matched_by_name(tmp_path):
    for name, values, segments in (("a", [0, 1, 2], ["liver", "tumour"]), ("b", [0, 2, 1], ["Tumor", "Liver"])):
        scan = read_scan(save_nifti(tmp_path / "images" / f"{name}.nii", IMAGE))
        write_seg_nrrd(np.array(values, np.uint8)[MASK], scan, Labels(segments), tmp_path / f"labels/{name}.seg.nrrd")
    for case in find_cases(tmp_path).cases:
        np.testing.assert_array_equal(CaseReader(LABELS, {"1": 1, "2": 2})(case).mask, MASK)


def test_structure_without_a_segment_is_not_annotated(tmp_path):
    case = convert_to_case(submit_mask(tmp_path, [0, 0, 1], create_segments(tumour=1)))
    assert CaseReader(LABELS).find_annotated_ids(case) == {2}
