"""`hbformer bundles`."""

import textwrap

from hbformer_components.bundle import Bundle, list_shipped_bundles
from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.bundle.terms import DATA_LICENSE_PATH, RELEASED_WEIGHTS

_LINE_WIDTH = 100
_FIELD_WIDTH = 14


def print_bundles() -> None:
    """Print the name, modality, structures, scores and terms of each shipped bundle."""
    for bundle in list_shipped_bundles():
        print(bundle.name)
        for field, value in _describe_bundle(bundle).items():
            indent = f"  {field}:".ljust(_FIELD_WIDTH)
            print(textwrap.fill(value, _LINE_WIDTH, initial_indent=indent, subsequent_indent=" " * _FIELD_WIDTH))
        print()


def _describe_bundle(bundle: Bundle) -> dict[str, str]:
    metadata = bundle.read_config("metadata")
    config = bundle.read_config("inference")
    fields = {
        "modality": metadata["network_data_format"]["inputs"]["image"]["modality"],
        "structures": ", ".join(config["labels"]["names"]),
    }
    if "classes" in config:
        fields["classes"] = ", ".join(config["classes"]["names"])
    if not bundle.weights_path.exists():
        return fields | {"scores": "no weights: train them with `hbformer train`"}
    terms = RELEASED_WEIGHTS.get(compute_file_digest(bundle.weights_path), [])
    return fields | {
        "scores": ", ".join(f"{name} {value:g}" for name, value in metadata["eval_metrics"].items()),
        "terms": " ".join(f"{one['source']}: {one['terms']}" for one in terms) or f"see {DATA_LICENSE_PATH}",
    }
