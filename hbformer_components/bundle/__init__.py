"""Bundle directories and their configs. Importing this package needs neither torch nor MONAI."""

from hbformer_components.bundle.directory import Bundle, list_shipped_bundles
from hbformer_components.bundle.entries import MODEL_KEYS, escape_config_text

__all__ = ["MODEL_KEYS", "Bundle", "escape_config_text", "list_shipped_bundles"]
