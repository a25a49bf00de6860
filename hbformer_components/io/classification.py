"""Classification of files or zip members into scans, damaged scans and skipped inputs."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hbformer_components.errors import InputError, describe_read_error
from hbformer_components.io.dicom.headers import Frame, has_dicom_signature, read_frames
from hbformer_components.io.dicom.image_types import NotAVolumeError
from hbformer_components.io.dicom.series import find_auxiliary_images, group_series
from hbformer_components.io.directories import normalize_path
from hbformer_components.io.entries import Entry, EntryOpener
from hbformer_components.io.source import ScanDiscoveryResult, SkippedInput, Source, list_image_files, split_file_name

EMPTY_FILE_PROBLEM = "the file is empty (0 bytes)"
_UNKNOWN_FORMAT_PROBLEM = "the file is not a NIfTI, NRRD, MetaImage, DICOM, PNG, JPEG, TIFF, BMP, slide or zip file"


@dataclass
class _DicomInventory:
    """The files that may be DICOM, by the result of reading their headers.

    Args:
        frames: of the valid images.
        damaged: by directory and problem, so that a series of 300 such files is reported once.
        skipped: by directory and reason.
        empty: files of 0 bytes that have no known suffix.
    """

    frames: list[Frame] = field(default_factory=list)
    damaged: dict[tuple[Path, str], list[Entry]] = field(default_factory=lambda: defaultdict(list))
    skipped: dict[tuple[Path, str], list[Entry]] = field(default_factory=lambda: defaultdict(list))
    empty: list[Entry] = field(default_factory=list)

    def add_entry(self, entry: Entry, opener: EntryOpener, *, is_explicit: bool) -> None:
        has_dicom_suffix = split_file_name(entry.display_path.name)[1] == "dicom"
        try:
            with opener.open(entry) as file:
                byte_count = opener.get_size(entry)
                if has_dicom_signature(file):
                    self.frames += read_frames(file, entry, byte_count)
                elif has_dicom_suffix or is_explicit:
                    problem = "the file is not a DICOM file" if has_dicom_suffix else _UNKNOWN_FORMAT_PROBLEM
                    raise InputError(problem if byte_count else EMPTY_FILE_PROBLEM)
                elif not byte_count:
                    self.empty.append(entry)
        except NotAVolumeError as error:
            self.skip_entry(entry, str(error))
        except Exception as error:
            group_path = entry.display_path if is_explicit else entry.display_path.parent
            self.damaged[group_path, describe_read_error(error)].append(entry)

    def skip_entry(self, entry: Entry, reason: str) -> None:
        self.skipped[entry.display_path.parent, reason].append(entry)

    def mark_empty_slices_as_damaged(self) -> None:
        """Mark each empty file whose name differs only in its digits from that of a slice in its directory."""
        slice_patterns = {_get_name_pattern(frame.entry) for frame in self.frames} if self.empty else set()
        for entry in self.empty:
            if _get_name_pattern(entry) in slice_patterns:
                self.damaged[entry.display_path.parent, EMPTY_FILE_PROBLEM].append(entry)


def classify_entries(
    entries: Iterable[Entry], opener: EntryOpener, *, explicit_entries: Collection[Entry] = ()
) -> ScanDiscoveryResult:
    """Classify the members of one zip, or all the files on disk. The sources' names are not yet unique.

    Args:
        explicit_entries: the files that the user named. They are never ignored for their type or location.
    """
    result = ScanDiscoveryResult()
    inventory = _DicomInventory()
    images_2d = []
    for entry in entries:
        file_format = split_file_name(entry.display_path.name)[1]
        if file_format == "zip":
            result.skipped.append(SkippedInput(entry.display_path, "a zip inside a zip; extract the outer zip"))
        elif file_format == "image_2d" and entry not in explicit_entries:
            images_2d.append(entry)
        elif file_format in (None, "dicom"):
            inventory.add_entry(entry, opener, is_explicit=entry in explicit_entries)
        else:
            result.sources.append(_create_file_source(entry))
    inventory.mark_empty_slices_as_damaged()

    volumes = group_series(inventory.frames)
    auxiliary_frames = find_auxiliary_images(volumes)
    volumes = [volume for volume in volumes if volume[0] not in auxiliary_frames]
    for entry in sorted({frame.entry for frame in auxiliary_frames}):
        inventory.skip_entry(entry, "a single view, such as a localizer or a key image")

    # Discs and exports have thumbnails and viewer icons beside the DICOM files.
    series_directories = {
        volume[0].entry.display_path.parent for volume in volumes if volume[0].entry != volume[-1].entry
    }
    skipped_paths = (group[0].display_path for group in inventory.skipped.values())
    disc_directories = {path.parent for path in skipped_paths if path.name.upper() == "DICOMDIR"}
    for entry in images_2d:
        path = entry.display_path
        if path.parent in series_directories or not disc_directories.isdisjoint(path.parents):
            inventory.skip_entry(entry, "a 2D image among DICOM files")
        else:
            result.sources.append(_create_file_source(entry))

    result.sources.extend(list(_create_series_sources(volumes, result.sources, explicit_entries)))
    for (_, problem), group in inventory.damaged.items():
        result.sources.append(create_failed_source(group, problem))
    for (_, reason), group in inventory.skipped.items():
        result.skipped.append(SkippedInput(group[0].display_path, _append_file_count(reason, group)))
    return result


def create_failed_source(entries: list[Entry], problem: str) -> Source:
    """Create one source for `entries`, which raises `problem` when it is read."""
    path = entries[0].display_path
    files = tuple(dict.fromkeys(entry.path for entry in entries))
    return Source(split_file_name(path.name)[0], path, files, problem=_append_file_count(problem, entries))


def find_common_directory(frames: Sequence[Frame]) -> Path:
    """Return the innermost directory that contains all of `frames`."""
    directories = {frame.entry.display_path.parent for frame in frames}
    if len(directories) == 1:
        return directories.pop()
    return Path(os.path.commonpath(list(map(normalize_path, directories))))


def _get_name_pattern(entry: Entry) -> tuple[Path, str]:
    return entry.display_path.parent, re.sub(r"\d+", "0", entry.display_path.name)


def _create_file_source(entry: Entry) -> Source:
    path = entry.display_path
    return Source(split_file_name(path.name)[0], path, tuple(list_image_files(entry.path)), entry=entry)


def _append_file_count(message: str, entries: list[Entry]) -> str:
    return message if len(entries) == 1 else f"{message} (and {len(entries) - 1} more in that directory)"


def _create_series_sources(
    volumes: list[list[Frame]], other_sources: list[Source], explicit_entries: Collection[Entry]
) -> Iterator[Source]:
    """Name each series after its zip or directory.

    A single-file series is named after its file if that is explicit, or if its directory has other scans.
    """
    containers = [
        volume[0].entry.path if volume[0].entry.member else find_common_directory(volume) for volume in volumes
    ]
    scan_counts = Counter([*containers, *(source.path.parent for source in other_sources)])
    paths = []
    for volume, container in zip(volumes, containers, strict=True):
        entry = volume[0].entry
        is_single_file = not entry.member and all(frame.entry == entry for frame in volume)
        is_named_after_file = is_single_file and (entry in explicit_entries or scan_counts[container] > 1)
        paths.append(entry.path if is_named_after_file else container)

    series_counts = Counter(paths)
    for volume, path in zip(volumes, paths, strict=True):
        name = normalize_path(path).name if path.is_dir() else split_file_name(path.name)[0]
        if series_counts[path] > 1 and volume[0].series.number is not None:
            name += f"_{volume[0].series.number}"
        yield Source(name, path, tuple(dict.fromkeys(frame.entry.path for frame in volume)), frames=tuple(volume))
