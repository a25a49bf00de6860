"""Errors that the user can correct. Entry points print them as one line, without a traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MAX_CAUSE_LENGTH = 300
_INSTANTIATION_FAILURE = re.compile("Failed to instantiate component '(.+?)'")


class UserError(Exception):
    """Invalid input or option. The message is one line that names the cause and, where there is one, the fix."""


class ConfigError(UserError):
    """A bundle, a config entry or a command-line option is invalid."""


class InputError(UserError):
    """An input file cannot be read, or exceeds a limit."""


class IncompatibleInputError(InputError):
    """An image is readable, but its modality, units or channels are not those of the bundle."""


class DatasetError(UserError):
    """The files of a dataset cannot be discovered or paired."""


class SplitError(DatasetError):
    """Cases cannot be assigned to patients, or patients to splits."""


class UnmatchedOptionError(SplitError):
    """An option that groups or selects cases matches no case of the dataset."""

    def __init__(self, message: str, option_name: str = "") -> None:
        super().__init__(message)
        self.option_name = option_name


class LabelError(DatasetError):
    """A mask's values or grid cannot be mapped onto the bundle's labels or the image."""


class WeightsError(UserError):
    """A weights file is missing or damaged, or does not match the network."""


class StoredFileError(UserError):
    """A checkpoint, manifest or other state file is damaged, or has a newer format."""


class OutputError(UserError):
    """An output cannot be written, or would replace a file that cannot be reproduced."""


class TrainingError(UserError):
    """Training cannot start, resume or continue."""


class BatchError(UserError):
    """Some inputs of a batch failed. The others were processed."""


class MissingDependencyError(UserError):
    """A feature requires an optional package that is not installed."""


def find_user_error(error: BaseException | None) -> UserError | None:
    """Return the first `UserError` in the cause chain of `error`. MONAI wraps what a transform or a config raises."""
    return next((cause for cause in _iterate_causes(error) if isinstance(cause, UserError)), None)


def describe_error(error: BaseException) -> str | None:
    """Return one line with the cause of an expected error, or None for any other, which deserves a traceback."""
    cause = _find_expected_cause(error)
    if isinstance(cause, KeyboardInterrupt):
        return f"Interrupted by {str(cause) or 'SIGINT'}. Run the same command to continue."
    if isinstance(cause, MemoryError):
        return f"Out of memory. {cause}".strip()
    if isinstance(cause, OSError) and cause.strerror:
        path = cause.filename2 or cause.filename
        return f"{path}: {cause.strerror}" if path else cause.strerror
    return None if cause is None else " ".join(str(cause).splitlines())


@contextmanager
def unwrap_errors() -> Iterator[None]:
    """Re-raise an expected error itself, in place of the `RuntimeError` that MONAI wraps it in."""
    try:
        yield
    except (RuntimeError, ImportError) as error:
        if (cause := _find_expected_cause(error)) is None:
            raise
        raise cause from cause.__cause__


@contextmanager
def prefix_input_errors(path: Path) -> Iterator[None]:
    """Prefix `path` to the message of an `InputError` from code that sees only the image in memory."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _find_expected_cause(error: BaseException) -> BaseException | None:
    """Return the `UserError`, system error or interrupt behind `error`. A rejected component gives a `ConfigError`."""
    if user_error := find_user_error(error):
        return user_error
    for cause in _iterate_causes(error):
        if isinstance(cause, OSError | MemoryError | KeyboardInterrupt):
            return cause
        if isinstance(cause, ImportError):
            return ConfigError(str(cause).partition("\n")[0])
        component = _INSTANTIATION_FAILURE.match(str(cause))
        if component and isinstance(cause.__cause__, TypeError | ValueError):
            return ConfigError(f"The config has invalid arguments for {component[1]}: {cause.__cause__}")
    return None


def describe_read_error(error: Exception) -> str:
    """Return the cause of a failed read as one line."""
    if isinstance(error, UserError):
        return str(error)
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return f"cannot be read ({' '.join(text.split())[:_MAX_CAUSE_LENGTH] or type(error).__name__})"


@contextmanager
def wrap_read_errors(path: Path, error_type: type[UserError] = InputError) -> Iterator[None]:
    """Re-raise any exception as a `UserError` that names `path`. Decoders raise arbitrary types on damaged files.

    Args:
        path: the file that the block reads.
        error_type: the type to raise. An exception that is already a subclass of `UserError` keeps its type.
    """
    try:
        yield
    except Exception as error:
        raised_type = type(error) if type(error) is not UserError and isinstance(error, UserError) else error_type
        raise raised_type(" ".join(f"{path}: {describe_read_error(error)}".splitlines())) from error
