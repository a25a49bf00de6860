"""An output directory that jobs share, and in which no job destroys a file that it cannot reproduce."""

import itertools
import logging
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Self

from filelock import FileLock, Timeout

from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.errors import OutputError
from hbformer_components.writers.journal import Journal

logger = logging.getLogger(__name__)

STATE_DIRECTORY = ".hbformer"
_ARCHIVE_DIRECTORY = "previous"
_ALTERNATIVE_TAG = "hbformer"


class OutputDirectory:
    """One job's access to an output directory. Use it as a context manager.

    A job writes into its own staging directory, records each file's SHA-256 in the journal, and then renames the file
    into place. It holds a lock while it runs, so the staging directory of a killed job can be recognized and removed.

    Args:
        path: the directory. It is created on entry.
        overwrite: whether files that were edited, or that the journal does not list, may be replaced.

    Raises:
        OutputError: on entry, if the directory cannot be created or written to.
    """

    def __init__(self, path: Path | str, overwrite: bool = False) -> None:
        self.path = Path(str(path)).expanduser().absolute()
        self.overwrite = overwrite
        self.state_directory = self.path / STATE_DIRECTORY
        self.journal = Journal(self.state_directory / "journal.jsonl")
        self.job_id = uuid.uuid4().hex[:12]
        self._jobs_directory = self.state_directory / "jobs"
        self.staging_directory = self._jobs_directory / self.job_id
        self._job_lock = FileLock(self._jobs_directory / f"{self.job_id}.lock")

    def __enter__(self) -> Self:
        with self.wrap_write_errors():
            self._jobs_directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
            with self.journal.lock():
                for job_id in {path.stem for path in self._jobs_directory.iterdir()}:
                    if not self.is_job_running(job_id):
                        self._remove_job_files(job_id)
                self._job_lock.acquire()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._job_lock.release()
        self._remove_job_files(self.job_id)

    def is_job_running(self, job_id: str) -> bool:
        """Return whether a process holds the lock of `job_id`. The caller holds the journal's lock."""
        lock_path = self._jobs_directory / f"{job_id}.lock"
        if not lock_path.exists():
            return False
        try:
            with FileLock(lock_path, timeout=0):
                return False
        except Timeout:
            return True

    @contextmanager
    def wrap_write_errors(self) -> Iterator[None]:
        """Re-raise an `OSError` as an `OutputError` that names this directory and the cause."""
        try:
            yield
        except OSError as error:
            raise OutputError(f"Cannot write to output_dir={str(self.path)!r}: {error.strerror or error}.") from error

    @contextmanager
    def stage(self) -> Iterator[Path]:
        """Yield an empty directory on the same file system, and remove it afterwards. Calls cannot be nested."""
        with self.wrap_write_errors():
            self.staging_directory.mkdir()
        try:
            yield self.staging_directory
        finally:
            shutil.rmtree(self.staging_directory, ignore_errors=True)

    def publish(self, staging_directory: Path, group: str, keep_previous: bool = True) -> dict[str, Path]:
        """Move all files from `staging_directory` into the output directory, under the same relative paths.

        Without `overwrite`, an edited or unrecorded file stays, and the new one is named ``<stem>_hbformer<suffix>``.

        Args:
            staging_directory: the result of `stage`.
            group: names this set of files, which supersedes the last set of that name.
            keep_previous: without `overwrite`, move a superseded set with other content to ``previous/<number>/``.
                Turn this off for files that are derived from the rest of the directory.

        Returns:
            The final path of each file, by its relative path in `staging_directory`.
        """
        digests = {
            path.relative_to(staging_directory).as_posix(): compute_file_digest(path)
            for path in sorted(staging_directory.rglob("*"))
            if path.is_file()
        }
        with self.journal.lock():
            previous_targets = self.journal.sections["groups"].get(group, {})
            if keep_previous and self._differs_from(group, previous_targets, digests):
                self._retire_files(group, previous_targets.values())
                previous_targets = {}
            targets = {name: self._select_target(group, name, digest) for name, digest in digests.items()}
            # The digest of the file in place stays valid, in case the process is killed before the rename.
            valid_digests = {
                f"{group}:{target}": [digests[name], self.compute_digest(target)] for name, target in targets.items()
            }
            self.journal.append(files=valid_digests, groups={group: previous_targets | targets})
            for name, target in targets.items():
                (self.path / target).parent.mkdir(parents=True, exist_ok=True)
                (staging_directory / name).replace(self.path / target)
                if target != name:
                    logger.warning(
                        "Kept %s, which was edited or is not from this program, and wrote %s. --overwrite replaces it.",
                        self.path / name,
                        target,
                    )
        return {name: self.path / target for name, target in targets.items()}

    def compute_digest(self, name: str) -> str | None:
        """Return the SHA-256 of the file at the relative path `name`, or None if there is no such file."""
        path = self.path / name
        return compute_file_digest(path) if path.is_file() else None

    def is_unmodified(self, group: str, name: str) -> bool:
        """Return whether the file `name` exists and has content that was recorded for `group`."""
        digest = self.compute_digest(name)
        return digest is not None and digest in self.journal.sections["files"].get(f"{group}:{name}", ())

    def adopt_files(self, group: str, names: Collection[str]) -> None:
        """Record the current content of the files `names` for `group`, so that `publish` may replace them."""
        self.journal.append(files={f"{group}:{name}": [self.compute_digest(name)] for name in names})

    def find_unused_path(self, name: str, tag: str) -> Path:
        """Return the first of ``<stem>_<tag><suffix>``, ``<stem>_<tag>_2<suffix>``, ... that does not exist."""
        paths = (self.path / candidate for candidate in _iterate_tagged_names(name, tag))
        return next(path for path in paths if not path.exists())

    def _select_target(self, group: str, name: str, digest: str) -> str:
        return next(
            candidate
            for candidate in itertools.chain([name], _iterate_tagged_names(name, _ALTERNATIVE_TAG))
            if self.overwrite
            or not (self.path / candidate).exists()
            or self.is_unmodified(group, candidate)
            or self.compute_digest(candidate) == digest
        )

    def _differs_from(self, group: str, targets: Mapping[str, str], digests: Mapping[str, str]) -> bool:
        recorded_digests = self.journal.sections["files"]
        common_names = targets.keys() & digests.keys()
        return any(recorded_digests[f"{group}:{targets[name]}"][0] != digests[name] for name in common_names)

    def _retire_files(self, group: str, names: Collection[str]) -> None:
        """Archive those of `names` that are unmodified or, with `overwrite`, delete them."""
        names = [name for name in names if self.is_unmodified(group, name)]
        archives = (self.path / _ARCHIVE_DIRECTORY / str(number) for number in itertools.count(1))
        archive = next(path for path in archives if not any((path / name).exists() for name in names))
        for name in names:
            if self.overwrite:
                (self.path / name).unlink()
            else:
                (archive / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).replace(archive / name)
        if names and not self.overwrite:
            logger.info("Moved the earlier %s to %s.", ", ".join(names), archive)

    def _remove_job_files(self, job_id: str) -> None:
        shutil.rmtree(self._jobs_directory / job_id, ignore_errors=True)
        # On Windows, this fails while another job tests the lock. The next job then removes the file.
        with suppress(OSError):
            (self._jobs_directory / f"{job_id}.lock").unlink()


def iterate_numbered_names(name: str) -> Iterator[str]:
    """Yield `name`, then ``<name>_2``, ``<name>_3``, ..."""
    yield name
    for number in itertools.count(2):
        yield f"{name}_{number}"


def check_output_directory(path: Path | str) -> None:
    """Create the directory `path`, and raise `OutputError` unless it is writable. Call this before slow work."""
    with OutputDirectory(path):
        pass


@contextmanager
def publish_outputs(path: Path | str, group: str, overwrite: bool = False) -> Iterator[Path]:
    """Yield a staging directory, and publish its files in the directory `path` if the block succeeds.

    See `OutputDirectory.publish` for `group` and for the treatment of existing files.
    """
    with OutputDirectory(path, overwrite) as output, output.stage() as staging_directory, output.wrap_write_errors():
        yield staging_directory
        output.publish(staging_directory, group)


def find_published_file(path: Path, group: str, name: str) -> Path:
    """Return where the file `name` of `group` was last published in the directory `path`. It defaults to `name`."""
    output = OutputDirectory(path)
    output.journal.refresh()
    return output.path / output.journal.sections["groups"].get(group, {}).get(name, name)


def _iterate_tagged_names(name: str, tag: str) -> Iterator[str]:
    path = PurePosixPath(name)
    suffix = "".join(path.suffixes[-2:]) if path.suffix == ".gz" else path.suffix
    for stem in iterate_numbered_names(f"{name.removesuffix(suffix)}_{tag}"):
        yield stem + suffix
