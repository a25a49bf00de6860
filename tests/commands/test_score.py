import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.commands.score import score_masks
from hbformer_components.errors import ConfigError, LabelError
from hbformer_components.io import read_scan, write_seg_nrrd
from hbformer_components.labels import Labels
from tests.phantoms import AFFINE, create_phantom, create_tiny_bundle, save_nifti

IMAGE, MASK = create_phantom()


@pytest.fixture
def score(hbformer, tmp_path):
    def run_score(*options, ref="ref"):
        status, output = hbformer("score", tmp_path / "pred", tmp_path / ref, "--output", tmp_path / "out", *options)
        return json.loads((tmp_path / "out/patients.json").read_text()) if status == 0 else output

    return run_score


@pytest.mark.parametrize("ref", ["ref", "ref/label"])
def test_bundle_ids_are_scored_against_raw_btcv(score, tmp_path, ref):
    for case in ("0001", "0002"):
        save_nifti(tmp_path / f"ref/img/img{case}.nii.gz", IMAGE)
        save_nifti(tmp_path / f"ref/label/label{case}.nii.gz", np.array([0, 6, 13], np.uint8)[MASK])
    flip = np.array([[-1, 0, 0, len(MASK) - 1], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    save_nifti(tmp_path / "pred/img0001_seg.nii.gz", np.array([0, 5, 0], np.uint8)[MASK][::-1], AFFINE @ flip)
    assert score("--bundle", "synapse", ref=ref) == {"0001": {"liver": 1.0}, "0002": {"liver": 0.0}}
    assert json.loads((tmp_path / "out/summary.json").read_text())["no_prediction"] == ["0002"]
    assert (tmp_path / "out/report.html").exists()


def test_masks_are_scored_by_value_without_a_bundle(score, tmp_path):
    save_nifti(tmp_path / "ref/a.nii", MASK * 10)
    save_nifti(tmp_path / "pred/a_pred.nii.gz", np.minimum(MASK, 1) * 10)
    liver_voxels = (MASK == 1).sum()
    expected = {"label 10": pytest.approx(2 * liver_voxels / (liver_voxels + (MASK > 0).sum())), "label 20": 0}
    assert score("--lesions", 20) == {"a": expected}
    assert len((tmp_path / "out/lesions.csv").read_text().splitlines()) == 2


def test_2d_images_of_a_patient_are_scored_as_one_stack(score, tmp_path):
    pixels = np.eye(4, 6, dtype=np.uint8)
    for name, scale in (("ref/7-IM1", 255), ("ref/7-IM2", 255), ("ref/8-IM1", 255), ("pred/7-IM2_seg", 1)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels * scale).save(tmp_path / f"{name}.png")
    assert score() == {"7": {"label 255": pytest.approx(2 / 3)}, "8": {"label 255": 0}}


def test_equal_file_names_are_paired_by_directory(score, tmp_path):
    for patient, mask in (("p1", MASK), ("p2", MASK[::-1])):
        save_nifti(tmp_path / f"ref/{patient}/ct.nii", IMAGE)
        save_nifti(tmp_path / f"ref/{patient}/mask.nii", mask)
        save_nifti(tmp_path / f"pred/{patient}_ct_seg.nii.gz", mask)
    assert score("--bundle", "lits") == {patient: {"liver": 1, "tumour": 1} for patient in ("p1", "p2")}


@pytest.mark.parametrize(
    ("name", "pred", "message"),
    [("b", MASK, "a.nii"), ("a", MASK[1:], "47×40×8"), ("a", MASK * 7, "--bundle")],
)
def test_mismatched_predictions_are_rejected(score, tmp_path, name, pred, message):
    save_nifti(tmp_path / "ref/a.nii", MASK)
    save_nifti(tmp_path / f"pred/{name}.nii", pred)
    assert message in score()


def create_bundle_with_mask_values(directory, mask_values):
    bundle = create_tiny_bundle(directory)
    bundle.get_config_path("train").write_text(json.dumps(bundle.read_config("train") | {"mask_values": mask_values}))
    return bundle.root


@pytest.mark.parametrize("pred_values", [[0, 2, 3], [0, 1, 2]])
def test_predictions_may_hold_reference_values_or_bundle_ids(score, tmp_path, pred_values):
    bundle = create_bundle_with_mask_values(tmp_path / "bundle", {"2": 1, "3": 2})
    save_nifti(tmp_path / "ref/a.nii", np.array([0, 2, 3], np.uint8)[MASK])
    save_nifti(tmp_path / "pred/a.nii", np.array(pred_values, np.uint8)[MASK])
    assert score("--bundle", bundle, "--no-report") == {"a": {"liver": 1, "tumour": 1}}


def test_ambiguous_prediction_numbering_requires_pred_values(tmp_path):
    bundle = create_bundle_with_mask_values(tmp_path / "bundle", {"1": 2, "2": 1})
    paths = [save_nifti(tmp_path / name / "a.nii", np.array([0, 2, 1], np.uint8)[MASK]) for name in ("pred", "ref")]
    with pytest.raises(LabelError, match="--pred-values"):
        score_masks(*paths, tmp_path / "out", bundle)
    assert score_masks(*paths, tmp_path / "reference", bundle, report=False, pred_values="reference").mean_dice == 1
    assert score_masks(*paths, tmp_path / "ids", bundle, report=False, pred_values="ids").mean_dice == 0.5


def test_ignored_voxels_are_not_scored_and_regions_are_nested(score, tmp_path):
    is_ignored = np.arange(MASK.shape[2]) == 4
    save_nifti(tmp_path / "ref/imagesTr/a_0000.nii", IMAGE)
    save_nifti(tmp_path / "ref/labelsTr/a.nii", np.where(is_ignored, 3, MASK))
    labels = {"background": 0, "organ": [1, 2], "mass": 2, "ignore": 3}
    (tmp_path / "ref/dataset.json").write_text(json.dumps({"labels": labels}))
    save_nifti(tmp_path / "pred/a.nii", np.where(is_ignored, 1, np.minimum(MASK, 1)))
    assert score() == {"a": {"organ": 1, "mass": 0}}


@pytest.mark.parametrize("options", [(), ("--bundle", "lits")])
def test_segment_names_override_the_values(score, tmp_path, options):
    scan = read_scan(save_nifti(tmp_path / "image.nii", IMAGE))
    for name, is_swapped in (("ref/a", False), ("ref/b", True), ("pred/a", True), ("pred/b", False)):
        mask = np.array([0, 2, 1], np.uint8)[MASK] if is_swapped else MASK
        names = ["tumour", "liver"] if is_swapped else ["liver", "tumour"]
        write_seg_nrrd(mask, scan, Labels(names), tmp_path / f"{name}.seg.nrrd")
    assert score("--no-report", *options) == {name: {"liver": 1, "tumour": 1} for name in "ab"}


@pytest.mark.parametrize("options", [{"lesions": [7]}, {"lesions": [2], "bundle": "lits"}, {"pred_values": "ids"}])
def test_option_without_effect_is_an_error(tmp_path, options):
    path = save_nifti(tmp_path / "a.nii", MASK)
    with pytest.raises(ConfigError):
        score_masks(path, path, tmp_path / "out", **options)


def test_existing_table_is_replaced_only_with_overwrite(score, tmp_path):
    for name in ("pred", "ref"):
        save_nifti(tmp_path / name / "a.nii", MASK)
    table = tmp_path / "out/cases.csv"
    table.parent.mkdir()
    table.write_text("notes")
    score("--no-report")
    assert table.read_text() == "notes"
    score("--no-report", "--overwrite")
    assert table.read_text().startswith("case,")


def test_cases_option_scores_the_training_cases(hbformer, score, tmp_path):
    save_nifti(tmp_path / "ref/volume-3.nii", IMAGE)
    save_nifti(tmp_path / "ref/segmentation-3.nii", MASK)
    hbformer("segment", tmp_path / "ref/volume-3.nii", "--bundle", "lits", "--output", tmp_path / "pred", "--no-report")
    assert "--cases all" in score("--bundle", "lits", "--no-report")
    assert score("--bundle", "lits", "--no-report", "--cases", "all").keys() == {"3"}
    assert json.loads((tmp_path / "out/summary.json").read_text())["unseen"] is False


def test_predictions_of_unknown_weights_are_not_called_unseen(score, tmp_path):
    for name in ("pred", "ref"):
        save_nifti(tmp_path / name / "segmentation-120.nii", MASK)
    score("--bundle", "lits")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["unseen"] is False
    assert summary["notice"]
    assert summary["notice"] in (tmp_path / "out/report.html").read_text()


def test_bundle_selects_its_own_masks_in_a_shared_directory(score, tmp_path):
    save_nifti(tmp_path / "ref/segmentation-120.nii", MASK)
    entries = {}
    for bundle, result, mask in (("synapse", "volume-120", MASK * 0), ("lits", "volume-120_lits", MASK)):
        path = save_nifti(tmp_path / f"pred/{result}_seg.nii.gz", mask)
        digest = compute_file_digest(Bundle.find(bundle).weights_path)
        entries[result] = dict.fromkeys(("input", "input_stamp", "bundle_version", "settings"), "")
        entries[result] |= {"status": "done", "error": None, "bundle": bundle, "weights_sha256": digest}
        entries[result] |= {"scan": "volume-120", "outputs": [path.name]}
    manifest_path = tmp_path / "pred/manifest.json"
    manifest_path.write_text(json.dumps({"format": 2, "scans": entries}))
    assert "--bundle" in score("--no-report")
    assert score("--bundle", "lits", "--no-report") == {"120": {"liver": 1, "tumour": 1}}
    assert json.loads((tmp_path / "out/summary.json").read_text())["unseen"] is True

    entries["volume-120_lits"]["ensemble_size"] = 2
    manifest_path.write_text(json.dumps({"format": 2, "scans": entries}))
    score("--bundle", "lits", "--no-report")
    assert json.loads((tmp_path / "out/summary.json").read_text())["unseen"] is False
    manifest_path.write_text("{")
    assert "manifest.json" in score("--bundle", "lits", "--no-report")


@pytest.mark.slow
def test_score_does_not_import_torch():
    program = "import sys, hbformer_components.commands.score; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
