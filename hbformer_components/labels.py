"""The structures that the ids of a mask denote, and the matching of structure names."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from hbformer_components.errors import ConfigError, LabelError

# In a reference mask, voxels with this id are excluded from the loss and from the scores.
IGNORE_ID = 255
MAX_LABEL_COUNT = IGNORE_ID - 1

# The seven hues of Okabe and Ito's colour-blind-safe palette, then two of Paul Tol's. Grey is invisible on a scan.
_COLOURS = (
    (230, 159, 0),
    (86, 180, 233),
    (0, 158, 115),
    (240, 228, 66),
    (213, 94, 0),
    (204, 121, 167),
    (0, 114, 178),
    (68, 221, 204),
    (170, 68, 153),
)
_GOLDEN_RATIO_CONJUGATE = 0.618
_MAX_WHITE_FRACTION = 0.6

# A hyphen separates words only before a letter or a digit. In "HER2-" it is a sign.
_SEPARATORS = re.compile(r"(?:[\s_.,/()]|-(?=\w)|(?<=\s)-)+")
_SPELLINGS = {"tumor": "tumour", "oesophag": "esophag"}
# The Medical Segmentation Decathlon names the tumours of LiTS "cancer".
_SYNONYMS = {"cancer": "tumour"}
_OPPOSITE_SIDES = {"left": "right", "right": "left"}
# Permuting more words can change the meaning: "ER positive PR negative", "ER negative PR positive".
_MAX_PERMUTED_WORDS = 3


@dataclass(frozen=True)
class Labels:
    """The structures that a bundle segments. Id 0 is the background.

    Args:
        names: the names of ids 1, 2, ... in order.
        lesions: the ids whose connected components are sampled, measured and scored individually.
        contains: for an id, the other ids that count as part of it when it is scored or measured, such as
            ``{"1": [2]}`` for a liver with its tumours. Keys are strings, as in JSON.
        one_piece: the ids of organs that are known to be one connected component.
    """

    names: Sequence[str]
    lesions: Sequence[int] = ()
    contains: Mapping[str, Sequence[int]] = field(default_factory=dict)
    one_piece: Sequence[int] = ()

    def __post_init__(self) -> None:
        if len(self.names) > MAX_LABEL_COUNT:
            raise ConfigError(
                f"A bundle supports at most {MAX_LABEL_COUNT} classes, got {len(self.names)}. Merge or remove classes."
            )
        # A config escapes a name such as "$5 lesion" with a leading space, because MONAI would evaluate it.
        object.__setattr__(self, "names", tuple(name.strip() for name in self.names))

    @property
    def ids(self) -> range:
        """All ids except the background's."""
        return range(1, len(self.names) + 1)

    def get_name(self, label_id: int) -> str:
        return self.names[label_id - 1]

    def get_member_ids(self, label_id: int) -> tuple[int, ...]:
        """Return `label_id`, followed by the ids that it contains."""
        return (label_id, *self.contains.get(str(label_id), ()))

    def find_id(self, name: str) -> int | None:
        """Return the id of the structure `name`: an exact match, else a spelling variant, else a synonym.

        Raises:
            LabelError: if `name` has no exact match, and is a variant of several names.
        """
        if name.strip() in self.names:
            return self.names.index(name.strip()) + 1
        for is_match in (_has_same_words, is_same_name, _is_synonym):
            matches = [label_name for label_name in self.names if is_match(label_name, name)]
            if len(matches) > 1:
                raise LabelError(f"The name {name!r} matches both {matches[0]!r} and {matches[1]!r}. Use one of them.")
            if matches:
                return self.names.index(matches[0]) + 1
        return None

    def get_mirrored_ids(self) -> list[int]:
        """Return, for each id from 0, the id that it becomes in a left-right flip."""
        mirrored_ids = [0]
        for label_id, name in enumerate(self.names, 1):
            words = _split_words(name)
            mirrored_words = [_OPPOSITE_SIDES.get(word, word) for word in words]
            mirrored_id = self.find_id(" ".join(mirrored_words)) if mirrored_words != words else None
            mirrored_ids.append(mirrored_id or label_id)
        return mirrored_ids


def exclude_ignored_voxels(pred: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `pred` and `reference` with background wherever `reference` is `IGNORE_ID`. The inputs are not changed."""
    if reference.max() != IGNORE_ID:
        return pred, reference
    is_annotated = reference != IGNORE_ID
    return np.where(is_annotated, pred, 0), np.where(is_annotated, reference, 0)


def get_label_colour(label_id: int) -> tuple[int, int, int]:
    """Return the RGB colour of an id, black for the background. After id 9 the hues repeat, mixed with white."""
    if label_id == 0:
        return (0, 0, 0)
    cycle, hue_index = divmod(label_id - 1, len(_COLOURS))
    # Multiples of the golden ratio modulo 1 never repeat, and successive ones are far apart.
    white_fraction = _MAX_WHITE_FRACTION * (cycle * _GOLDEN_RATIO_CONJUGATE % 1)
    red, green, blue = (round(value + white_fraction * (255 - value)) for value in _COLOURS[hue_index])
    return red, green, blue


def is_same_name(first: str, second: str) -> bool:
    """Return whether two names differ only in letter case, separators, word order or British and American spelling.

    Signs, and the order and boundaries of numbers, are significant: "3+4" is not "4+3", and "L1-2" is not "L12".
    """
    if re.findall(r"\d+", first) != re.findall(r"\d+", second):
        return False
    first_words = _split_words(first)
    second_words = _split_words(second)
    if len(first_words) <= _MAX_PERMUTED_WORDS and sorted(first_words) == sorted(second_words):
        return True
    rotations = (first_words[start:] + first_words[:start] for start in range(len(first_words)))
    return second_words in rotations or "".join(first_words) == "".join(second_words)


def _has_same_words(first: str, second: str) -> bool:
    return _split_words(first) == _split_words(second)


def _is_synonym(first: str, second: str) -> bool:
    first, second = (" ".join(_SYNONYMS.get(word, word) for word in _split_words(name)) for name in (first, second))
    return is_same_name(first, second)


def _split_words(name: str) -> list[str]:
    normalized = unicodedata.normalize("NFC", name).casefold()
    for variant, spelling in _SPELLINGS.items():
        normalized = normalized.replace(variant, spelling)
    return [word for word in _SEPARATORS.split(normalized) if word]
