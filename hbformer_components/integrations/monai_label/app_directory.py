"""The directory of a MONAI Label app that serves a copy of one bundle."""

import re
import shutil
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.errors import ConfigError, OutputError, WeightsError
from hbformer_components.files import read_json_object, write_json, write_text
from hbformer_components.transforms import create_spec

_STOCK_APP_PATH = Path(sysconfig.get_path("data"), "monailabel", "sample-apps", "monaibundle", "main.py")
_TISSUE_APP_SOURCE = "from hbformer_components.integrations.monai_label.pathology import TissueApp  # noqa: F401\n"
_COPIED_DIRECTORIES = ("configs", "docs", "scripts", "models")


def get_model_name(bundle: Bundle) -> str:
    """Return the bundle's name without commas and task keywords, which Label would interpret."""
    name = re.sub(r"[^\w.-]", "_", bundle.name)
    return re.sub("deepedit|deepgrow|detection|classification", "segmentation", name, flags=re.IGNORECASE)


def create_app_directory(bundle: Bundle, app_directory: Path) -> Bundle:
    """Set up `app_directory` to serve `bundle`, and return the served copy. An existing copy keeps its weights.

    Raises:
        OutputError: if `app_directory` is neither empty nor an app.
        WeightsError: if the existing copy does not descend from the bundle's current weights.
    """
    model_directory = app_directory / "model"
    if app_directory.exists() and not model_directory.is_dir() and any(app_directory.iterdir()):
        raise OutputError(f"--app must be an empty directory or an existing app, got {app_directory}.")
    served = Bundle(model_directory / get_model_name(bundle))
    if not served.root.exists():
        _copy_bundle(bundle, served.root)
    served_digests = map(compute_file_digest, served.weights_path.parent.rglob("model.pt"))
    if compute_file_digest(bundle.weights_path) not in served_digests:
        raise WeightsError(
            f"{served.root}: its weights are damaged, or do not descend from {bundle.weights_path}. Set a new --app."
        )
    _migrate_configs(served)
    supports_slides = create_spec(served.read_config("inference")).supports_slides
    write_text(app_directory / "main.py", _TISSUE_APP_SOURCE if supports_slides else _STOCK_APP_PATH.read_text("utf-8"))
    return served


def _copy_bundle(bundle: Bundle, target_directory: Path) -> None:
    """Copy `bundle` atomically, without its archived weights."""
    target_directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=target_directory.parent) as staging_directory:
        partial = Path(staging_directory, target_directory.name)
        for name in _COPIED_DIRECTORIES:
            if (bundle.root / name).is_dir():
                shutil.copytree(bundle.root / name, partial / name, ignore=shutil.ignore_patterns("previous"))
        shutil.copyfile(bundle.root / "LICENSE", partial / "LICENSE")
        partial.rename(target_directory)


def _migrate_configs(bundle: Bundle) -> None:
    """Store each config in the current format. Label's inference does not call `initialize`, which would migrate it."""
    for name in bundle.list_config_names():
        path = bundle.get_config_path(name)
        config = bundle.read_config(name)
        if config != read_json_object(path, ConfigError):
            write_json(path, config)
