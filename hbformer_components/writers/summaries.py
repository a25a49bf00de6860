"""`manifest.json`, `measurements.csv` and `report.html`, which cover a whole output directory."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from hbformer_components.errors import StoredFileError
from hbformer_components.files import read_json_object, write_csv, write_json
from hbformer_components.io import SkippedInput
from hbformer_components.morphology.measurements import build_measurement_rows
from hbformer_components.reports import SegmentEntry, get_slices_per_scan, write_segment_report
from hbformer_components.writers.base import GEOJSON_SUFFIX, MEASUREMENTS_SUFFIX
from hbformer_components.writers.directory import OutputDirectory
from hbformer_components.writers.manifest import (
    MANIFEST_FORMAT,
    MANIFEST_NAME,
    REPORT_NAME,
    SUMMARY_GROUP,
    TABLE_NAME,
    Entry,
)
from hbformer_components.writers.messages import remove_directories
from hbformer_components.writers.results import compute_short_digest, has_files, read_views

logger = logging.getLogger(__name__)

MAX_DETAILED_RESULTS = 500
_MAX_LOGGED_WARNINGS = 10
_MASK_SUFFIX_STARTS = ("_seg.", GEOJSON_SUFFIX)


def record_skipped_inputs(output: OutputDirectory, skipped: Iterable[SkippedInput], bundle: str) -> None:
    """Record the inputs that `bundle` does not segment, each by its name and that of its directory."""
    lines = {}
    for item in skipped:
        line = f"{item.path.parent.name}/{item.path.name}".removeprefix("/") + f" ({bundle}): {item.reason}"
        lines[compute_short_digest([item.path.absolute(), line])] = remove_directories(line, [])
    with output.journal.lock():
        if new_lines := {key: line for key, line in lines.items() if key not in output.journal.sections["skipped"]}:
            output.journal.append(skipped=new_lines)


def write_summaries(output: OutputDirectory, report: bool) -> Path:
    """Rebuild the manifest, the table and the report from the journal.

    Args:
        output: the open directory.
        report: whether to write the report. One that the directory already has is updated in any case.

    Returns:
        The path of the report or, without one, of the manifest.
    """
    # Jobs take turns, so the last one to write has seen every result. Others can commit results meanwhile.
    with FileLock(output.state_directory / "summaries.lock"), output.stage() as staging_directory:
        with output.journal.lock():
            entries: dict[str, Entry] = dict(output.journal.sections["scans"])
            skipped_lines = list(output.journal.sections["skipped"].values())
        # A result whose files the user has all deleted is left out.
        entries = {name: entry for name, entry in entries.items() if entry["error"] or has_files(output.path, entry)}
        sorted_entries = dict(sorted(entries.items(), key=lambda item: (item[1]["scan"], item[0])))
        results = [_read_result(output, name, entry) for name, entry in sorted_entries.items()]
        _log_warnings([warning for result in results for warning in result.warnings])
        write_json(staging_directory / MANIFEST_NAME, {"format": MANIFEST_FORMAT, "scans": sorted_entries})
        write_csv(staging_directory / TABLE_NAME, _iterate_rows(results))
        if report or output.is_unmodified(SUMMARY_GROUP, REPORT_NAME):
            names_by_age = [name for name, entry in entries.items() if entry["outputs"]]
            detailed_names = set(names_by_age[-MAX_DETAILED_RESULTS:])
            results = [_add_details(output.path, result, detailed_names) for result in results]
            write_segment_report(staging_directory / REPORT_NAME, results, skipped=skipped_lines)
        paths = output.publish(staging_directory, SUMMARY_GROUP, keep_previous=False)
    return paths.get(REPORT_NAME, paths[MANIFEST_NAME])


def _log_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings[:_MAX_LOGGED_WARNINGS]:
        logger.warning(warning)
    if len(warnings) > _MAX_LOGGED_WARNINGS:
        logger.warning("%d more files are edited or missing.", len(warnings) - _MAX_LOGGED_WARNINGS)


def _read_result(output: OutputDirectory, name: str, entry: Entry) -> SegmentEntry:
    """Read the measurements of a result, and compare its masks with the recorded digests."""
    warnings = []
    edited_flags: list[bool | None] = []
    for file_name in entry["outputs"]:
        if file_name.removeprefix(name).startswith(_MASK_SUFFIX_STARTS):
            digest = output.compute_digest(file_name)
            recorded_digest = entry["sha256"].get(file_name)
            if digest is None:
                warnings.append(f"{file_name} is missing.")
            elif recorded_digest and digest != recorded_digest:
                warnings.append(f"{file_name} was edited and is kept. Measurements and images show the unedited mask.")
                edited_flags.append(True)
            else:
                edited_flags.append(False if recorded_digest else None)
    measurements = None
    if name + MEASUREMENTS_SUFFIX in entry["outputs"]:
        try:
            measurements = _read_measurements(output, name + MEASUREMENTS_SUFFIX, entry)
        except StoredFileError as error:
            warnings.append(str(error))
    # A format 1 message may hold an absolute path.
    message = entry["error"] and remove_directories(entry["error"], [Path(entry["input"]).parent])
    is_edited = any(edited_flags) or (None if None in edited_flags or not edited_flags else False)
    return SegmentEntry(
        name, measurements, error=message, bundle=entry["bundle"], is_edited=is_edited, warnings=warnings
    )


def _read_measurements(output: OutputDirectory, file_name: str, entry: Entry) -> dict[str, Any]:
    digest = output.compute_digest(file_name)
    problem = f"{file_name} is {'edited or damaged' if digest else 'missing'}, so the tables omit its measurements."
    if digest != entry["sha256"].get(file_name, digest):
        raise StoredFileError(problem)
    try:
        measurements = read_json_object(output.path / file_name)
        build_measurement_rows(file_name, measurements)
    except (StoredFileError, AttributeError, KeyError, TypeError) as error:
        raise StoredFileError(problem) from error
    return measurements


def _add_details(directory: Path, result: SegmentEntry, detailed_names: set[str]) -> SegmentEntry:
    if result.name not in detailed_names:
        return replace(result, has_details=False)
    views = read_views(directory, result.name)
    return replace(result, views=views and views.limit_slices(get_slices_per_scan(len(detailed_names))))


def _iterate_rows(results: Iterable[SegmentEntry]) -> Iterator[Mapping[str, Any]]:
    for result in results:
        if result.measurements:
            for row in build_measurement_rows(result.name, result.measurements):
                yield row | {"bundle": result.bundle, "mask_edited": result.is_edited}
