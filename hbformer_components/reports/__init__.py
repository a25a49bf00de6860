"""Images, tables and self-contained HTML reports."""

from hbformer_components.reports.evaluation import write_evaluation
from hbformer_components.reports.preview import write_preview
from hbformer_components.reports.segment import SegmentEntry, write_segment_report
from hbformer_components.reports.tables import format_latex, format_markdown, write_comparison
from hbformer_components.reports.training import write_training_report
from hbformer_components.reports.views import ScanViews, get_slices_per_scan, render_scan

__all__ = [
    "ScanViews",
    "SegmentEntry",
    "format_latex",
    "format_markdown",
    "get_slices_per_scan",
    "render_scan",
    "write_comparison",
    "write_evaluation",
    "write_preview",
    "write_segment_report",
    "write_training_report",
]
