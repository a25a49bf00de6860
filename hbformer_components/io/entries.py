"""Uniform access to files on disk and zip members. A zip is never extracted under its members' names."""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from zipfile import ZipFile


@dataclass(frozen=True, order=True)
class Entry:
    """The file at `path`, or the `member` of the zip at `path`."""

    path: Path
    member: str = ""

    @property
    def display_path(self) -> Path:
        """The path for messages, in which a member appears below its zip."""
        return self.path.joinpath(*re.split(r"[/\\]", self.member)) if self.member else self.path


class EntryOpener(ExitStack):
    """Opens entries, and keeps each zip open so that its central directory is parsed once."""

    def __init__(self) -> None:
        super().__init__()
        self._archives: dict[Path, ZipFile] = {}

    def open_archive(self, path: Path) -> ZipFile:
        """Return the zip at `path`, which stays open until this context exits."""
        if path not in self._archives:
            self._archives[path] = self.enter_context(ZipFile(path))
        return self._archives[path]

    def open(self, entry: Entry) -> IO[bytes]:
        """Open `entry` for binary reading."""
        return self.open_archive(entry.path).open(entry.member) if entry.member else entry.path.open("rb")

    def get_size(self, entry: Entry) -> int:
        """Return the uncompressed size of `entry` in bytes."""
        if entry.member:
            return self.open_archive(entry.path).getinfo(entry.member).file_size
        return entry.path.stat().st_size
