"""Evaluating a bundle's configs in this process, as `python -m monai.bundle run` does."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from monai.bundle.utils import merge_kv
from monai.utils import ensure_tuple

from hbformer_components.bundle.directory import Bundle, find_ensemble_members
from hbformer_components.bundle.entries import escape_config_text
from hbformer_components.bundle.migration import migrate_config
from hbformer_components.errors import ConfigError, unwrap_errors
from hbformer_components.files import read_json_object


def run_bundle(bundle: Bundle, configs: Sequence[str | Path], **overrides: Any) -> None:
    """Run a bundle's workflow. The arguments are those of `initialize_bundle`."""
    with initialize_bundle(bundle, configs, overrides) as parser:
        _evaluate_steps(parser, "run")
        _evaluate_steps(parser, "finalize")


@contextlib.contextmanager
def initialize_bundle(
    bundle: Bundle, configs: Sequence[str | Path], overrides: Mapping[str, Any]
) -> Iterator[ConfigParser]:
    """Merge configs, evaluate their `initialize` steps, and yield the parser.

    Within the block the bundle's own modules can be imported, and errors are raised without MONAI's wrappers.

    Args:
        bundle: the bundle.
        configs: the names of its configs, or the paths of other JSON files, in the order of merging.
        overrides: values by entry id. A string is passed as text, never as an expression.
    """
    parser = ConfigParser({}, globals={"bundle_directory": bundle.root})
    literals = {key: _to_literal(value) for key, value in overrides.items()}
    for config in (*(_read_config(bundle, name) for name in configs), literals):
        for key, value in config.items():
            try:
                merge_kv(parser, key, value)
            except (KeyError, IndexError, ValueError) as error:
                raise ConfigError(f"Cannot set {key!r}: the config has no entry that could contain it.") from error
    parser["bundle_root"] = "$str(bundle_directory)"
    parser.read_meta(bundle.read_config("metadata"))
    sys.path.append(str(bundle.root))
    try:
        with unwrap_errors():
            _evaluate_steps(parser, "initialize")
            yield parser
    finally:
        scripts_paths = list(getattr(sys.modules.get("scripts"), "__path__", ()))
        sys.path.remove(str(bundle.root))
        # Every bundle names its package `scripts`, so the next one must not find this one's.
        if str(bundle.root / "scripts") in scripts_paths:
            for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
                del sys.modules[name]


def resolve_ensemble(name: str | Path, options: Mapping[str, Any]) -> tuple[Bundle, dict[str, Any]]:
    """Return the bundle `name` and `options`. For a study, return its first run, and add the others to `ensemble`."""
    first, *others = find_ensemble_members([name])
    if not others:
        return first, dict(options)
    return first, {**options, "ensemble": [*(run.root for run in others), *ensure_tuple(options.get("ensemble", ()))]}


def parse_overrides(settings: Iterable[str]) -> dict[str, Any]:
    """Parse ``KEY=VALUE`` strings. A value is JSON if it parses as such, and otherwise text."""
    overrides = {}
    for setting in settings:
        key, separator, text = setting.partition("=")
        if not separator:
            raise ConfigError(f"--set expects KEY=VALUE, got {setting!r}.")
        try:
            overrides[key] = json.loads(text)
        except ValueError:
            overrides[key] = {"True": True, "False": False, "None": None}.get(text, text)
    return overrides


def _read_config(bundle: Bundle, name: str | Path) -> dict[str, Any]:
    return migrate_config(read_json_object(name, ConfigError)) if isinstance(name, Path) else bundle.read_config(name)


def _evaluate_steps(parser: ConfigParser, entry_id: str) -> None:
    if not isinstance(steps := parser.get(entry_id, []), list):
        parser.get_parsed_content(entry_id)
        return
    for index in range(len(steps)):
        parser.get_parsed_content(f"{entry_id}::{index}")


def _to_literal(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_to_literal(item) for item in value]
    if isinstance(value, Path):
        path = value.expanduser().absolute()
        # MONAI replaces `#` by `::` in every string.
        return path if "#" in str(path) else str(path)
    return escape_config_text(value) if isinstance(value, str) else value
