"""A bundle in the layout of the MONAI model zoo. Only the files that this module names are exported."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from monai.bundle import ConfigParser

import hbformer_components
from hbformer_components.bundle import MODEL_KEYS, Bundle
from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.bundle.provenance import get_provenance_path, read_provenance
from hbformer_components.bundle.terms import DATA_LICENSE_PATH, read_data_license
from hbformer_components.errors import ConfigError, wrap_read_errors
from hbformer_components.export.disclosure import check_no_disclosure
from hbformer_components.export.privacy import sanitize_card, sanitize_config, sanitize_provenance
from hbformer_components.files import write_json, write_text
from hbformer_components.reports.card import render_model_card
from hbformer_components.transforms import create_spec

logger = logging.getLogger(__name__)

_PACKAGE_DIRECTORY = Path(hbformer_components.__file__).parent
_CONFIG_NAMES = ("metadata", "inference", "train", "evaluate", "multi_gpu_train", "paper")
# `monai.bundle.push_to_hf_hub` tags a model as apache-2.0 or mit if its LICENSE contains the title of that licence.
BUNDLE_LICENSE = """\
The parts of this bundle have different terms.

The weights in models/ are subject to the terms of their training data and of the weights that their training started
from. docs/data_license.txt states these terms, which may exclude commercial use.

The configs, the documents and the hbformer_components package are licensed under Apache-2.0. Its text is in
hbformer_components/LICENSE, and at https://www.apache.org/licenses/LICENSE-2.0.
"""
_USAGE_HEADING = "\n## Running this "
_USAGE_SECTION = f"""{_USAGE_HEADING}bundle

The bundle contains its code. In its directory, run:

```
pip install -r requirements.txt
python -m monai.bundle run inference --config_file configs/inference.json --dataset_dir SCANS --output_dir OUT
```

To run it from another directory, add the bundle's directory to `PYTHONPATH`.
"""


def write_zoo_bundle(source: Bundle, directory: Path) -> Bundle:
    """Write the configs, weights, documents and code of `source` to `directory`, without the user's data.

    Raises:
        ConfigError: if a path or a patient id remains that cannot be removed automatically.
    """
    exported = Bundle(directory)
    for name in _CONFIG_NAMES:
        if source.get_config_path(name).exists():
            write_json(exported.get_config_path(name), sanitize_config(source, name))
    exported.weights_path.parent.mkdir()
    for name in ("configs/logging.conf", "models/model.pt"):
        shutil.copyfile(source.root / name, directory / name)
    if provenance := read_provenance(source.weights_path):
        write_json(get_provenance_path(exported.weights_path), sanitize_provenance(provenance))
    _update_metadata(exported)
    _write_card(source, exported)
    _write_licenses(source, exported)
    check_no_disclosure(source, exported)
    _write_code(source, exported)
    return exported


def _update_metadata(exported: Bundle) -> None:
    metadata = exported.read_config("metadata")
    config = exported.read_config("inference")
    spec = create_spec(config)
    provenance = read_provenance(exported.weights_path)
    # Without provenance, the scores in the metadata may belong to other weights.
    metrics = provenance and (metadata.get("eval_metrics") or provenance["validation"])
    if not metrics:
        logger.warning("No scores are recorded for these weights, so eval_metrics is empty.")
    # `monai.bundle onnx_export` traces the network with this shape, and would replace "*" with 1.
    data_format = metadata["network_data_format"]
    for tensor_format in (data_format["inputs"]["image"], data_format["outputs"]["pred"]):
        tensor_format["spatial_shape"] = list(spec.input_shape[1:])
    exported.update_metadata(
        eval_metrics=metrics,
        inference_steps=spec.describe_steps(config),
        network_data_format=data_format,
    )


def _write_card(source: Bundle, exported: Bundle) -> None:
    if source.card_path.exists():
        with wrap_read_errors(source.card_path, ConfigError):
            card = source.card_path.read_text("utf-8")
        card = sanitize_card(card, read_provenance(source.weights_path))
    else:
        settings = {key: value for key, value in exported.read_config("inference").items() if key in MODEL_KEYS}
        card = render_model_card(settings, sanitize_provenance(read_provenance(exported.weights_path)))
    write_text(exported.card_path, card if _USAGE_HEADING in card else card + _USAGE_SECTION)


def _write_licenses(source: Bundle, exported: Bundle) -> None:
    """Write `LICENSE`, and the terms that follow from the weights' origin. Text that the user wrote is kept."""
    with wrap_read_errors(source.root / "LICENSE", ConfigError):
        license_text = (source.root / "LICENSE").read_text("utf-8")
    # In format 1, a bundle's LICENSE is the licence of the code alone.
    is_code_license = license_text == (_PACKAGE_DIRECTORY / "LICENSE").read_text("utf-8")
    write_text(exported.root / "LICENSE", BUNDLE_LICENSE if is_code_license else license_text)

    data_source, data_license = read_data_license(source)
    write_text(exported.root / DATA_LICENSE_PATH, data_license)
    exported.update_metadata(data_source=data_source)


def _write_code(source: Bundle, exported: Bundle) -> None:
    """Copy this package and the bundle's own `scripts`, and write `requirements.txt`."""
    ignore = shutil.ignore_patterns("shipped", "__pycache__", ".*")
    shutil.copytree(_PACKAGE_DIRECTORY, exported.root / _PACKAGE_DIRECTORY.name, ignore=ignore)
    for path in source.root.glob("scripts/**/*.py"):
        target_path = exported.root / path.relative_to(source.root)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target_path)
    metadata = exported.read_config("metadata")
    requirements = [f"monai>={metadata['monai_version']}", "torch<2.16", *metadata["required_packages_version"]]
    write_text(exported.root / "requirements.txt", "".join(f"{line}\n" for line in requirements))


def record_trained_flips(bundle: Bundle, flips: Sequence[str]) -> None:
    """Add `flips` to the bundle's provenance, if it has one."""
    if provenance := read_provenance(bundle.weights_path):
        write_json(get_provenance_path(bundle.weights_path), provenance | {"flips": list(flips)})


def write_large_files(bundle: Bundle, url: str) -> None:
    """Write `large_files.yml` with each model file's hash. `url` is the address of their directory, or empty."""
    entries = [
        {
            "path": path.relative_to(bundle.root).as_posix(),
            "url": url and f"{url.rstrip('/')}/{path.name}",
            "hash_val": compute_file_digest(path),
            "hash_type": "sha256",
        }
        for path in sorted(bundle.weights_path.parent.glob("model.*"))
    ]
    ConfigParser.export_config_file({"large_files": entries}, bundle.root / "large_files.yml", "yaml", sort_keys=False)
