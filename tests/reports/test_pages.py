import csv
import json
import re
from html import unescape

import numpy as np
import pytest

from hbformer_components.labels import Labels
from hbformer_components.metrics import PROTOCOLS, score_case
from hbformer_components.morphology.measurements import measure_mask
from hbformer_components.reports import (
    SegmentEntry,
    render_scan,
    write_evaluation,
    write_segment_report,
    write_training_report,
)

UNSAFE_TEXT = "=<script>alert(1)</script>$\\frac{{ 7 }}$"


def read_page(path):
    """Return the page's text, after checking that it runs no script but its own and loads nothing."""
    page = path.read_text(encoding="utf-8")
    assert page.count("<script") == 1
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", page)).split())


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def test_segment_report(scan, mask, tmp_path):
    labels = Labels(["liver", UNSAFE_TEXT], lesions=[2], contains={"1": [2]})
    views = render_scan(scan, mask, labels, window=None)
    entries = [
        SegmentEntry(UNSAFE_TEXT, measure_mask(scan, mask, labels).to_json(), views, bundle=UNSAFE_TEXT),
        SegmentEntry("not utf-8 \udcff", measure_mask(scan, 0 * mask, labels).to_json()),
        SegmentEntry("broken.nii", error=UNSAFE_TEXT),
    ]
    write_segment_report(tmp_path / "report.html", entries, skipped=[UNSAFE_TEXT])
    text = read_page(tmp_path / "report.html")
    for expected in (
        "liver 87.8 ml",
        "Lesions (2)",
        "not found",
        f"broken.nii : {UNSAFE_TEXT}",
        f"Skipped (1) {UNSAFE_TEXT}",
    ):
        assert expected in text


def test_segment_report_lists_removed_components(scan, mask, labels, tmp_path):
    component = {"id": 1, "name": "liver", "voxels": 4, "volume_ml": 0.032, "position_ras_mm": [1.0, 2.0, 3.0]}
    measurements = measure_mask(scan, mask, labels).to_json() | {"removed_components": [component]}
    write_segment_report(tmp_path / "report.html", [SegmentEntry("ct", measurements)])
    assert "liver 0.032 ml 1, 2, 3" in read_page(tmp_path / "report.html")


def test_evaluation_shows_the_selection_notice(mask, labels, tmp_path):
    write_evaluation(tmp_path, [score_case("a", mask, mask, labels, None)], labels, views={}, notice=UNSAFE_TEXT)
    assert UNSAFE_TEXT in read_page(tmp_path / "report.html")
    content = json.loads((tmp_path / "summary.json").read_bytes())
    assert (content["unseen"], content["notice"]) == (False, UNSAFE_TEXT)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_evaluation(scan, mask, labels, tmp_path, protocol):
    preds = {"perfect": mask, UNSAFE_TEXT: np.roll(mask, 4, 0), "unpredicted": None}
    cases = [score_case(name, pred, mask, labels, (2, 1, 4)) for name, pred in preds.items()]
    views = {"perfect": render_scan(scan, mask, labels, window=None, reference=mask)}
    summary = write_evaluation(tmp_path, cases, labels, views=views, protocol=protocol, left_out=["seen"])

    text = read_page(tmp_path / "report.html")
    assert PROTOCOLS[protocol].description in text
    assert "trained on them (1) seen" in text
    assert text.index("unpredicted no prediction") < text.index(f"{UNSAFE_TEXT} mean") < text.index("perfect mean")
    content = json.loads((tmp_path / "summary.json").read_text(encoding="utf-8"))
    assert content["mean"]["dice"]["mean"] == summary.mean_dice
    assert (content["left_out"], content["no_prediction"]) == (["seen"], ["unpredicted"])
    assert {row["protocol"] for row in read_csv(tmp_path / "summary.csv")} == {protocol}
    shifted = read_csv(tmp_path / "cases.csv")[3]
    assert (shifted["case"], shifted["structure"], shifted["hd95_mm"]) == (f"'{UNSAFE_TEXT}", "tumour", "8.0")
    outcomes = [row["outcome"] for row in read_csv(tmp_path / "lesions.csv")]
    assert outcomes == ["found", "found", "found", "missed", "false positive", "missed", "missed"]


def test_evaluation_of_empty_masks(mask, labels, tmp_path):
    write_evaluation(tmp_path, [score_case("a", 0 * mask, 0 * mask, labels, None)], labels, views={})
    assert "– mean Dice" in read_page(tmp_path / "report.html")


def test_report_can_be_disabled(mask, tmp_path):
    labels = Labels(["liver", "spleen"])
    write_evaluation(tmp_path, [score_case("a", mask, mask, labels, None)], labels, views={}, report=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cases.csv", "summary.csv", "summary.json"]


def test_training_report(tmp_path):
    history = [{"epoch": n, "minutes": n, "loss": 1 / n, "learning_rate": 1e-3} for n in range(1, 5)]
    history[1] |= {"val_score": 0.8, "val_dice_liver": 0.9, f"val_dice_{UNSAFE_TEXT}": 0.7}
    history[3] |= {"val_score": float("nan"), "loss": float("nan")}
    write_training_report(tmp_path / "report.html", history, {"Data": UNSAFE_TEXT})
    text = read_page(tmp_path / "report.html")
    assert "0.800 best validation score, at epoch 2" in text
    assert f"Data {UNSAFE_TEXT}" in text


def test_training_report_before_the_first_epoch(tmp_path):
    write_training_report(tmp_path / "report.html", [], {})
    assert "0 epochs" in read_page(tmp_path / "report.html")
