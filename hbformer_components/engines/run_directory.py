"""The files of a training run's directory, and the rules for starting or resuming a run in it."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.weights import read_torch_file
from hbformer_components.engines.run_settings import describe_differences
from hbformer_components.errors import OutputError, StoredFileError, TrainingError, UserError
from hbformer_components.files import check_format_version, read_json_object

CHECKPOINT_FORMAT = 2
RUN_FORMAT = 2

# A shell, a job scheduler, TensorBoard or MLflow creates such files before the run starts. A run replaces none of them.
_IGNORED_FILES = (".*", "*.log", "*.out", "*.err", "events.out.tfevents.*", "config_*.json", "mlruns*")
_MAX_LISTED_DIFFERENCES = 4


@dataclass(frozen=True)
class RunDirectory:
    """The directory `path` of one run. It need not exist."""

    path: Path

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def record_path(self) -> Path:
        return self.path / "run.json"

    @property
    def result_path(self) -> Path:
        return self.path / "result.json"

    def read_checkpoint(self) -> dict[str, Any]:
        """Return the checkpoint. Raises `StoredFileError` if it is damaged or has a newer format."""
        try:
            checkpoint = read_torch_file(self.checkpoint_path, StoredFileError)
        except StoredFileError as error:
            raise StoredFileError(f"{error} Restore it, or set a new output_dir.") from error
        check_format_version(checkpoint, CHECKPOINT_FORMAT, self.checkpoint_path)
        return checkpoint

    def read_record(self) -> dict[str, Any] | None:
        """Return the content of `run.json`, or None if it is missing or damaged. A newer format is an error."""
        try:
            record = read_json_object(self.record_path)
        except StoredFileError:
            return None
        check_format_version(record, RUN_FORMAT, self.record_path)
        return record if isinstance(record.get("settings"), dict) else None

    def read_settings(self) -> dict[str, Any]:
        """Return the run's settings from `run.json`, or else from the checkpoint."""
        if record := self.read_record():
            return record["settings"]
        if self.checkpoint_path.exists() and (settings := self.read_checkpoint().get("settings")):
            return json.loads(settings)
        raise StoredFileError(f"{self.record_path}: is missing or damaged. Restore it, or set a new output_dir.")

    def is_empty(self) -> bool:
        """Return whether the directory is missing, or has only files that match `_IGNORED_FILES`."""
        return not self.path.exists() or not _contains_files(self.path)

    def check_usable(self, settings: Mapping[str, Any], resume: bool) -> None:
        """Raise a `UserError` unless a run with `settings` can start or resume here without losing a file."""
        name = f"output_dir={str(self.path)!r}"
        if self.path.is_file():
            raise OutputError(f"{name} is a file, expected a directory.")
        if self.checkpoint_path.exists():
            if not resume:
                raise TrainingError(f"{name} contains a run, and resume is false. Set a new output_dir.")
            if differences := describe_differences(settings, self.read_settings()):
                listed = "; ".join(differences[:_MAX_LISTED_DIFFERENCES])
                raise TrainingError(f"Cannot resume {name}: {listed}. Restore the setting, or set a new output_dir.")
        elif not self.is_empty():
            if not self.record_path.exists():
                raise OutputError(f"{name} is not empty and contains no run. Set a new output_dir.")
            # A run that stopped in its first epoch has written nothing but `run.json`.
            if _contains_files(self.path, self.record_path.name):
                raise OutputError(
                    f"{name} contains the results of a run, but no {self.checkpoint_path.name} to resume from. "
                    "Set a new output_dir."
                )

    def claim(self, settings: Mapping[str, Any], resume: bool) -> BaseFileLock:
        """Create the directory and return its acquired lock. The operating system releases it if the process dies."""
        self.check_usable(settings, resume)
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout as error:
            raise OutputError(f"output_dir={str(self.path)!r} is in use by another run. Set a new one.") from error
        try:
            # Another run may have written and exited between the first check and the lock.
            self.check_usable(settings, resume)
        except BaseException:
            lock.release()
            raise
        return lock


def claim_default_directory(
    source: Bundle, settings: Mapping[str, Any], resume: bool
) -> tuple[RunDirectory, BaseFileLock]:
    """Claim the first `runs/<bundle>_<number>` that is unused or, with `resume`, an unfinished run with `settings`."""
    numbers = itertools.count(1)
    while True:
        directory = RunDirectory(Path("runs", f"{source.name}_{next(numbers)}").absolute())
        if directory.path.is_file() or directory.result_path.exists():
            continue
        try:
            if directory.is_empty() or (resume and not describe_differences(settings, directory.read_settings())):
                return directory, directory.claim(settings, resume)
        except UserError:
            continue


def _contains_files(directory: Path, *ignored_names: str) -> bool:
    return any(
        _contains_files(path) if path.is_dir() else True
        for path in directory.iterdir()
        if not any(map(path.match, (*_IGNORED_FILES, *ignored_names)))
    )
