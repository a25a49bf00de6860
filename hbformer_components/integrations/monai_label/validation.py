"""Validation of the values in a MONAI Label request. Importing this module does not require MONAI Label.

Label 0.8.5 copies request values into a bundle's config, where MONAI evaluates them, and into file paths, command lines
and environment variables.
"""

import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from hbformer_components.bundle import escape_config_text
from hbformer_components.errors import ConfigError

# Query and path parameters that Label uses as the name of a file or directory.
_FILE_NAME_PARAMETERS = ("image", "label", "id", "tag", "session_id")
# Entries that the server adds to a request. `bundle_path` is appended to the PYTHONPATH of a background task.
_SERVER_OPTIONS = ("bundle_path", "image", "image_path", "session")
_SUBMITTED_TAG = "final"


@dataclass(frozen=True)
class _Constraint:
    """A predicate on an option's value, with a description for the error message."""

    description: str
    is_satisfied: Callable[[Any], object]

    def check(self, key: str, value: Any) -> None:
        if not self.is_satisfied(value):
            raise ConfigError(f"Request option {key} must be {self.description}, got {reprlib.repr(value)}.")


def _require_pattern(pattern: str, description: str) -> _Constraint:
    return _Constraint(description, lambda value: isinstance(value, str) and re.fullmatch(pattern, value))


def _require_choice(*choices: Any) -> _Constraint:
    """Accept one of `choices`, or a list of them: Label offers choices as a list, and uses a list's first item."""

    def is_choice(value: Any) -> bool:
        items = value if isinstance(value, list) and value else [value]
        return all(item in choices for item in items)

    return _Constraint(f"one of {list(dict.fromkeys(choices))}", is_choice)


def _require_type_of(default: Any) -> _Constraint:
    if isinstance(default, list):
        return _require_choice(*default)
    types = (int, float) if isinstance(default, float) else (type(default),)
    return _Constraint(f"of type {type(default).__name__}", lambda value: type(value) in types)


_BOOLEAN = _require_type_of(True)
_FILE_NAME = _require_pattern(r"(?!\.\.?$|[A-Za-z]:)[^/\\\0]*", "a name without a directory")
_NAME = _require_pattern(r"(\w[\w .-]*)?", "a name of letters, digits, spaces, '.', '_' and '-'")
_COMMON_CONSTRAINTS = {
    "client_id": _require_type_of(""),
    "gpus": _require_pattern(r"all|[0-9]+(,[0-9]+)*", "'all' or comma-separated GPU indices"),
    "model_filename": _require_choice("model.pt"),
    "multi_gpu": _BOOLEAN,
}
_TRAINING_CONSTRAINTS = {
    "max_epochs": _Constraint("an integer of at least 1", lambda value: type(value) is int and value >= 1),
    "pretrained": _Constraint("true (MONAI Label cannot train from scratch)", lambda value: value is True),
    "run_id": _require_choice("", "run", "training"),
    # Any other value of `tracking` is read as the path of a config file.
    "tracking": _require_choice(None, "", "None", "none", "mlflow"),
    "tracking_experiment_name": _NAME,
    "tracking_run_name": _NAME,
    "val_split": _Constraint("a number in [-1, 1)", lambda value: type(value) in (int, float) and -1 <= value < 1),
}
_TASK_CONSTRAINTS = {
    "images": _Constraint(
        "'all', 'labeled', 'unlabeled' or a list of image ids",
        lambda value: all(map(_FILE_NAME.is_satisfied, value if isinstance(value, list) else [value])),
    ),
    "label_tag": _NAME,
    "model": _FILE_NAME,
    "mpp": _Constraint("a positive number", lambda value: value is None or (type(value) in (int, float) and value > 0)),
    "result_dtype": _require_pattern(r"u?int(8|16|32|64)|float(32|64)", "a NumPy dtype such as 'uint8'"),
    "result_extension": _require_pattern(r"(\.\w+)*", "a file extension such as '.nrrd'"),
}


def check_literal(key: str, value: Any) -> None:
    """Raise `ConfigError` if `value` contains MONAI config syntax at any depth, in a key or in a value."""
    if isinstance(value, str) and (value == "_target_" or escape_config_text(value) != value):
        raise ConfigError(
            f"Request value {key} contains the config syntax {reprlib.repr(value)}. "
            "Text must not be '_target_' or start with '$', '@' or '%'."
        )
    if isinstance(value, list):
        for item in value:
            check_literal(key, item)
    if isinstance(value, dict):
        for child_key, item in value.items():
            check_literal(key, child_key)
            check_literal(child_key, item)


def check_url_parameter(key: str, value: str) -> None:
    """Validate a query or path parameter. A file name reaches a config only inside an absolute path."""
    if key in _FILE_NAME_PARAMETERS:
        _FILE_NAME.check(key, value)
    else:
        check_literal(key, value)


def check_training_options(options: Mapping[str, Any], offered: Mapping[str, Any]) -> None:
    """Accept only known training options.

    Args:
        options: the body of a training request.
        offered: the trainer's defaults from `/info`, which include the bundle's `displayable_configs`.

    Raises:
        ConfigError: if an option is unknown, or its value has the wrong type or range.
    """
    check_literal("body", options)
    constraints = {key: _require_type_of(default) for key, default in offered.items()}
    constraints |= _COMMON_CONSTRAINTS | _TRAINING_CONSTRAINTS
    constraints["device"] = _require_device(offered["device"])
    constraints["tracking_uri"] = _require_choice(None, "", offered["tracking_uri"])
    for key, value in options.items():
        if key not in constraints:
            raise ConfigError(f"Request option {key!r} is unknown. The options are {', '.join(sorted(constraints))}.")
        constraints[key].check(key, value)


def check_task_options(options: Mapping[str, Any], devices: list[str]) -> None:
    """Validate the options of an inference, scoring or active learning request.

    Viewers also send options for other kinds of model, such as click positions. These pass if they are literals.

    Args:
        options: the request's options.
        devices: the device names that the server offers.

    Raises:
        ConfigError: if an option is invalid, or is one that only the server may set.
    """
    check_literal("body", options)
    constraints = _COMMON_CONSTRAINTS | _TASK_CONSTRAINTS | {"device": _require_device(devices)}
    for key, value in options.items():
        if key in _SERVER_OPTIONS:
            raise ConfigError(f"Request option {key} is set by the server. Remove it.")
        if key in constraints:
            constraints[key].check(key, value)


def check_prediction_tag(options: Mapping[str, Any]) -> None:
    """Raise `ConfigError` if an inference request would store its prediction in place of a submitted mask."""
    if options.get("label_tag", "").casefold() == _SUBMITTED_TAG:
        raise ConfigError(f"Request option label_tag must not be {_SUBMITTED_TAG!r}, the tag of submitted masks.")


def _require_device(offered: list[str]) -> _Constraint:
    return _require_choice(*offered, "cpu", "cuda", *(f"cuda:{index}" for index in range(len(offered))))
