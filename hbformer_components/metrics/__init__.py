"""Scoring masks against references. The functions take arrays and read no files."""

from hbformer_components.metrics.bootstrap import Estimate
from hbformer_components.metrics.cases import CaseScores, score_case
from hbformer_components.metrics.comparison import Comparison, StudyRun, compare_variants, compute_patient_dice
from hbformer_components.metrics.overlap import compute_dice_scores
from hbformer_components.metrics.protocols import PROTOCOLS, find_protocol
from hbformer_components.metrics.summary import Summary, summarise

__all__ = [
    "PROTOCOLS",
    "CaseScores",
    "Comparison",
    "Estimate",
    "StudyRun",
    "Summary",
    "compare_variants",
    "compute_dice_scores",
    "compute_patient_dice",
    "find_protocol",
    "score_case",
    "summarise",
]
