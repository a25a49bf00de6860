import json
import tracemalloc

import numpy as np
import pytest
from nibabel import orientations

from hbformer_components.io.scan import IMAGE_2D_AFFINE, Scan
from hbformer_components.labels import Labels
from hbformer_components.morphology.measurements import build_measurement_rows, measure_mask

LABELS = Labels(["liver", "tumour"], lesions=[2], contains={"1": [2]})


@pytest.mark.parametrize("codes", ["RAS", "LPS", "SAR", "PIL"])
def test_ellipsoid_measurements_are_independent_of_orientation(codes):
    x, y, z = np.ogrid[:60, :50, :30]
    mask = np.ones((60, 50, 30), np.uint8)
    mask[((x - 30) * 0.5 / 8) ** 2 + ((y - 20) * 0.8 / 5) ** 2 + ((z - 15) * 2 / 20) ** 2 <= 1] = 2
    affine = np.array([[0.5, 0, 0, -100], [0, 0.8, 0, 10], [0, 0, 2, 300], [0, 0, 0, 1]])
    reorientation = orientations.ornt_transform(orientations.io_orientation(affine), orientations.axcodes2ornt(codes))
    affine = affine @ orientations.inv_ornt_aff(reorientation, mask.shape)
    mask = orientations.apply_orientation(mask, reorientation)

    result = measure_mask(Scan(np.where(mask == 2, -40, 90).astype(np.int16)[None], affine), mask, LABELS, mask * 102)
    (lesion,) = result.lesions
    assert result.structures[0].volume_ml == pytest.approx(72)
    assert lesion.volume_ml == result.structures[1].volume_ml == pytest.approx(4 / 3 * np.pi * 0.8, rel=0.02)
    assert lesion.diameter_mm == pytest.approx(16, abs=0.5)
    assert lesion.position_ras_mm == [-85, 26, 330]
    assert (lesion.mean_intensity, lesion.confidence) == (-40, 0.8)


def test_gantry_tilt_leaves_volume_unchanged():
    affine = np.eye(4)
    affine[1, 2] = 0.5
    mask = np.ones((10, 10, 10), np.uint8)
    assert measure_mask(Scan(mask[None], affine), mask, LABELS).structures[0].volume_ml == 1


def test_2d_image_is_measured_in_pixels():
    mask = np.zeros((20, 10, 1), np.uint8)
    mask[1, 1] = 2
    mask[5:12, 4] = 2
    scan = Scan(np.full((3, 20, 10, 1), np.nan, np.float32), IMAGE_2D_AFFINE, has_spacing=False, is_2d_image=True)
    content = json.loads(json.dumps(measure_mask(scan, mask, LABELS).to_json(), allow_nan=False))
    assert content["unit"] == "px"
    assert "pixels" in content["note"]
    rows = build_measurement_rows("a", content)
    assert [(row["structure"], row["lesion"], row["voxels"], row.get("diameter_px")) for row in rows] == [
        ("liver", None, 8, None),
        ("tumour", None, 8, None),
        ("tumour", 1, 7, 7),
        ("tumour", 2, 1, 1),
    ]
    assert (rows[2]["index_x"], rows[2]["index_y"]) == (8, 4)
    assert not [key for row in rows for key in row if key.endswith(("_mm", "_ml"))]


def test_distant_lesions_need_less_memory_than_the_mask():
    mask = np.zeros((200, 200, 100), np.uint8, order="F")
    mask[0, 0, 0] = mask[-1, -1, -1] = 2
    tracemalloc.start()
    result = measure_mask(Scan(mask[None], np.eye(4)), mask, LABELS, mask)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(result.lesions) == 2
    assert peak < mask.nbytes / 4
