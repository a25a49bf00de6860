"""The terms of use that weights inherit from their training data and from their starting weights.

The provenance entry `terms` is a list of ``{"source": ..., "terms": ...}``. The first item is the training data of the
last run, and the others come from the starting weights.
"""

import hashlib
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hbformer_components.bundle.directory import Bundle, compute_file_digest
from hbformer_components.bundle.provenance import read_provenance
from hbformer_components.files import write_text

Terms = dict[str, str]

DATA_LICENSE_PATH = Path("docs", "data_license.txt")

_IMAGENET = "Trained on ImageNet, whose terms of access are for non-commercial research and education."
_PRETRAINED_LICENSES = {"swin_tiny_patch4_window7_224.ms_in1k": "MIT", "tf_efficientnet_b0.ns_jft_in1k": "Apache-2.0"}
_USER_DATA = {"source": "The user's own dataset", "terms": "Not stated. State them here before sharing the weights."}
_UNKNOWN_DATA = {"source": "Unrecorded data", "terms": "Unknown."}


def _list_pretrained_terms(names: str) -> list[Terms]:
    return [
        {"source": f"timm/{name}", "terms": f"{license_name}. {_IMAGENET}"}
        for name, license_name in _PRETRAINED_LICENSES.items()
        if name in names
    ]


_SWIN_TERMS = _list_pretrained_terms("swin_tiny_patch4_window7_224.ms_in1k")
# The terms of every `model.pt` that this project has released, by SHA-256. Entries are never removed.
RELEASED_WEIGHTS: dict[str, list[Terms]] = {
    "77a9c4e54e32888187651af753f2892d43cc34575143a966b508594da83c5730": [
        {
            "source": "EBHI-Seg (Shi et al. 2023)",
            "terms": "CC BY 4.0, according to secondary sources. Cite doi:10.3389/fmed.2023.1114673.",
        },
        *_list_pretrained_terms(", ".join(_PRETRAINED_LICENSES)),
    ],
    "efbaa7f77b2133974f4760d895b7d8e74d5bf1aa36420a8cabc2243eafc35eca": [
        {
            "source": "LiTS (Liver Tumor Segmentation Challenge, 2017)",
            "terms": "CC BY-NC-ND 4.0, according to secondary sources. For non-commercial purposes only.",
        },
        *_SWIN_TERMS,
    ],
    "dd03abdb1a8b74928536271a5ede35d5c58148d49ed2652459a4be501da5be2f": [
        {
            "source": "Synapse (BTCV, MICCAI 2015 Multi-Atlas Labeling Beyond the Cranial Vault)",
            "terms": "For research only. The data may not be redistributed.",
        },
        *_SWIN_TERMS,
    ],
}
# The SHA-256 of each shipped `data_license.txt`. Format 1 copied the template's file into every run and new bundle.
_TEMPLATE_LICENSE_DIGESTS = (
    "45f7d03dde1d006e5a75d768a2cf20c7a4ebae42fca71d983b37ebd81e6bd6f5",  # EBHI-Seg
    "e8a5aa0e81c5b08b1d18771b460e7053ae25cce9bf106384e49fb29523fb6ba0",  # bladder
    "fd75cb74d12f01c30a0f13571a22a2562fd195f5eb03e9559678eaf174ac0161",  # LiTS
    "75cad2bc3f08cfc5ee20148d77cc924a9f6cde720140cbde7ad23fd830d648ab",  # Synapse
)


def read_weights_terms(weights_path: Path) -> list[Terms]:
    """Return the terms of a weights file. If its bundle has a `data_license.txt` that a user wrote, that is first."""
    digest = compute_file_digest(weights_path)
    terms = _list_recorded_terms(read_provenance(weights_path) or {"sha256": digest})
    bundle = Bundle(weights_path.parent.parent)
    is_bundle_weights = weights_path == bundle.weights_path and bundle.get_config_path("metadata").exists()
    if is_bundle_weights and digest not in RELEASED_WEIGHTS and (stated_terms := _read_stated_terms(bundle, terms)):
        return [stated_terms, *terms[1:]]
    return terms


def read_data_license(bundle: Bundle) -> tuple[str, str]:
    """Return the metadata's `data_source` and the text of `data_license.txt` that apply to the bundle's weights."""
    terms = read_weights_terms(bundle.weights_path)
    text = _read_license_text(bundle)
    is_released = compute_file_digest(bundle.weights_path) in RELEASED_WEIGHTS
    if text and (is_released or terms[0]["terms"] == text):
        return terms[0]["source"], text
    return _describe_data_source(terms), _render_terms(terms)


def describe_training_data(source: Bundle, dataset_dir: Any) -> Terms:
    """Return the terms of a run's data. Those of the bundle `source` apply only if it was created for `dataset_dir`."""
    source_dataset_dir = source.read_config("train").get("dataset_dir")
    if not source_dataset_dir or Path(str(dataset_dir)).resolve() != Path(source_dataset_dir).resolve():
        return _USER_DATA
    terms = read_provenance(source.weights_path).get("terms", [_USER_DATA])
    return _read_stated_terms(source, terms) or terms[0]


def list_starting_terms(provenance: Mapping[str, Any]) -> list[Terms]:
    """Return the terms of starting weights. `provenance` is `{}` for random ones, and has `name` for ImageNet's."""
    if "sha256" not in provenance:
        return _list_pretrained_terms(provenance.get("name", ""))
    terms = _list_recorded_terms(provenance)
    return [item for index, item in enumerate(terms) if item not in terms[:index]]


def has_other_stated_terms(bundle: Bundle, terms: Sequence[Terms]) -> bool:
    """Return whether the bundle's `data_license.txt` has a user's text that `terms` does not include."""
    return _read_stated_terms(bundle, terms) not in (None, *terms)


def write_terms(bundle: Bundle, terms: Sequence[Terms]) -> None:
    """Write `terms` to the bundle's `data_license.txt`, and their sources to its metadata."""
    write_text(bundle.root / DATA_LICENSE_PATH, _render_terms(terms))
    bundle.update_metadata(data_source=_describe_data_source(terms))


def _list_recorded_terms(provenance: Mapping[str, Any]) -> list[Terms]:
    if terms := RELEASED_WEIGHTS.get(provenance["sha256"]) or provenance.get("terms"):
        return terms
    if "started_from" not in provenance:
        return [_UNKNOWN_DATA]
    # Format 1 has no `terms`. Its `started_from` is a digest, timm's names or null.
    origin = provenance["started_from"] or ""
    inherited = RELEASED_WEIGHTS.get(origin) or _list_pretrained_terms(origin) or ([_UNKNOWN_DATA] if origin else [])
    return [_USER_DATA, *inherited]


def _read_license_text(bundle: Bundle) -> str:
    path = bundle.root / DATA_LICENSE_PATH
    return path.read_text("utf-8-sig", errors="replace") if path.exists() else ""


def _read_stated_terms(bundle: Bundle, recorded_terms: Sequence[Terms]) -> Terms | None:
    """Return the bundle's `data_license.txt` and `data_source`, unless the text is a template's or was generated."""
    text = _read_license_text(bundle)
    is_template = hashlib.sha256(text.encode()).hexdigest() in _TEMPLATE_LICENSE_DIGESTS
    if not text or is_template or text == _render_terms(recorded_terms):
        return None
    return {"source": bundle.read_config("metadata").get("data_source", _USER_DATA["source"]), "terms": text}


def _describe_data_source(terms: Sequence[Terms]) -> str:
    source, *inherited_sources = dict.fromkeys(item["source"] for item in terms)
    return f"{source}; starting weights from {', '.join(inherited_sources)}" if inherited_sources else source


def _render_terms(terms: Sequence[Terms]) -> str:
    paragraphs = ["The weights in models/model.pt inherit all of these terms. This bundle includes no data."]
    for index, item in enumerate(terms):
        heading = "Starting weights" if index else "Training data"
        paragraphs.append(f"{heading}: {item['source']}\n{textwrap.indent(item['terms'].strip(), '  ')}")
    return "\n\n".join(paragraphs) + "\n"
