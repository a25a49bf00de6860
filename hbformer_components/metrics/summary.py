"""Aggregating the scores of many cases."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from math import nan
from typing import Any

from hbformer_components.errors import DatasetError
from hbformer_components.labels import Labels
from hbformer_components.metrics.bootstrap import Bootstrap, Estimate
from hbformer_components.metrics.cases import SURFACE_TOLERANCE, CaseScores
from hbformer_components.metrics.protocols import PROTOCOLS, Protocol, find_protocol

METRIC_TITLES = {
    "dice": "Dice",
    "iou": "IoU",
    "hd95_mm": "HD95 (mm)",
    "hd95_px": "HD95 (px)",
    "surface_dice": "Surface Dice",
    "absolute_volume_error": "Volume error",
    "pixel_accuracy": "Pixel accuracy",
}
_SIZE_CLASSES = ("under 10", "10–20", "over 20")
_MEDIUM_DIAMETER_RANGE = (10, 20)


@dataclass(frozen=True)
class StructureSummary:
    """The scores of one structure over all cases.

    Args:
        present: the number of cases whose reference has it.
        missed: of those, the number in which none of its voxels was predicted.
        spurious: the number of cases in which it was predicted and is absent.
        metrics: the protocol's metrics that are defined for at least one case, by the keys of `METRIC_TITLES`.
    """

    name: str
    present: int
    missed: int
    spurious: int
    metrics: Mapping[str, Estimate]


@dataclass(frozen=True)
class LesionSummary:
    """The lesions of one structure and one range of diameters, such as "under 10 mm" or "all"."""

    name: str
    size: str
    lesions: int
    found: int
    false_positives: int
    recall: Estimate | None
    false_positives_per_scan: Estimate | None


@dataclass(frozen=True)
class Summary:
    """Means over cases under one protocol.

    Args:
        mean: for each metric, the average of the structures' means.
        no_prediction: the names of the cases that had a reference only.
    """

    protocol: str
    cases: int
    patients: int
    mean: Mapping[str, Estimate]
    structures: Mapping[int, StructureSummary]
    lesions: tuple[LesionSummary, ...]
    no_prediction: tuple[str, ...]

    @property
    def description(self) -> str:
        return PROTOCOLS[self.protocol].description

    @property
    def mean_dice(self) -> float:
        """The mean Dice over structures, or NaN if no structure is in any mask."""
        return self.mean["dice"].mean if "dice" in self.mean else nan

    @property
    def present(self) -> int:
        return sum(row.present for row in self.structures.values())

    @property
    def missed(self) -> int:
        return sum(row.missed for row in self.structures.values())

    def to_json(self) -> dict[str, Any]:
        """Return the entries that `summary.json` stores for this summary."""
        content = asdict(self)
        content["structures"] = [{"id": label_id, **row} for label_id, row in content["structures"].items()]
        header = {"protocol": self.protocol, "description": self.description, "surface_tolerance": SURFACE_TOLERANCE}
        return header | content

    def __str__(self) -> str:
        displayed_metrics = [metric for metric in self.mean if metric.startswith(("dice", "hd95", "surface"))]

        def format_cells(metrics: Mapping[str, Estimate]) -> list[str]:
            return [
                metrics[key].format(1 if "hd95" in key else 3) if key in metrics else "-" for key in displayed_metrics
            ]

        rows = [["", *(METRIC_TITLES[metric] for metric in displayed_metrics), "Missed"]]
        rows += [
            [row.name, *format_cells(row.metrics), f"{row.missed}/{row.present}"] for row in self.structures.values()
        ]
        rows += [["mean", *format_cells(self.mean), f"{self.missed}/{self.present}"]]
        lines = [
            f"Protocol '{self.protocol}': {self.description}.",
            f"Cases: {self.cases}. Patients: {self.patients}. In brackets: 95% intervals.",
            *_align_columns(rows),
        ]
        if self.lesions:
            rows = [["", "Found", "False positives per scan"]]
            for row in self.lesions:
                rate = row.false_positives_per_scan
                rows.append([f"{row.name}, {row.size}", f"{row.found}/{row.lesions}", rate.format(2) if rate else "-"])
            lines += ["", *_align_columns(rows)]
        if self.no_prediction:
            lines.append(f"No prediction, so scored as missed: {', '.join(self.no_prediction)}")
        return "\n".join(lines)


def summarise(cases: Sequence[CaseScores], labels: Labels, protocol: str = "patient") -> Summary:
    """Average `cases` under one of `PROTOCOLS`. Counts of misses and of lesions do not depend on it.

    Raises:
        ConfigError: if `protocol` is unknown.
        DatasetError: if `cases` is empty.
    """
    aggregation = find_protocol(protocol)
    if not cases:
        raise DatasetError("Cannot summarise scores: expected at least one case, got none.")
    bootstrap = Bootstrap(case.patient for case in cases)
    totals = {label_id: _sum_terms(cases, label_id, aggregation, bootstrap) for label_id in labels.ids}

    def estimate_means(ids: Sequence[int]) -> dict[str, Estimate]:
        means = {}
        for metric in METRIC_TITLES:
            tables = [totals[label_id][metric] for label_id in ids if metric in totals[label_id]]
            if tables and (mean := bootstrap.estimate_mean(tables)):
                means[metric] = mean
        return means

    lesion_rows = []
    for label_id in labels.lesions:
        lesion_rows += _summarise_lesions(cases, label_id, labels.get_name(label_id), bootstrap)
    structures = {}
    for label_id in labels.ids:
        overlaps = [case.structures[label_id].overlap for case in cases]
        structures[label_id] = StructureSummary(
            name=labels.get_name(label_id),
            present=sum(overlap.reference > 0 for overlap in overlaps),
            missed=sum(overlap.missed for overlap in overlaps),
            spurious=sum(overlap.spurious for overlap in overlaps),
            metrics=estimate_means([label_id]),
        )
    return Summary(
        protocol=protocol,
        cases=len(cases),
        patients=len({case.patient for case in cases}),
        mean=estimate_means(labels.ids),
        structures=structures,
        lesions=tuple(lesion_rows),
        no_prediction=tuple(case.name for case in cases if not case.has_prediction),
    )


def get_size_class(diameter: float) -> str:
    """Return the size class of a lesion. Diameters of exactly 10 and 20 are in "10–20"."""
    diameter = round(diameter, 3)
    small, medium, large = _SIZE_CLASSES
    lower_bound, upper_bound = _MEDIUM_DIAMETER_RANGE
    if diameter < lower_bound:
        return small
    return medium if diameter <= upper_bound else large


def _sum_terms(cases: Sequence[CaseScores], label_id: int, protocol: Protocol, bootstrap: Bootstrap) -> dict[str, Any]:
    """Return the `Bootstrap.sum_by_patient` table of each metric for one structure."""
    terms = defaultdict(list)
    for case in cases:
        for metric, (value, weight) in protocol.get_terms(case, case.structures[label_id]).items():
            if value is not None:
                terms[metric].append((case.patient, value, weight))
    return {metric: bootstrap.sum_by_patient(values, normalize=protocol.by_patient) for metric, values in terms.items()}


def _summarise_lesions(
    cases: Sequence[CaseScores], label_id: int, name: str, bootstrap: Bootstrap
) -> list[LesionSummary]:
    """Return a row for each unit of length and size class, and then one for all lesions of `label_id`."""

    def create_row(title: str, selected_cases: Sequence[CaseScores], size: str | None) -> LesionSummary:
        recall_terms = []
        false_positive_terms = []
        for case in selected_cases:
            lesions = (lesion for lesion in case.lesions if lesion.label_id == label_id)
            outcomes = [lesion.outcome for lesion in lesions if size in (None, get_size_class(lesion.diameter))]
            recall_terms += [
                (case.patient, outcome == "found", 1) for outcome in outcomes if outcome != "false positive"
            ]
            false_positive_terms.append((case.patient, outcomes.count("false positive"), 1))
        return LesionSummary(
            name=name,
            size=title,
            lesions=len(recall_terms),
            found=sum(is_found for _, is_found, _ in recall_terms),
            false_positives=sum(count for _, count, _ in false_positive_terms),
            recall=bootstrap.estimate_mean([bootstrap.sum_by_patient(recall_terms)]),
            false_positives_per_scan=bootstrap.estimate_mean([bootstrap.sum_by_patient(false_positive_terms)]),
        )

    # Sizes in millimetres and in pixels never share a row.
    cases_by_unit = {
        unit: [case for case in cases if case.unit == unit] for unit in sorted({case.unit for case in cases})
    }
    rows = [
        create_row(f"{size} {unit}", selected_cases, size)
        for unit, selected_cases in cases_by_unit.items()
        for size in _SIZE_CLASSES
    ]
    return [*rows, create_row("all", cases, None)]


def _align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
