"""The files that release b0cc3cd stored. `capture.py` lists them and shows how each was made."""

import tarfile
from pathlib import Path


def extract_stored_files(root):
    """Extract the archive into `root`, and make the absolute paths in its JSON files point there."""
    with tarfile.open(Path(__file__).with_name("stored.tar.xz")) as archive:
        archive.extractall(root, filter="data")
    for path in root.rglob("*.json"):
        path.write_text(path.read_text("utf-8").replace("{root}", root.as_posix()), "utf-8")
    return root
