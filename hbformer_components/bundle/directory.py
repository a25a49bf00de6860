"""A bundle's directory."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hbformer_components.bundle.comparison import normalize_config
from hbformer_components.bundle.entries import MODEL_KEYS
from hbformer_components.bundle.migration import migrate_config
from hbformer_components.errors import ConfigError, wrap_read_errors
from hbformer_components.files import read_json_object, write_json

_PACKAGE_ROOT = Path(__file__).resolve().parents[1]
_METADATA_PATH = "configs/metadata.json"


@dataclass(frozen=True)
class Bundle:
    """The bundle in the directory `root`."""

    root: Path

    @classmethod
    def find(cls, name: str | Path) -> "Bundle":
        """Return the bundle in the directory `name`, or the only shipped bundle whose name contains `name`."""
        if (Path(name).expanduser() / _METADATA_PATH).is_file():
            return cls(Path(name).expanduser().absolute())
        matches = [bundle for bundle in list_shipped_bundles() if str(name).lower() in bundle.name]
        if len(matches) != 1:
            choices = ", ".join(bundle.name for bundle in matches or list_shipped_bundles())
            raise ConfigError(f"bundle={str(name)!r} is neither a bundle directory nor part of just one of {choices}.")
        return matches[0]

    @property
    def name(self) -> str:
        return self.root.name

    @property
    def is_installed(self) -> bool:
        """Whether the bundle is inside the installed package, which is never written to."""
        return self.root.resolve().is_relative_to(_PACKAGE_ROOT)

    @property
    def weights_path(self) -> Path:
        return self.root / "models" / "model.pt"

    @property
    def card_path(self) -> Path:
        return self.root / "docs" / "README.md"

    def get_config_path(self, name: str) -> Path:
        return self.root / "configs" / f"{name}.json"

    def list_config_names(self) -> list[str]:
        """Return the names of the JSON configs, without `metadata`."""
        return [path.stem for path in sorted(self.root.glob("configs/[!.]*.json")) if path.stem != "metadata"]

    def read_config(self, name: str) -> dict[str, Any]:
        """Return the content of a config file, migrated to the current format and not evaluated."""
        path = self.get_config_path(name)
        config = read_json_object(path, ConfigError)
        with wrap_read_errors(path, ConfigError):
            return config if name == "metadata" else migrate_config(config)

    def find_model_differences(self, config: Mapping[str, Any]) -> list[str]:
        """Return the keys that weights depend on and in which `config` differs from this bundle's `inference.json`."""
        keys = [*MODEL_KEYS, "preprocessing"] if config.get("preprocessing") else MODEL_KEYS
        expected = normalize_config(self.read_config("inference"))
        actual = normalize_config(config)
        return [key for key in keys if actual.get(key) != expected.get(key)]

    def update_metadata(self, **entries: Any) -> None:
        """Add or replace top-level entries of `metadata.json`."""
        write_json(self.get_config_path("metadata"), self.read_config("metadata") | entries)


def list_shipped_bundles() -> list[Bundle]:
    """Return the bundles in the installed wheel, or in the checkout that the package runs from."""
    installed_directory = _PACKAGE_ROOT / "shipped"
    directory = installed_directory if installed_directory.is_dir() else _PACKAGE_ROOT.parent / "bundles"
    return _list_bundles(directory, "*")


def find_ensemble_members(names: Iterable[str | Path]) -> list[Bundle]:
    """Return the bundles `names`. The directory of a study, or of one of its variants, stands for all its runs.

    Raises:
        ConfigError: if a study has several variants, which are different models.
    """
    members = []
    for name in names:
        directory = Path(name).expanduser().absolute()
        runs = _list_bundles(directory, "fold*_seed*") or _list_bundles(directory, "*/fold*_seed*")
        if len(variants := sorted({run.root.parent.name for run in runs})) > 1:
            raise ConfigError(f"The study {name} has the variants {variants}. Name the directory of one of them.")
        members += runs or [Bundle.find(name)]
    return members


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _list_bundles(directory: Path, pattern: str) -> list[Bundle]:
    return [Bundle(path.parents[1]) for path in sorted(directory.glob(f"{pattern}/{_METADATA_PATH}"))]
