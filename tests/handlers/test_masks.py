"""The masks that `evaluate --save-masks` writes."""

import json

import numpy as np
import pytest
from PIL import Image

from hbformer_components.bundle.running import run_bundle
from hbformer_components.commands.score import score_masks
from tests.phantoms import create_phantom, create_threshold_bundle, load_nifti, save_nifti, write_dataset

IMAGE, MASK = create_phantom()


@pytest.fixture
def evaluate(tmp_path):
    bundle = create_threshold_bundle(tmp_path / "bundle")

    def run(**options):
        directories = {"dataset_dir": tmp_path / "data", "output_dir": tmp_path / "out"}
        run_bundle(bundle, ["train", "evaluate"], **directories, save_masks=True, report=False, cases="all", **options)

    return run


def test_edited_mask_is_replaced_only_with_overwrite(evaluate, tmp_path):
    write_dataset(tmp_path / "data", 2)
    evaluate()
    mask_path = save_nifti(tmp_path / "out/masks/0_seg.nii.gz", 0 * MASK)
    evaluate()
    assert not load_nifti(mask_path).any()
    assert np.array_equal(load_nifti(mask_path.with_name("0_seg_hbformer.nii.gz")), MASK)
    evaluate(overwrite=True)
    assert np.array_equal(load_nifti(mask_path), MASK)


def test_stack_is_saved_as_png_files_that_score_can_pair(evaluate, tmp_path):
    pixels = np.clip((IMAGE + 40) * (255 / 200), 0, 255).astype(np.uint8)
    for role, array in (("images", pixels), ("labels", MASK)):
        for patient in ("p1", "p2"):
            (tmp_path / "data" / role / patient).mkdir(parents=True)
            for index in range(3):
                Image.fromarray(array[..., index].T).save(tmp_path / "data" / role / patient / f"slice{index}.png")
    evaluate()
    assert len(list((tmp_path / "out/masks").rglob("*_seg.png"))) == 6
    score_masks(tmp_path / "out/masks", tmp_path / "data", tmp_path / "scores", bundle=tmp_path / "bundle")
    expected, actual = (json.loads((tmp_path / name / "patients.json").read_bytes()) for name in ("out", "scores"))
    assert actual == expected
