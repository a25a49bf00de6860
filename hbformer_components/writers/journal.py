"""An append-only key-value log that several processes share."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from hbformer_components.files import check_format_version

JOURNAL_FORMAT = 1


class Journal:
    """A JSON Lines file. Each line sets keys in one or more sections, and the value null deletes a key.

    A process parses each line once, so the cost of an update does not depend on the length of the file. A line that a
    crash or a full disk truncated is ignored.

    Args:
        path: the file. It is created by the first `append`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sections: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self._listeners: dict[str, Callable[[str, Any], None]] = {}
        self._lock = FileLock(path.with_suffix(".lock"))
        self._offset = 0

    def subscribe(self, section: str, listener: Callable[[str, Any], None]) -> None:
        """Call `listener` with each key and value that is set in `section`, starting with the current ones."""
        self._listeners[section] = listener
        for key, value in self.sections[section].items():
            listener(key, value)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other processes, and bring `sections` up to date. The lock is reentrant."""
        with self._lock:
            self.refresh()
            yield

    def refresh(self) -> None:
        """Apply the lines that were appended since the last call. This needs no write access.

        Raises:
            StoredFileError: if a line has a newer format.
        """
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                self._apply_line(line)
                self._offset += len(line)

    def append(self, **updates: Mapping[str, Any]) -> None:
        """Set keys, given by section, in one atomic step."""
        line = json.dumps({"format": JOURNAL_FORMAT, "updates": updates}, separators=(",", ":"))
        with self._lock:
            with self.path.open("ab") as file:
                # The separator comes first, so that a truncated line cannot corrupt the next one.
                file.write(f"\n{line}".encode())
            self.refresh()

    def _apply_line(self, line: bytes) -> None:
        try:
            record = json.loads(line)
        except ValueError:
            return
        if not isinstance(record, dict):
            return
        check_format_version(record, JOURNAL_FORMAT, self.path)
        for section, values in record.get("updates", {}).items():
            for key, value in values.items():
                # Deleting first keeps a section in the order of the latest updates.
                self.sections[section].pop(key, None)
                if value is not None:
                    self.sections[section][key] = value
                    if section in self._listeners:
                        self._listeners[section](key, value)
