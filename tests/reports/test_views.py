import json
from dataclasses import replace

import numpy as np
import pytest
from nibabel import orientations
from PIL import Image

from hbformer_components.io.scan import IMAGE_2D_AFFINE, Scan
from hbformer_components.labels import get_label_colour
from hbformer_components.reports import ScanViews, get_slices_per_scan, render_scan, write_preview

WINDOW = (0, 200)


def find_outline_centre(image, label_id):
    """Return the mean (right, down) position of an id's colour, as fractions of the image size."""
    positions = np.argwhere((np.asarray(image)[..., :3] == get_label_colour(label_id)).all(axis=-1))
    return tuple((positions.mean(axis=0)[::-1] + 0.5) / image.size)


@pytest.mark.parametrize(
    ("plane", "letters", "size", "liver"),
    [
        ("axial", "ALPR", [256, 128], (0.25, 0.25)),
        ("coronal", "SLIR", [256, 160], (0.25, 0.5)),
        ("sagittal", "SPIA", [205, 256], (0.25, 0.5)),
    ],
)
def test_radiological_view(scan, mask, labels, plane, letters, size, liver):
    views = render_scan(scan, mask, labels, window=WINDOW, plane=plane)
    image = views.slices[views.start].layers.flatten()
    assert (views.letters, views.size) == (letters, size)
    assert find_outline_centre(image, 1) == pytest.approx(liver, abs=0.01)
    assert image.getpixel(tuple(np.multiply(find_outline_centre(image, 2), size).astype(int).tolist()))[0] > 240


@pytest.mark.parametrize("codes", ["LPS", "SAR", "PIL"])
def test_views_are_independent_of_axis_order(scan, mask, labels, codes):
    transform = orientations.axcodes2ornt(codes)
    transform = orientations.ornt_transform(orientations.io_orientation(scan.affine), transform)
    voxels, reoriented = (orientations.apply_orientation(array, transform) for array in (scan.voxels[0], mask))
    other = Scan(voxels[None], scan.affine @ orientations.inv_ornt_aff(transform, mask.shape))
    actual = render_scan(other, reoriented, labels, window=None)
    expected = render_scan(scan, mask, labels, window=None)
    assert (actual.slices, actual.start, actual.close_ups[1]) == (
        expected.slices,
        expected.start,
        expected.close_ups[1],
    )


def test_each_lesion_has_a_centred_close_up_and_its_slice_on_the_slider(scan, mask, labels):
    views = render_scan(scan, mask, labels, window=WINDOW, max_slices=4)
    assert [view.slice_number for view in views.close_ups] == [7, 14]
    assert {7, 14} <= {view.slice_number for view in views.slices}
    assert len(views.slices) <= 4
    assert find_outline_centre(views.close_ups[0].layers.flatten(), 2) == pytest.approx((0.5, 0.5), abs=0.05)
    assert ScanViews.from_json(json.loads(json.dumps(views.to_json()))) == views


@pytest.mark.parametrize("max_slices", [2, 4, 19])
def test_limit_slices_keeps_the_start_and_the_close_ups(scan, mask, labels, max_slices):
    views = render_scan(scan, mask, labels, window=WINDOW)
    limited = views.limit_slices(max_slices)
    assert len(limited.slices) <= max_slices
    assert limited.slices[limited.start] == views.slices[views.start]
    assert {view.slice_number for view in limited.close_ups} <= {view.slice_number for view in limited.slices}


def test_close_ups_are_capped(scan, mask, labels):
    mask[::4, :30:4, ::4] = 2
    views = render_scan(scan, mask, labels, window=WINDOW)
    assert (views.lesions, len(views.close_ups)) == (642, 12)


def test_missed_lesions_come_first(scan, mask, labels):
    pred = mask.copy()
    pred[:, :, 13] = 0
    pred[5, 5, 5] = 2
    views = render_scan(scan, pred, labels, window=WINDOW, reference=mask)
    assert [view.caption.split(":")[0] for view in views.close_ups] == ["Missed", "False positive", "Found"]
    assert views.slices[views.start].slice_number == 14


def test_colour_image_stays_upright_and_has_no_letters(labels):
    voxels = np.zeros((3, 40, 20, 1), np.uint8)
    voxels[0, 30:, :10] = 200
    scan = Scan(voxels, IMAGE_2D_AFFINE, has_spacing=False, is_2d_image=True)
    views = render_scan(scan, np.zeros((40, 20, 1), np.uint8), labels, window=None)
    assert (views.letters, views.size, views.legend) == (None, [160, 80], [])
    assert views.slices[0].layers.flatten().getpixel((140, 20))[:3] == pytest.approx((200, 0, 0), abs=8)


def test_single_slice_is_shown_in_its_own_plane(scan, mask, labels):
    views = render_scan(replace(scan, voxels=scan.voxels[:, 40:41]), mask[40:41], labels, window=None)
    assert (views.plane, views.slice_count) == ("sagittal", 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, np.nan])
def test_blank_scan_is_black(labels, value):
    scan = Scan(np.full((1, 8, 8, 50), value, np.float32), np.eye(4))
    views = render_scan(scan, np.zeros((8, 8, 50), np.uint8), labels, window=None, max_slices=5)
    assert [view.slice_number for view in views.slices] == [6, 16, 26, 36, 46]
    assert views.slices[0].layers.flatten().convert("L").getextrema() == pytest.approx((0, 0), abs=2)


def test_preview_has_a_legend_beside_the_slice(scan, mask, labels, tmp_path):
    write_preview(render_scan(scan, mask, labels, window=WINDOW), tmp_path / "a_preview.png")
    with Image.open(tmp_path / "a_preview.png") as image:
        legend = image.crop((512, 0, *image.size))
    assert {get_label_colour(1), get_label_colour(2)} <= {colour for _, colour in legend.getcolors(10_000)}


def test_larger_batches_get_fewer_slices():
    assert [get_slices_per_scan(count) for count in (0, 1, 200, 500, 5000)] == [32, 32, 10, 4, 4]
