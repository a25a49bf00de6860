"""Discovery of the scans in files, directories and zips."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hbformer_components.errors import InputError, describe_read_error
from hbformer_components.io import limits
from hbformer_components.io.classification import classify_entries, create_failed_source, find_common_directory
from hbformer_components.io.directories import is_hidden, normalize_path, walk_directory
from hbformer_components.io.entries import Entry, EntryOpener
from hbformer_components.io.modality import describe_modality_mismatch
from hbformer_components.io.naming import assign_unique_names
from hbformer_components.io.source import ScanDiscoveryResult, SkippedInput, Source, list_image_files, split_file_name

_OUTPUT_FILE_NAME = re.compile(r".*_(seg\..*|prob\..*|(preview|heatmap)\.png)", re.IGNORECASE)
_EMPTY_ARCHIVE_REASON = "the zip contains no scans"


def find_scans(
    inputs: Sequence[Path], exclude: Path | None = None, *, modality: str | None = None
) -> ScanDiscoveryResult:
    """List the scans in `inputs`. Only headers are read.

    Hidden files, files of other types and this package's outputs are ignored. A damaged scan, or a file of unknown
    type that is itself in `inputs`, is listed, and fails when it is read. Scans are ordered by path, and the series of
    one path by acquisition time.

    Args:
        inputs: files, directories and zips.
        exclude: a directory not to enter, such as the output directory. It applies only strictly inside an input.
        modality: the bundle's DICOM modality. Series that `check_modality` would reject are listed as skipped.

    Raises:
        InputError: if an input does not exist, or a directory cannot be listed or has too many files.
    """
    paths = [Path(path).expanduser() for path in inputs]
    files_by_absolute_path: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or directory")
        for file in _iterate_candidate_files(path, exclude) if path.is_dir() else [path]:
            files_by_absolute_path.setdefault(normalize_path(file), file)

    explicit_entries = set(map(Entry, paths))
    files = files_by_absolute_path.values()
    archives = [file for file in files if split_file_name(file.name)[1] == "zip"]
    with EntryOpener() as opener:
        entries = map(Entry, sorted(set(files).difference(archives)))
        results = [classify_entries(entries, opener, explicit_entries=explicit_entries)]
    results += [_search_archive(archive, is_explicit=Entry(archive) in explicit_entries) for archive in archives]

    sources = sorted((source for result in results for source in result.sources), key=lambda source: source.path)
    # Names are assigned before filtering by modality, so that they do not depend on the bundle.
    names = assign_unique_names([source.name for source in sources], list(map(_list_parent_directories, sources)))
    combined = ScanDiscoveryResult(skipped=[skipped for result in results for skipped in result.skipped])
    for source, name in zip(sources, names, strict=True):
        if mismatch := _describe_mismatch(source, modality):
            combined.skipped.append(SkippedInput(source.frames[0].entry.display_path, mismatch))
        else:
            combined.sources.append(replace(source, name=name))
    return combined


def list_source_files(path: Path | str) -> list[Path]:
    """List the files behind an image or mask path: a file and its detached data files, or a directory's scans."""
    path = Path(path).expanduser()
    if path.is_dir():
        return list(dict.fromkeys(file for source in find_scans([path]).sources for file in source.files))
    return list_image_files(path)


def _iterate_candidate_files(root: Path, exclude: Path | None) -> Iterator[Path]:
    return (file for _, files in walk_directory(root, exclude) for file in files if _is_candidate([file.name]))


def _is_candidate(path_parts: Sequence[str]) -> bool:
    """Return whether a relative path is neither hidden nor an output of this package."""
    return bool(path_parts) and not any(map(is_hidden, path_parts)) and not _OUTPUT_FILE_NAME.fullmatch(path_parts[-1])


def _search_archive(path: Path, *, is_explicit: bool) -> ScanDiscoveryResult:
    """List the scans in a zip. A zip without scans is a failure if `is_explicit`, and is otherwise skipped."""
    with EntryOpener() as opener:
        try:
            archive = opener.open_archive(path)
            limits.check_archive(archive)
        except Exception as error:
            return ScanDiscoveryResult([create_failed_source([Entry(path)], describe_read_error(error))])
        entries = sorted({Entry(path, member.filename) for member in archive.infolist() if not member.is_dir()})
        candidates = (entry for entry in entries if _is_candidate(entry.display_path.relative_to(path).parts))
        result = classify_entries(candidates, opener)
    if result.sources or result.skipped:
        return result
    if is_explicit:
        return ScanDiscoveryResult([create_failed_source([Entry(path)], _EMPTY_ARCHIVE_REASON)])
    return ScanDiscoveryResult(skipped=[SkippedInput(path, _EMPTY_ARCHIVE_REASON)])


def _describe_mismatch(source: Source, modality: str | None) -> str:
    if not source.frames:
        return ""
    series = source.frames[0].series
    return describe_modality_mismatch(series.modality, series.derivation, expected_modality=modality)


def _list_parent_directories(source: Source) -> tuple[str, ...]:
    """List the directories above `source`, outermost first. A zipped series adds those inside the zip."""
    archive_parts = normalize_path(source.path).parts
    parents = archive_parts[1:-1]
    if source.frames and source.frames[0].entry.member:
        return parents + normalize_path(find_common_directory(source.frames)).parts[len(archive_parts) :]
    return parents
