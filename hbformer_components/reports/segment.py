"""The report on an output directory of `segment`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hbformer_components.reports.pages import write_page
from hbformer_components.reports.views import ScanViews


@dataclass(frozen=True)
class SegmentEntry:
    """One bundle's result for one scan.

    Args:
        name: the stem of its files.
        measurements: the content of `<name>.json`.
        views: its images.
        error: why the scan or one of its writers failed.
        bundle: the bundle's name.
        is_edited: whether a mask file differs from what was written. None if that is unknown.
        warnings: a line for each edited, damaged or missing file.
        has_details: whether it gets a section of its own, besides its row in the overview.
    """

    name: str
    measurements: Mapping[str, Any] | None = None
    views: ScanViews | None = None
    error: str | None = None
    bundle: str = ""
    is_edited: bool | None = False
    warnings: Sequence[str] = ()
    has_details: bool = True


def write_segment_report(path: Path, entries: Sequence[SegmentEntry], *, skipped: Sequence[str] = ()) -> None:
    """Write one offline HTML file, with an overview table for each bundle.

    Args:
        path: the file to write.
        entries: the results, in the order of display.
        skipped: a line for each input that was not segmented, with the reason.
    """
    numbered_entries = [(number, entry) for number, entry in enumerate(entries, 1) if entry.measurements or entry.views]
    tables = defaultdict(list)
    for number, entry in numbered_entries:
        if entry.measurements:
            columns = tuple((structure["id"], structure["name"]) for structure in entry.measurements["structures"])
            tables[entry.bundle, columns].append((number, entry))
    bundles = sorted({entry.bundle for entry in entries} - {""})
    write_page(
        path,
        "segment.html",
        results=numbered_entries,
        tables=tables,
        failed=[entry for entry in entries if entry.error is not None],
        warnings=[warning for entry in entries for warning in entry.warnings],
        skipped=skipped,
        header_fields={"Bundles" if len(bundles) > 1 else "Bundle": ", ".join(bundles)},
    )
