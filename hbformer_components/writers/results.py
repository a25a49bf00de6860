"""The rules by which results are claimed, named and added to an output directory."""

import hashlib
import itertools
import json
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.io import Source
from hbformer_components.reports.views import ScanViews
from hbformer_components.writers.base import DICOM_SEG_SUFFIX, MEASUREMENTS_SUFFIX, PREVIEW_SUFFIX, VIEWS_SUFFIX
from hbformer_components.writers.directory import OutputDirectory, iterate_numbered_names
from hbformer_components.writers.manifest import (
    MANIFEST_NAME,
    REPORT_NAME,
    TABLE_NAME,
    Entry,
    import_manifest,
    set_aside_if_damaged,
)

logger = logging.getLogger(__name__)

# A DICOM SEG gets new UIDs each time, and the slices of a preview depend on the number of inputs.
_VARYING_SUFFIXES = (DICOM_SEG_SUFFIX, PREVIEW_SUFFIX)
_MAX_BUNDLE_NAME_LENGTH = 64
_STAMP_LENGTH = 16


@dataclass(frozen=True)
class ModelIdentity:
    """Everything but the input that determines a result. The fields are stored in the manifest."""

    bundle: str
    bundle_version: str
    weights_sha256: str
    settings: str
    ensemble_size: int = 1


@dataclass
class StagedResult:
    """What the writers produced for one scan.

    Args:
        paths: the files in the staging directory, by suffix.
        suffixes_by_writer: the suffixes of each writer that succeeded.
        errors: a message for each failure, without absolute paths.
    """

    paths: dict[str, Path] = field(default_factory=dict)
    suffixes_by_writer: dict[str, list[str]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)


class ResultStore:
    """The results in an output directory, as one job sees them.

    Without `output.overwrite`, no file is replaced. A new result joins an earlier one if it reproduces it, and
    otherwise gets a name of its own.

    Args:
        output: the open directory.
        model: this job's bundle, weights and settings.
        writer_names: the writers whose files a finished result has.
    """

    def __init__(self, output: OutputDirectory, model: ModelIdentity, writer_names: Collection[str]) -> None:
        self.output = output
        self.model = model
        self.writer_names = writer_names
        self._journal = output.journal
        self._entries: dict[str, Entry] = output.journal.sections["scans"]
        # These indices may also hold names that have since been deleted or reused.
        self._names_by_source: defaultdict[str, set[str]] = defaultdict(set)
        self._names_by_casefold: dict[str, str] = {}
        self._claimed_stamps: dict[str, str] = {}
        self._journal.subscribe("scans", self._index_entry)
        with self._journal.lock():
            import_manifest(output)

    def claim(self, source: Source) -> Literal["claimed", "finished", "busy"]:
        """Reserve `source` until `commit`, unless it is finished or a running job has reserved it for this model."""
        stamp = _compute_stamp(source)
        claim_key = self._get_claim_key(source)
        with self._journal.lock():
            owner = self._journal.sections["claims"].get(claim_key)
            if owner and self.output.is_job_running(owner):
                return "busy"
            entries = self._select_bundle_entries(self._find_entries(source))
            for name, entry in entries.items():
                if name + MEASUREMENTS_SUFFIX in entry["outputs"]:
                    set_aside_if_damaged(self.output, name + MEASUREMENTS_SUFFIX)
                if not self.output.overwrite and self._is_current(entry, stamp) and self._is_complete(name, entry):
                    self._delete_entries(other for other, failure in entries.items() if not failure["outputs"])
                    if entry["error"]:
                        self._journal.append(scans={name: {**entry, "status": "done", "error": None}})
                    return "finished"
            self._journal.append(claims={claim_key: self.output.job_id})
        self._claimed_stamps[claim_key] = stamp
        return "claimed"

    def commit(self, source: Source, staged: StagedResult) -> tuple[str, Entry]:
        """Record the result or failure of a claimed `source`, move its files into place, and release the claim."""
        claim_key = self._get_claim_key(source)
        digests = {suffix: compute_file_digest(path) for suffix, path in staged.paths.items() if suffix != VIEWS_SUFFIX}
        entry = self._create_entry(source, staged, self._claimed_stamps.pop(claim_key))
        with self._journal.lock():
            # Entries without files yield their names, so that the first result of a scan has the plain name.
            related = self._find_entries(source)
            empty_entries = {name: old for name, old in related.items() if not has_files(self.output.path, old)}
            self._delete_entries(empty_entries)
            name = self._add_result(source, entry, staged, digests)
            for old in empty_entries.values():
                if not old["outputs"] and old["bundle"] != self.model.bundle:
                    self._add_result(source, old, StagedResult(), {})
            self._journal.append(claims={claim_key: None})
            return name, self._entries[name]

    def _add_result(self, source: Source, entry: Entry, staged: StagedResult, digests: Mapping[str, str]) -> str:
        """Select the name of `entry`, record it, and move its files into place. The caller holds the lock."""
        related = self._find_entries(source)
        bundle_entries = self._select_bundle_entries(related) if digests else {}
        name = next((name for name, old in bundle_entries.items() if self._reproduces(name, old, entry, digests)), None)
        is_reproduced = name is not None
        if name is None and source.frames:
            # An entry of format 1 has only a path, which several DICOM series may share.
            related = {key: old for key, old in related.items() if old["source_id"] or key == source.name}
            bundle_entries = {key: old for key, old in bundle_entries.items() if key in related}
        obsolete_files: list[str] = []
        if name is not None:
            old = related[name]
            entry |= {key: old[key] for key in ("scan", "outputs", "sha256")}  # type: ignore[typeddict-item]
            entry["writers"] = old["writers"] | entry["writers"]
            if old["status"] == "done":
                entry["status"] = "done"
        elif bundle_entries and self.output.overwrite and not entry["error"]:
            name = next(iter(bundle_entries))
            entry["scan"] = related[name]["scan"]
            obsolete_files = self._list_unedited_files(related[name])
        else:
            name = self._allocate_name(source, entry["bundle"], related.values(), digests)
            entry["scan"] = next((old["scan"] for old in related.values()), name)
            if bundle_entries:
                logger.warning(
                    "%s: the earlier result %r is kept, because other weights, options or input produced it. The new "
                    "result is %r. --overwrite replaces the earlier one.",
                    source.path,
                    next(iter(bundle_entries)),
                    name,
                )
        moved_suffixes = self._select_files(name, entry, digests)
        if VIEWS_SUFFIX in staged.paths:
            moved_suffixes.append(VIEWS_SUFFIX)
        elif not is_reproduced:
            obsolete_files = [*obsolete_files, get_file_name(name, VIEWS_SUFFIX)]

        # In this order, a kill at any point leaves only missing files, which a rerun writes.
        moved_files = {suffix: get_file_name(name, suffix) for suffix in moved_suffixes}
        for file_name in {*obsolete_files, *moved_files.values()}:
            (self.output.path / file_name).unlink(missing_ok=True)
        self._journal.append(scans={name: entry})
        for suffix, file_name in moved_files.items():
            (self.output.path / file_name).parent.mkdir(exist_ok=True)
            staged.paths[suffix].replace(self.output.path / file_name)
        return name

    def _select_files(self, name: str, entry: Entry, digests: Mapping[str, str]) -> list[str]:
        """Return the suffixes of the staged files to move into place, and list the result's files in `entry`."""
        moved_suffixes = []
        for suffix, digest in digests.items():
            file_name = name + suffix
            exists = (self.output.path / file_name).exists()
            if self.output.overwrite or not exists or self.output.compute_digest(file_name) == digest:
                entry["sha256"] = entry["sha256"] | {file_name: digest}
                entry["outputs"] = list(dict.fromkeys([*entry["outputs"], file_name]))
                if self.output.overwrite or not exists:
                    moved_suffixes.append(suffix)
            elif file_name not in entry["outputs"]:
                entry["error"] = f"{file_name} exists and is not from this program. Move it, or use --overwrite."
                entry["writers"] = {key: value for key, value in entry["writers"].items() if suffix not in value}
                logger.error("Failed: %s", entry["error"])
        return moved_suffixes

    def _reproduces(self, name: str, old: Entry, new: Entry, digests: Mapping[str, str]) -> bool:
        """Return whether the same weights gave files equal to those that were first written for `old`."""
        matches = []
        for suffix, digest in digests.items():
            file_name = name + suffix
            if suffix in _VARYING_SUFFIXES or file_name not in old["outputs"]:
                continue
            # Format 1 recorded no digests.
            if old_digest := old["sha256"].get(file_name) or self.output.compute_digest(file_name):
                matches.append(old_digest == digest)
        if not matches:
            return self._is_current(old, new["input_stamp"])
        return all(matches) and old["weights_sha256"] == new["weights_sha256"]

    def _allocate_name(self, source: Source, bundle: str, related: Iterable[Entry], digests: Mapping[str, str]) -> str:
        """Return a free name: `<name>[_<number>]` for a new scan, else `<scan>_<bundle>[_<number>]`."""
        candidates: Iterable[str] = iterate_numbered_names(source.name)
        if scan := next((entry["scan"] for entry in related), None):
            candidates = itertools.chain([scan], iterate_numbered_names(f"{scan}_{bundle[:_MAX_BUNDLE_NAME_LENGTH]}"))
        return next(name for name in candidates if self._is_name_free(name, digests))

    def _is_name_free(self, name: str, digests: Mapping[str, str]) -> bool:
        if self._names_by_casefold.get(name.casefold()) in self._entries:
            return False
        for suffix, digest in digests.items():
            file_name = name + suffix
            if file_name.casefold() in (MANIFEST_NAME, TABLE_NAME, REPORT_NAME):
                return False
            is_occupied = (self.output.path / file_name).exists() and self.output.compute_digest(file_name) != digest
            if is_occupied and not self.output.overwrite:
                return False
        return True

    def _create_entry(self, source: Source, staged: StagedResult, stamp: str) -> Entry:
        fields: Any = {
            "input": _format_input(source),
            "status": "failed" if staged.errors else "done",
            "error": "; ".join(staged.errors) or None,
            "outputs": [],
            "input_stamp": stamp,
            **asdict(self.model),
            "scan": source.name,
            # The identity of a source that discovery could not read may change when it is repaired.
            "source_id": None if source.problem else source.identity,
            "source": source.describe(),
            "sha256": {},
            "writers": staged.suffixes_by_writer,
        }
        return fields

    def _find_entries(self, source: Source) -> dict[str, Entry]:
        """Return the entries of `source`, first results first. Those without a `source_id` match by path."""
        entries = {}
        keys = (source.identity, _format_input(source))
        names = {name for key in keys for name in self._names_by_source.get(key, ())}
        for name in sorted(names, key=lambda name: (name != source.name, len(name), name)):
            entry = self._entries.get(name)
            if entry is None or (entry["source_id"] or entry["input"]) not in keys:
                continue
            if entry["source_id"] or entry["outputs"] or entry["scan"].startswith(source.name):
                entries[name] = entry
        return entries

    def _index_entry(self, name: str, entry: Entry) -> None:
        self._names_by_source[entry["source_id"] or entry["input"]].add(name)
        self._names_by_casefold[name.casefold()] = name

    def _select_bundle_entries(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        return {name: entry for name, entry in entries.items() if entry["bundle"] == self.model.bundle}

    def _delete_entries(self, names: Iterable[str]) -> None:
        if deletions := dict.fromkeys(names):
            self._journal.append(scans=deletions)

    def _is_current(self, entry: Entry, stamp: str) -> bool:
        recorded = (entry["input_stamp"], entry["weights_sha256"], entry["settings"])
        return recorded == (stamp, self.model.weights_sha256, self.model.settings)

    def _is_complete(self, name: str, entry: Entry) -> bool:
        if not entry["outputs"] or not entry["writers"].keys() >= set(self.writer_names):
            return False
        suffixes = [suffix for writer_name in self.writer_names for suffix in entry["writers"][writer_name]]
        if VIEWS_SUFFIX in suffixes and read_views(self.output.path, name) is None:
            return False
        return all((self.output.path / get_file_name(name, suffix)).exists() for suffix in suffixes)

    def _list_unedited_files(self, entry: Entry) -> list[str]:
        digests = {file_name: self.output.compute_digest(file_name) for file_name in entry["outputs"]}
        return [file_name for file_name, digest in digests.items() if entry["sha256"].get(file_name, digest) == digest]

    def _get_claim_key(self, source: Source) -> str:
        return compute_short_digest([source.identity, source.name, asdict(self.model)])


def get_file_name(name: str, suffix: str) -> str:
    """Return the path of a result's file, relative to the output directory."""
    return f".views/{name}.json" if suffix == VIEWS_SUFFIX else name + suffix


def has_files(directory: Path, entry: Entry) -> bool:
    """Return whether any output of `entry` exists."""
    return any((directory / file_name).exists() for file_name in entry["outputs"])


def read_views(directory: Path, name: str) -> ScanViews | None:
    """Return the stored views of the result `name`, or None if they are missing or damaged."""
    try:
        return ScanViews.from_json(json.loads((directory / get_file_name(name, VIEWS_SUFFIX)).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def compute_short_digest(value: Any) -> str:
    """Return a short digest of the JSON form of `value`."""
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:_STAMP_LENGTH]


def _format_input(source: Source) -> str:
    return str(source.path.resolve()).encode(errors="backslashreplace").decode()


def _compute_stamp(source: Source) -> str:
    """Return a digest of the names, sizes and modification times of the files of `source`."""
    statuses = {file: file.stat() for file in source.files if file.exists()}
    return compute_short_digest([(file.name, status.st_size, status.st_mtime_ns) for file, status in statuses.items()])
