"""Messages for the manifest and the report, which get shared and therefore hold no absolute path or header value."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from hbformer_components.errors import describe_error

_ABSOLUTE_DIRECTORY = re.compile(r"""(?<![^\s'"(=\[])(?:[A-Za-z]:)?[/\\]+(?:[^/\\\s'"]+[/\\]+)+""")


def describe_failure(error: Exception, directories: Iterable[Path]) -> str:
    """Return one line with the cause of `error`. An unexpected error may quote a header, so only its type is given."""
    message = describe_error(error) or f"unexpected {type(error).__name__}. The command's log has the details."
    return remove_directories(message, directories)


def remove_directories(message: str, directories: Iterable[Path]) -> str:
    """Reduce each absolute path in `message` to its last part. Only `directories` may contain spaces."""
    prefixes = {str(directory.absolute()) for directory in directories if directory.absolute().name}
    for prefix in sorted(prefixes, key=len, reverse=True):
        message = message.replace(prefix + os.sep, "")
    return _ABSOLUTE_DIRECTORY.sub("", message).encode(errors="backslashreplace").decode()
