"""Output names that are unique on any file system, including case-insensitive ones."""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence

# What outputs append to a scan's name, before their suffix.
OUTPUT_TAGS = ("_seg", "_prob", "_preview", "_heatmap")

# File systems allow 255 bytes, which must also hold a tag, a suffix and the prefix of a partial file.
_MAX_NAME_BYTES = 180
_RESERVED_CHARACTERS = re.compile(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]')


def assign_unique_names(stems: Sequence[str], directories: Sequence[Sequence[str]]) -> list[str]:
    """Name each scan by its stem. Equal stems get the nearest directories that distinguish them, then a counter.

    Args:
        stems: the name that each scan would have alone. Counters follow this order.
        directories: the parent directories of each scan, outermost first.
    """
    names = [_sanitize_name(stem) for stem in stems]
    indices_by_stem = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_stem[_normalize_name(name)].append(index)

    for indices in indices_by_stem.values():
        prefixes = _find_distinguishing_directories([directories[index] for index in indices])
        for index, prefix in zip(indices, prefixes, strict=True):
            names[index] = _sanitize_name("_".join([*prefix, stems[index]]))

    used_names: set[str] = set()
    # Each counter resumes where it stopped, so that n equal names take O(n) steps.
    suffixes_by_name: dict[str, Iterator[str]] = defaultdict(_iterate_suffixes)

    def is_available(name: str) -> bool:
        would_overwrite_input = any(_normalize_name(name + tag) in indices_by_stem for tag in OUTPUT_TAGS)
        return _normalize_name(name) not in used_names and not would_overwrite_input

    # A scan whose name is its own stem has priority.
    for index in sorted(range(len(names)), key=lambda index: names[index] != stems[index]):
        base_name = names[index]
        candidates = (base_name + suffix for suffix in suffixes_by_name[_normalize_name(base_name)])
        names[index] = next(filter(is_available, candidates))
        used_names.add(_normalize_name(names[index]))
    return names


def _iterate_suffixes() -> Iterator[str]:
    yield ""
    for number in itertools.count(2):
        yield f"_{number}"


def _find_distinguishing_directories(directories: list[Sequence[str]]) -> list[list[str]]:
    """Keep each directory level, from the innermost outwards, that separates paths which are still equal."""
    prefixes: list[tuple[str, ...]] = [() for _ in directories]
    for level in itertools.zip_longest(*map(reversed, directories), fillvalue=""):
        extended = [(directory, *prefix) for directory, prefix in zip(level, prefixes, strict=True)]
        if len(set(extended)) > len(set(prefixes)):
            prefixes = extended
    return [[directory for directory in prefix if directory] for prefix in prefixes]


def _sanitize_name(name: str) -> str:
    name = _RESERVED_CHARACTERS.sub("_", name)
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").strip(". ") or "scan"


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
