"""Directory traversal and path normalisation."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from hbformer_components.errors import InputError, describe_read_error
from hbformer_components.io import limits

_HIDDEN_NAME = re.compile(r"\..*|__MACOSX|Thumbs\.db", re.IGNORECASE)


def is_hidden(name: str) -> bool:
    """Return whether `name` is that of a hidden or operating-system file or directory."""
    return name != ".." and bool(_HIDDEN_NAME.fullmatch(name))


def normalize_path(path: Path) -> Path:
    """Return `path` as an absolute path without `..`. Unlike `Path.resolve`, this does not follow symbolic links."""
    return Path(os.path.normpath(path.absolute()))


def walk_directory(root: Path, exclude: Path | None = None, strict: bool = True) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each directory from `root` down with its files, sorted by name. Hidden entries are omitted.

    Args:
        exclude: a subdirectory not to enter.
        strict: whether a directory that cannot be listed is an error.

    Raises:
        InputError: if there are more than `MAX_DIRECTORY_FILES` files, or for `strict`.
    """

    def raise_listing_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: {describe_read_error(error)}")

    # Datasets are often assembled from symbolic links, so they are followed. `visited` breaks their cycles.
    visited = {root.resolve()} | ({exclude.resolve()} if exclude else set())
    file_count = 0
    for parent, subdirectories, names in os.walk(
        root, onerror=raise_listing_error if strict else None, followlinks=True
    ):
        file_count += len(names)
        if file_count > limits.MAX_DIRECTORY_FILES:
            raise InputError(
                f"{root}: the directory has more than {limits.MAX_DIRECTORY_FILES:,} files. "
                "Pass its subdirectories separately."
            )
        targets = {Path(parent, name).resolve(): name for name in sorted(subdirectories) if not is_hidden(name)}
        subdirectories[:] = [name for target, name in targets.items() if target not in visited]
        visited.update(targets)
        files = (Path(parent, name) for name in sorted(names) if not is_hidden(name))
        # Opening a pipe would block. A broken link is kept, so that it is reported if it has a scan's suffix.
        yield Path(parent), [file for file in files if file.is_file() or not file.exists()]
