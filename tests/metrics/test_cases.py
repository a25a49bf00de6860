import pickle

import numpy as np
import pytest
import torch
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_iou, compute_surface_dice
from scipy import ndimage

from hbformer_components.labels import Labels
from hbformer_components.metrics import compute_dice_scores, score_case
from tests.random_masks import create_mask_pair

LABELS = Labels(["liver", "tumour"], lesions=[2], contains={"1": [2]})
SPACINGS = [(1, 1, 1), (0.7, 0.9, 3.0), (2.0, 0.5, 1.0), (0.4, 0.4, 0.4)]


def create_box_mask(*boxes, shape=(40, 40, 12), label_id=2):
    mask = np.zeros(shape, np.uint8)
    for box in boxes:
        mask[box] = label_id
    return mask


def compute_monai_scores(pred, ref, spacing):
    pair = [torch.from_numpy(mask.copy())[None, None] for mask in (pred, ref)]
    options = {"include_background": True, "spacing": [float(step) for step in spacing]}
    return [
        compute_dice(*pair).item(),
        compute_iou(*(mask.float() for mask in pair)).item(),
        compute_hausdorff_distance(*pair, percentile=95, **options).item(),
        compute_surface_dice(*pair, class_thresholds=[2.0], **options).item(),
    ]


@pytest.mark.parametrize("slice_count", [11, 1])
@pytest.mark.parametrize("seed", range(8))
def test_scores_match_monai(seed, slice_count):
    pred, ref = create_mask_pair(seed, (23, 18, slice_count))
    spacing = SPACINGS[seed % 4]
    case = score_case("a", pred, ref, LABELS, spacing)
    for label_id, scores in case.structures.items():
        pair = [np.isin(mask, LABELS.get_member_ids(label_id)).squeeze() for mask in (pred, ref)]
        actual = [scores.overlap.dice, scores.overlap.iou, scores.hd95, scores.surface_dice]
        assert actual == pytest.approx(compute_monai_scores(*pair, spacing[: pair[0].ndim]), rel=1e-5)
        assert scores.overlap.pixel_accuracy == pytest.approx(np.mean(pair[0] == pair[1]))
    assert compute_dice_scores(pred, ref, LABELS) == case.dice


@pytest.mark.parametrize("seed", range(4))
def test_transunet_distance_pools_both_directions_in_voxels(seed):
    pred, ref = create_mask_pair(seed)
    pred_surface, ref_surface = ((mask == 2) & ~ndimage.binary_erosion(mask == 2) for mask in (pred, ref))
    pred_to_ref = ndimage.distance_transform_edt(~ref_surface)[pred_surface]
    ref_to_pred = ndimage.distance_transform_edt(~pred_surface)[ref_surface]
    distances = np.concatenate([pred_to_ref, ref_to_pred])
    surfaces = score_case("a", pred, ref, LABELS, SPACINGS[seed]).structures[2].surfaces
    assert surfaces.transunet_hd95 == pytest.approx(np.percentile(distances, 95))


@pytest.mark.parametrize("axis", range(3))
def test_slice_dice_counts_empty_slices_as_one(axis):
    pred, ref = (np.pad(mask, 2) for mask in create_mask_pair(axis))
    pairs = zip(np.moveaxis(pred == 2, axis, 0), np.moveaxis(ref == 2, axis, 0), strict=True)
    expected = np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) if (a | b).any() else 1 for a, b in pairs])
    assert score_case("a", pred, ref, LABELS, None, slice_axis=axis).structures[2].slice_dice == pytest.approx(expected)


@pytest.mark.parametrize(("axis", "distance_mm"), [(0, 1.0), (1, 1.6), (2, 6.0)])
def test_shifted_cube_on_an_anisotropic_grid(axis, distance_mm):
    ref = create_box_mask(np.s_[2:10, 2:10, 2:10])
    scores = score_case("a", np.roll(ref, 2, axis), ref, LABELS, (0.5, 0.8, 3.0)).structures[2]
    assert (scores.overlap.dice, scores.overlap.iou, scores.overlap.volume_error) == (0.75, 0.6, 0)
    assert scores.hd95 == pytest.approx(distance_mm)
    assert (scores.surface_dice == 1) == (distance_mm <= 2)


def test_missed_spurious_and_absent_structures():
    labels = Labels(["missed", "spurious", "absent"])
    pred = create_box_mask(np.s_[:3, :3, :3], label_id=2)
    ref = create_box_mask(np.s_[:3, :3, :3], label_id=1)
    case = score_case("a", pred, ref, labels, (1, 1, 1))
    assert case.dice == compute_dice_scores(pred, ref, labels) == {1: 0, 2: 0}
    assert [(s.overlap.missed, s.overlap.spurious, s.hd95, s.surface_dice) for s in case.structures.values()] == [
        (True, False, None, 0),
        (False, True, None, 0),
        (False, False, None, None),
    ]


def test_missing_prediction_scores_zero_and_pickles():
    case = score_case("a", None, create_box_mask(np.s_[:3, :3, :3]), LABELS, None)
    assert (case.has_prediction, case.dice, case.unit) == (False, {1: 0, 2: 0}, "px")
    assert [lesion.outcome for lesion in case.lesions] == ["missed"]
    assert pickle.loads(pickle.dumps(case)) == case


def test_lesions_are_matched_by_voxel_overlap():
    ref = create_box_mask(np.s_[0:20, 0, 0], np.s_[0, 0:20, 0], np.s_[30:34, 30:34, 5], np.s_[30:34, 36:38, 5])
    pred = create_box_mask(np.s_[10:15, 10, 0], np.s_[30:34, 30:38, 5])
    lesions = score_case("a", pred, ref, LABELS, (0.5, 0.5, 3)).lesions
    assert [(lesion.outcome, lesion.voxels, lesion.dice) for lesion in lesions] == [
        ("missed", 39, 0),
        ("found", 16, 2 / 3),
        ("found", 8, 0.4),
        ("false positive", 5, 0),
    ]
    assert (lesions[-1].diameter, lesions[-1].centre) == (2.5, (12, 10, 0))


def test_shape_mismatch_raises():
    with pytest.raises(ValueError, match=r"\(4, 2, 1\).*\(2, 4, 1\)"):
        compute_dice_scores(np.zeros((4, 2, 1), np.uint8), np.zeros((2, 4, 1), np.uint8), LABELS)
