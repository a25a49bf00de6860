"""Isolation of pydicom and highdicom, whose warnings, log records and exceptions quote header values."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from hbformer_components.errors import UserError

_LOGGER_NAMES = ("pydicom", "highdicom")
# Warning filters and logger levels are process-wide, and scans are read and written in different threads.
_LOCK = threading.RLock()


@contextmanager
def suppress_header_values(error_type: type[UserError], message: str) -> Iterator[None]:
    """Discard the DICOM libraries' warnings and log records, and replace the text of their exceptions.

    Args:
        error_type: raised instead of any exception except a `UserError`, a `MemoryError` or a system call's error.
        message: its text. The type of the original exception is appended.
    """
    # The first import of pydicom resets the level of its logger.
    import pydicom  # noqa: F401

    with _LOCK, warnings.catch_warnings(action="ignore"):
        levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGER_NAMES)}
        for logger in levels:
            logger.setLevel(logging.CRITICAL + 1)
        try:
            yield
        except Exception as error:
            if isinstance(error, UserError | MemoryError) or (isinstance(error, OSError) and error.errno):
                raise
            raise error_type(f"{message} ({type(error).__name__})") from None
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)
