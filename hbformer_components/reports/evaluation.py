"""The tables and the report of an evaluation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from math import inf
from pathlib import Path
from typing import Any

from hbformer_components.files import write_csv, write_json
from hbformer_components.labels import Labels
from hbformer_components.metrics.cases import SURFACE_TOLERANCE, CaseScores
from hbformer_components.metrics.summary import METRIC_TITLES, Summary, summarise
from hbformer_components.reports.pages import format_css_colour, write_page
from hbformer_components.reports.plots import plot_recall
from hbformer_components.reports.views import ScanViews


def write_evaluation(
    output_dir: Path,
    cases: Sequence[CaseScores],
    labels: Labels,
    *,
    views: Mapping[str, ScanViews],
    protocol: str = "patient",
    left_out: Sequence[str] = (),
    unseen: bool = False,
    notice: str = "",
    report: bool = True,
    template: str = "evaluation.html",
    context: Mapping[str, Any] | None = None,
) -> Summary:
    """Write `summary.json`, `summary.csv`, `cases.csv`, `lesions.csv` if `labels` has lesions, and `report.html`.

    Args:
        views: the images, by case name. A case without them appears in the report with its scores alone.
        left_out: the names of the cases that were not scored because the weights were trained on them.
        unseen: whether the weights are known not to have seen any of `cases`.
        notice: a warning about the selection of cases, shown at the top of the report.
        report: whether to write `report.html`.
        template: the page's template, which may extend the default one.
        context: further values for `template`.
    """
    summary = summarise(cases, labels, protocol)
    case_rows = [row for case in cases for row in _iterate_case_rows(case, labels)]
    selection = {"left_out": list(left_out), "unseen": unseen, "notice": notice}
    write_json(output_dir / "summary.json", {**summary.to_json(), **selection, "per_case": case_rows})
    write_csv(output_dir / "summary.csv", _iterate_summary_rows(summary))
    write_csv(output_dir / "cases.csv", case_rows)
    if labels.lesions:
        write_csv(output_dir / "lesions.csv", (row for case in cases for row in _iterate_lesion_rows(case, labels)))
    if report:
        charts = [
            plot_recall([row for row in summary.lesions if row.name == labels.get_name(i)], format_css_colour(i))
            for i in labels.lesions
        ]
        write_page(
            output_dir / "report.html",
            template,
            summary=summary,
            cases=sorted(cases, key=lambda case: inf if case.mean_dice is None else case.mean_dice),
            labels=labels,
            views=views,
            left_out=left_out,
            notice=notice,
            charts=charts,
            titles=METRIC_TITLES,
            tolerance=SURFACE_TOLERANCE,
            header_fields={"Protocol": f"{protocol} ({summary.description})"},
            **(context or {}),
        )
    return summary


def _iterate_summary_rows(summary: Summary) -> Iterator[dict[str, Any]]:
    def iterate_rows(name: str, metrics: Mapping[str, Any], **counts: int) -> Iterator[dict[str, Any]]:
        for metric, estimate in metrics.items():
            values = asdict(estimate) if estimate else {}
            yield {"protocol": summary.protocol, "structure": name, "metric": metric, **values, **counts}

    yield from iterate_rows("mean", summary.mean, present=summary.present, missed=summary.missed)
    for row in summary.structures.values():
        yield from iterate_rows(row.name, row.metrics, present=row.present, missed=row.missed, spurious=row.spurious)
    for size in summary.lesions:
        name = f"{size.name} lesions, {size.size}"
        yield from iterate_rows(name, {"recall": size.recall}, present=size.lesions, missed=size.lesions - size.found)
        yield from iterate_rows(name, {"false_positives_per_scan": size.false_positives_per_scan})


def _iterate_case_rows(case: CaseScores, labels: Labels) -> Iterator[dict[str, Any]]:
    for label_id, scores in case.structures.items():
        overlap = scores.overlap
        yield {
            "case": case.name,
            "patient": case.patient,
            "structure": labels.get_name(label_id),
            "dice": overlap.dice,
            "iou": overlap.iou,
            f"hd95_{case.unit}": scores.hd95,
            "surface_dice": scores.surface_dice,
            "volume_error": overlap.volume_error,
            "pixel_accuracy": overlap.pixel_accuracy,
            "reference_voxels": overlap.reference,
            "predicted_voxels": overlap.predicted,
            "reference_ml": case.compute_volume_ml(overlap.reference),
            "predicted_ml": case.compute_volume_ml(overlap.predicted),
            "missed": overlap.missed,
            "has_prediction": case.has_prediction,
        }


def _iterate_lesion_rows(case: CaseScores, labels: Labels) -> Iterator[dict[str, Any]]:
    for lesion in case.lesions:
        yield {
            "case": case.name,
            "structure": labels.get_name(lesion.label_id),
            "outcome": lesion.outcome,
            f"diameter_{case.unit}": round(lesion.diameter, 3),
            "voxels": lesion.voxels,
            "volume_ml": case.compute_volume_ml(lesion.voxels),
            "dice": lesion.dice,
            **{f"index_{axis}": round(index, 2) for axis, index in zip("xyz", lesion.centre, strict=True)},
        }
