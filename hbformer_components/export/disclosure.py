"""Detection of paths and patient ids in the free text of an export, which cannot be removed automatically."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.provenance import get_provenance_path
from hbformer_components.data.seen_cases import SEEN_CASE_KEYS
from hbformer_components.errors import ConfigError
from hbformer_components.files import read_json_object

# A POSIX, home-relative, Windows drive or UNC path. The look-behind excludes URLs, fractions and relative paths.
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s"'`(\[=,])(?:~?/[^\s/"'`]+/|~/|[A-Za-z]:[\\/]|\\\\\w|file:/)[^\s"'`]*""")
_DATA_FILE = re.compile(r"""[^\s"'`]*\w\.(?:nii|nrrd|nhdr|mha|mhd|dcm|npz|h5|png|jpe?g|tiff?|svs|csv)\b""", re.I)
# A shorter or purely numeric id would also match scores and sizes.
_SEARCHABLE_ID = re.compile(r"(?=.*[^\W\d_]).{3,}|\d{6,}")
# Case names that identify nobody, and occur in every bundle.
_GENERIC_NAMES = {"case", "data", "image", "label", "mask", "patient", "scan", "test", "tile", "train", "volume"}


def check_no_disclosure(source: Bundle, exported: Bundle) -> None:
    """Search the configs, documents and provenance of `exported` for paths and for the patient ids of `source`.

    Raises:
        ConfigError: for the first match, naming the file of `source` to edit.
    """
    patient_ids = _collect_patient_ids(source)
    id_patterns = []
    if patient_ids:
        alternatives = "|".join(map(re.escape, sorted(patient_ids)))
        id_patterns.append(re.compile(rf"(?<![^\W_])(?:{alternatives})(?![^\W_])", re.IGNORECASE))
    for path in sorted(
        [*exported.root.glob("configs/*"), *exported.root.glob("docs/*"), *exported.root.glob("models/*.json")]
    ):
        patterns = [_ABSOLUTE_PATH, *id_patterns]
        if path.stem in exported.list_config_names():
            patterns.append(_DATA_FILE)
        for text in _read_texts(path):
            for pattern in patterns:
                if match := pattern.search(text):
                    raise ConfigError(
                        f"{source.root / path.relative_to(exported.root)}: contains the path or patient id "
                        f"{match[0]!r}, which the export would publish. Remove it."
                    )


def _read_texts(path: Path) -> Iterator[str]:
    if path.suffix == ".json":
        # Only the released weights keep their `SEEN_CASE_KEYS`.
        return _iterate_strings(
            {key: value for key, value in read_json_object(path).items() if key not in SEEN_CASE_KEYS}
        )
    return iter([path.read_text("utf-8", errors="replace")])


def _collect_patient_ids(bundle: Bundle) -> set[str]:
    """Return the case names, patient ids and digests that the bundle's run, provenance and training config hold."""
    records: list[Any] = [bundle.read_config("train").get("test_patients")]
    if (run_path := bundle.root / "run.json").is_file():
        records += read_json_object(run_path).get("split", {}).values()
    if (provenance_path := get_provenance_path(bundle.weights_path)).is_file():
        provenance = json.dumps([read_json_object(provenance_path).get(key) for key in SEEN_CASE_KEYS])
        records += re.findall(r"[0-9a-f]{16,}", provenance)
    # A case may be named after a structure or a class, as in a dataset with one directory per class.
    label_entries = [bundle.read_config("inference").get(key) for key in ("labels", "classes")]
    public_names = {name.casefold() for name in _iterate_strings(label_entries)} | _GENERIC_NAMES
    return {
        text
        for text in _iterate_strings(records)
        if _SEARCHABLE_ID.fullmatch(text) and not text.startswith(("$", "@")) and text.casefold() not in public_names
    }


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield every string in a JSON value, including the keys of objects."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _iterate_strings(item)
