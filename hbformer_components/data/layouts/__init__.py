"""Discovery of the cases in a dataset directory."""
