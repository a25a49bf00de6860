"""Scoring of predictions against references, shared by `run evaluating` and `hbformer score`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hbformer_components.data.cases import LabelledScan
from hbformer_components.evaluation.selection import Selection
from hbformer_components.files import write_json
from hbformer_components.labels import Labels, exclude_ignored_voxels
from hbformer_components.metrics import CaseScores, Summary, compute_patient_dice, find_protocol, score_case
from hbformer_components.morphology.measurements import find_axial_axis
from hbformer_components.reports.evaluation import write_evaluation
from hbformer_components.reports.views import ScanViews, get_slices_per_scan, render_scan
from hbformer_components.writers.directory import check_output_directory, publish_outputs

logger = logging.getLogger(__name__)

Scored = tuple[CaseScores, ScanViews | None]


@dataclass(frozen=True)
class Scorer:
    """Score cases individually, then write the tables and the report.

    Args:
        labels: the structures.
        selection: the cases that will be scored.
        output_dir: the directory of the output files.
        protocol: the name of the averaging protocol.
        window_hu: the display window of a CT in the report.
        report: whether to write `report.html`.
        overwrite: replace files in `output_dir` that the user wrote or edited, and keep no earlier scores.
    """

    labels: Labels
    selection: Selection
    output_dir: Path | str
    protocol: str = "patient"
    window_hu: tuple[float, float] | None = None
    report: bool = True
    overwrite: bool = False

    def __post_init__(self) -> None:
        find_protocol(self.protocol)
        check_output_directory(self.output_dir)
        if self.selection.notice:
            logger.warning(self.selection.notice)

    def score(self, item: LabelledScan, pred: np.ndarray | None) -> Scored:
        """Score `pred`, (X, Y, Z) ids on the grid of `item`, outside ignored voxels. None is a missing prediction."""
        case = item.case
        scan = item.scan
        mask, reference = exclude_ignored_voxels(np.zeros_like(item.mask) if pred is None else pred, item.mask)
        scores = score_case(
            case.name,
            None if pred is None else mask,
            reference,
            self.labels,
            scan.spacing_mm,
            patient=case.patient,
            slice_axis=find_axial_axis(scan.affine, reference.shape),
        )
        if not self.report:
            return scores, None
        return scores, render_scan(
            scan,
            mask,
            self.labels,
            window=None if scan.is_2d_image else self.window_hu,
            reference=reference,
            max_slices=get_slices_per_scan(len(self.selection.cases)),
        )

    def write(self, scored: Sequence[Scored]) -> Summary:
        """Write the tables and the report for the results of `score`."""
        case_scores = [scores for scores, _ in scored]
        with publish_outputs(self.output_dir, "scores", self.overwrite) as staging_directory:
            write_json(staging_directory / "patients.json", compute_patient_dice(case_scores, self.labels))
            return write_evaluation(
                staging_directory,
                case_scores,
                self.labels,
                views={scores.name: views for scores, views in scored if views},
                protocol=self.protocol,
                report=self.report,
                **self.selection.describe(),
            )
