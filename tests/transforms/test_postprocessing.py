import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, CropForegroundd, Flipd, Orientationd, Spacingd

from hbformer_components.io import Scan
from hbformer_components.io.monai_reader import tensor_from_scan
from hbformer_components.labels import Labels
from hbformer_components.transforms import DropChannelForLabeld, RemoveSmallComponentsd, RestoreInputGridd

LABELS = Labels(["organ", "tumour", "nodes"], lesions=[2], contains={"1": [2]}, one_piece=[1])
AFFINE = np.diag([2.0, 2.0, 2.0, 1.0])


def create_organ_mask():
    """Return a mask with a 216 ml organ, in voxels of 0.008 ml."""
    mask = np.zeros((160, 60, 60), np.uint8)
    mask[5:35, 5:35, 5:35] = 1
    return mask


def remove_components(mask):
    return RemoveSmallComponentsd("pred", LABELS)({"pred": tensor_from_scan(Scan(mask.copy()[None], AFFINE))})


@pytest.mark.parametrize(
    ("box", "label_id"),
    [
        pytest.param(np.s_[5:35, 5:35, 36:43], 1, id="continuation after a missed slice"),
        pytest.param(np.s_[40:45, 10:15, 10:15], 1, id="accessory spleen"),
        pytest.param(np.s_[80:94, 10:24, 10:24], 1, id="second kidney"),
        pytest.param(np.s_[90, 50, 50], 2, id="lesion"),
        pytest.param(np.s_[90, 50, 50], 3, id="structure that may be disconnected"),
    ],
)
def test_anatomy_remains(box, label_id):
    mask = create_organ_mask()
    mask[box] = label_id
    result = remove_components(mask)
    assert np.array_equal(result["pred"][0], mask)
    assert result["removed_components"] == []


@pytest.mark.parametrize(
    ("box", "voxel_count", "position"),
    [
        (np.s_[40:42, 10, 10], 2, [81, 20, 20]),
        (np.s_[80:85, 10:15, 10:15], 125, [164, 24, 24]),
        (np.s_[140:154, 10:24, 10:24], 14**3, [293, 33, 33]),
    ],
)
def test_specks_and_small_distant_components_are_removed_and_reported(box, voxel_count, position):
    mask = create_organ_mask()
    mask[box] = 1
    result = remove_components(mask)
    assert np.array_equal(result["pred"][0], create_organ_mask())
    (record,) = result["removed_components"]
    assert (record["name"], record["voxels"], record["position_ras_mm"]) == ("organ", voxel_count, position)


def test_nothing_is_removed_from_a_single_slice():
    mask = create_organ_mask()[..., 10:11]
    mask[90, 50] = 1
    assert np.array_equal(remove_components(mask)["pred"][0], mask)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("spatial_dims", [2, 3])
def test_restore_input_grid_inverts_spatial_transforms(seed, spatial_dims):
    random = np.random.default_rng(seed)
    mask = np.zeros((1, 14, 11, 9 if spatial_dims == 3 else 1), np.uint8)
    mask[:, 3:-2, 1:] = random.integers(1, 9, mask[:, 3:-2, 1:].shape)
    spacing = random.uniform(1, 3, 3)
    affine = np.diag([*spacing * random.choice([-1, 1], 3), 1])
    affine[:3, 3] = random.uniform(-50, 50, 3)
    original = tensor_from_scan(Scan(mask, affine, is_2d_image=spatial_dims == 2))
    transforms = [
        CropForegroundd("pred", "pred"),
        Orientationd("pred", "SAR" if spatial_dims == 3 else "AR", labels=(("L", "R"), ("P", "A"), ("I", "S"))),
        Spacingd("pred", [spacing[:spatial_dims].min() / 3] * spatial_dims, mode="nearest"),
        Flipd("pred", 0),
        RestoreInputGridd("pred"),
    ]
    restored = Compose(transforms)({"pred": original.clone()})["pred"]
    assert np.array_equal(restored, original)
    assert np.allclose(restored.affine, affine)


def test_channel_is_dropped_only_under_monai_label():
    data = {"pred": MetaTensor(torch.zeros(1, 4, 5))}
    assert DropChannelForLabeld("pred")(data)["pred"].shape == (1, 4, 5)
    assert DropChannelForLabeld("pred")(data | {"result_dtype": "uint8"})["pred"].shape == (4, 5)
