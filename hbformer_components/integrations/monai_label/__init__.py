"""Serving of bundles with MONAI Label. Only `server` and `pathology` import it."""
