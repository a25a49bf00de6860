"""Edits of `inference.json` alone change the result."""

import nibabel as nib
import numpy as np
import pytest

from hbformer_components import Segmenter, segment
from hbformer_components.errors import ConfigError
from tests.phantoms import AFFINE, create_phantom, create_threshold_bundle, edit_config, save_nifti

IMAGE, MASK = create_phantom()


@pytest.fixture
def bundle(tmp_path):
    return create_threshold_bundle(tmp_path / "bundle")


def append_transforms(bundle, key, *transforms):
    entry = bundle.read_config("inference")[key]
    edit_config(bundle, "inference", **{key: entry | {"transforms": [*entry["transforms"], *transforms]}})


def segment_phantom(bundle, tmp_path, **options):
    segment(save_nifti(tmp_path / "ct.nii", IMAGE), bundle.root, tmp_path / "out", report=False, **options)
    return nib.load(tmp_path / "out/ct_seg.nii.gz")


def test_remove_small_objects_changes_the_written_mask(bundle, tmp_path):
    min_size = int(np.sum(MASK == 2)) + 10
    append_transforms(
        bundle, "postprocessing", {"_target_": "RemoveSmallObjectsd", "keys": "pred", "min_size": min_size}
    )
    assert np.array_equal(segment_phantom(bundle, tmp_path).dataobj, np.where(MASK == 2, 0, MASK))


def test_spacing_changes_the_mask_and_keeps_the_input_grid(bundle, tmp_path):
    append_transforms(
        bundle, "preprocessing", {"_target_": "Spacingd", "keys": "image", "pixdim": [4.5, 4.5, 5], "mode": "nearest"}
    )
    mask = segment_phantom(bundle, tmp_path, probabilities=True)
    assert mask.shape == IMAGE.shape
    assert np.allclose(mask.affine, AFFINE)
    assert 0.93 < np.mean(np.asarray(mask.dataobj) == MASK) < 0.995
    assert np.allclose(np.argwhere(mask.dataobj).mean(0), np.argwhere(MASK).mean(0), atol=0.6)
    assert np.array_equal(nib.load(tmp_path / "out/ct_prob.nii.gz").get_fdata().argmax(3), mask.dataobj)


def test_stock_invertd_restores_the_grid_once(bundle):
    append_transforms(bundle, "preprocessing", {"_target_": "Flipd", "keys": "image", "spatial_axis": 0})
    inverter = {"_target_": "Invertd", "keys": "pred", "transform": "@preprocessing", "orig_keys": "image"}
    edit_config(bundle, "inference", postprocessing=inverter)
    assert np.array_equal(Segmenter(bundle.root)(IMAGE, AFFINE).mask, MASK)


def test_measurements_use_the_untransformed_intensities(bundle):
    expected = Segmenter(bundle.root)(IMAGE, AFFINE).measurements["lesions"][0]["mean_intensity"]
    append_transforms(bundle, "preprocessing", {"_target_": "ShiftIntensityd", "keys": "image", "offset": 5})
    assert Segmenter(bundle.root)(IMAGE, AFFINE).measurements["lesions"][0]["mean_intensity"] == pytest.approx(
        expected, abs=0.5
    )


def test_stock_inferer_works_with_stock_transforms(bundle):
    window = {"a_min": -40, "a_max": 160, "b_min": 0, "b_max": 1, "clip": True}
    append_transforms(bundle, "preprocessing", {"_target_": "ScaleIntensityRanged", "keys": "image", **window})
    inferer = {"_target_": "SliceInferer", "roi_size": [32, 32], "spatial_dim": 2}
    edit_config(bundle, "inference", inferer=inferer, postprocessing=None)
    with pytest.raises(ConfigError, match="postprocessing"):
        Segmenter(bundle.root)(IMAGE, AFFINE)
    edit_config(bundle, "inference", postprocessing={"_target_": "AsDiscreted", "keys": "pred", "argmax": True})
    assert np.array_equal(Segmenter(bundle.root)(IMAGE, AFFINE).mask, MASK)


@pytest.mark.parametrize(("class_name", "keys"), [("RandFlipd", ["image"]), ("Flipd", ["image", "label"])])
def test_preprocessing_must_be_deterministic_and_use_only_the_image(bundle, class_name, keys):
    append_transforms(bundle, "preprocessing", {"_target_": class_name, "keys": keys})
    with pytest.raises(ConfigError, match=class_name):
        Segmenter(bundle.root)


@pytest.mark.parametrize(
    ("key", "transform"),
    [
        ("postprocessing", {"_target_": "AsDiscreted", "keys": "pred", "argmax": True}),
        ("postprocessing", {"_target_": "Activationsd", "keys": "pred", "softmax": True}),
        ("preprocessing", {"_target_": "NormalizeIntensityd", "keys": "image"}),
    ],
)
def test_transform_that_repeats_a_step_of_the_inferer_is_rejected(bundle, key, transform):
    append_transforms(bundle, key, transform)
    with pytest.raises(ConfigError, match=transform["_target_"]):
        Segmenter(bundle.root)
