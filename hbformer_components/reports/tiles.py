"""The tables and the report of an evaluation of masks and classes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from hbformer_components.files import write_csv, write_json
from hbformer_components.labels import Labels
from hbformer_components.metrics import CaseScores, Summary
from hbformer_components.metrics.classification import ClassificationSummary, score_classes
from hbformer_components.reports.evaluation import write_evaluation
from hbformer_components.reports.pages import format_css_colour
from hbformer_components.reports.plots import LINE_COLOUR, plot_against_diagonal
from hbformer_components.reports.views import ScanViews

_MAX_TILES_SHOWN = 400


@dataclass(frozen=True)
class ScoredTile:
    """A 2D image's mask scores and views, its class probabilities, and the index of its true class."""

    scores: CaseScores
    views: ScanViews | None
    probabilities: np.ndarray
    target: int

    @property
    def predicted(self) -> int:
        return int(self.probabilities.argmax())


def write_tile_evaluation(
    output_dir: Path, tiles: Sequence[ScoredTile], labels: Labels, classes: Labels, report: bool = True, **options: Any
) -> tuple[Summary, ClassificationSummary]:
    """Write `classification.json`, `tiles.csv` and `patients.json`, and call `write_evaluation` with `options`."""
    probabilities = np.stack([tile.probabilities for tile in tiles])
    targets = np.array([tile.target for tile in tiles])
    summary = score_classes(probabilities, targets, classes.names, [tile.scores.patient for tile in tiles])
    write_json(output_dir / "classification.json", asdict(summary))
    write_csv(output_dir / "tiles.csv", (_build_tile_row(tile, classes) for tile in tiles))
    write_json(output_dir / "patients.json", _compute_patient_scores(tiles))

    worst_first = sorted(tiles, key=lambda tile: (tile.predicted == tile.target, tile.scores.mean_dice or 0))
    context = {"classification": summary, "classes": classes, "tiles": worst_first[:_MAX_TILES_SHOWN]}
    mask_summary = write_evaluation(
        output_dir,
        [tile.scores for tile in tiles],
        labels,
        views={},
        report=report,
        template="tiles.html",
        context=context | (_plot_classification(summary) if report else {}),
        **options,
    )
    return mask_summary, summary


def _build_tile_row(tile: ScoredTile, classes: Labels) -> dict[str, Any]:
    return {
        "tile": tile.scores.name,
        "patient": tile.scores.patient,
        "class": classes.names[tile.target],
        "predicted": classes.names[tile.predicted],
        "dice": tile.scores.mean_dice,
        **{f"p_{name}": round(float(p), 6) for name, p in zip(classes.names, tile.probabilities, strict=True)},
    }


def _compute_patient_scores(tiles: Sequence[ScoredTile]) -> dict[str, dict[str, float]]:
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for tile in tiles:
        if tile.scores.mean_dice is not None:
            values[tile.scores.patient]["Dice"].append(tile.scores.mean_dice)
        values[tile.scores.patient]["Accuracy"].append(tile.predicted == tile.target)
    return {
        patient: {metric: fmean(scores) for metric, scores in metrics.items()} for patient, metrics in values.items()
    }


def _plot_classification(summary: ClassificationSummary) -> dict[str, str]:
    curves = {
        f"{row.name} ({row.auc:.3f})": (format_css_colour(i), *row.roc)
        for i, row in enumerate(summary.classes, 1)
        if row.auc is not None
    }
    bins = (LINE_COLOUR, [row.confidence for row in summary.calibration], [row.accuracy for row in summary.calibration])
    return {
        "roc": plot_against_diagonal(curves, "False positive rate", "True positive rate"),
        "calibration": plot_against_diagonal({"": bins}, "Confidence", "Accuracy"),
    }
