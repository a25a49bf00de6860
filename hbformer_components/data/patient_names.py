"""Inference of patients from case names, and detection of names that allow two groupings."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

from hbformer_components.data.layouts.pairing import remove_split_directories
from hbformer_components.data.tables import fold_case
from hbformer_components.errors import SplitError


def _compile_words(words: str) -> re.Pattern[str]:
    """Compile a pattern that matches any of `words`, unless another letter is adjacent."""
    return re.compile(rf"(?<![^\W\d_])(?:{words})(?![^\W\d_])", re.IGNORECASE)


# A number of six or more significant digits, which unrelated patients do not share.
ACCESSION_NUMBER = re.compile(r"[1-9]\d{5}")
_SLICE_NUMBER = re.compile(r"(?:^|[\W_]+)(?:slice|sl|im|frame|tile|patch|z)[\W_]*\d", re.IGNORECASE)
# Words that distinguish the acquisitions of one patient.
_ACQUISITION_WORD = _compile_words(
    r"art(?:erial)?|ven(?:ous)?|portal|delayed|native|plain|(?:non|pre|post)?.?contrast|(?:pre|post)(?:.?op)?|"
    r"before|after|baseline|follow.?up(?:[-_ ]?\d(?!\d))?|"
    r"(?:visit|session|ses|timepoint|phase|day|week|month|rater|reader|observer|annotator)[-_ ]?\d+|"
    r"t[12](?:w|c|ce|gd)?(?!\d)|flair|dwi|adc|supine|prone"
)
_PATIENT_WORD = _compile_words("p|pt|pat|patient|case|subject|subj|sub|mouse|rat|animal")
_SITE_WORD = _compile_words(
    "(?:site|cent(?:er|re)|hosp(?:ital)?|clinic|institution|scanner|vendor|cohort|batch|dataset|subset|fold|group)"
    "[a-z]?"
)
_DIAGNOSIS_WORD = _compile_words(
    "benign|malignant|normal|abnormal|healthy|controls?|patients?|cases?|tumou?r|cancer|positive|negative|pos|neg"
)
# Fewer distinct words than this before a number are more likely categories (benign_1, malignant_1) than patients.
_MIN_NAMED_PATIENT_COUNT = 5
_MIN_LARGE_GROUP_SIZE = 5
_SUGGESTED_PATTERNS = (
    ".+",
    r"^\D*\d+",
    r"^\D*\d+\D+\d+",
    r"\d+",
    r"(\d+)\D*$",
    r"^[^\W_]+",
    r"[^\W_]+$",
    r"^(?:.*/)?(\D*\d+)",
)
_MAX_LISTED_PATIENTS = 3
_MAX_LISTED_CASES = 2


def infer_patients(names: Sequence[str], categories: Sequence[Hashable] | None = None) -> list[str]:
    """Return the patient of each case name.

    The patient is the name up to the first number that differs among the names: `12-IM3` gives `12`, and `case_7`
    itself. Acquisition words (`arterial/p1`, `anna_baseline`) and site numbers (`site1_p1`) are not patients.

    Args:
        categories: the class of each case. Different classes may use the same numbers for different patients.

    Raises:
        SplitError: if the names allow two groupings.
    """
    patients = _group_by_prefix(names)
    if any(_ACQUISITION_WORD.search(name) for name in names):
        patients = _merge_acquisitions(names, patients)
    patients = _merge_by_accession_number(_split_sites(names, patients))
    for alternative in (
        _group_by_shared_token(patients, categories or [None] * len(names)),
        _group_across_splits(patients),
        _divide_few_large_groups(names, patients),
    ):
        if not is_same_grouping(patients, alternative):
            raise _create_ambiguity_error(names, patients, alternative)
    return patients


def unify_spellings(patients: Iterable[str]) -> list[str]:
    """Replace names that differ only in letter case by the first such spelling."""
    spellings: dict[str, str] = {}
    return [spellings.setdefault(fold_case(patient), patient) for patient in patients]


def is_same_grouping(first: Sequence[Hashable], second: Sequence[Hashable]) -> bool:
    """Return whether two lists of group keys define the same partition."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def _group_by_prefix(names: Sequence[str]) -> list[str]:
    scans = [_SLICE_NUMBER.split(name)[0] for name in names]
    if all(scan and scan != name and not _has_digit(scan) for scan, name in zip(scans, names, strict=True)):
        return unify_spellings(scans)
    words = unify_spellings(re.sub(r"[\W_]*\d+\W*$", "", name) for name in names)
    if _MIN_NAMED_PATIENT_COUNT <= len(set(words)) < len(names) and not any(map(_has_digit, words)):
        return words
    chunks = [_split_after_numbers(name) for name in names]
    depth = 1
    while len({fold_case("".join(name_chunks[:depth])) for name_chunks in chunks}) == 1 and len(chunks[0]) > depth:
        if _SLICE_NUMBER.match(chunks[0][depth]):
            break
        depth += 1
    return unify_spellings("".join(name_chunks[:depth]) for name_chunks in chunks)


def _merge_acquisitions(names: Sequence[str], patients: list[str]) -> list[str]:
    """Group the names without their acquisition words. If that changes no group, the patients keep their names."""
    reduced_names = [re.sub(r"([\W_])[\W_]+", r"\1", _ACQUISITION_WORD.sub("", name)).strip("-_./ ") for name in names]
    if any(not name or _SLICE_NUMBER.match(name) for name in reduced_names):
        return patients
    merged = _group_by_prefix(reduced_names)
    if is_same_grouping(patients, merged):
        return patients
    only_merges = len(set(zip(patients, merged, strict=True))) == len(set(patients))
    if only_merges or all(_PATIENT_WORD.search(patient) for patient in merged):
        return merged
    raise _create_ambiguity_error(names, patients, merged)


def _split_sites(names: Sequence[str], patients: list[str]) -> list[str]:
    """Extend each patient to the next number if its own number is that of a site, as in `site1_p1`."""
    extended = []
    has_site_word = []
    has_patient_word = []
    for name, patient in zip(names, patients, strict=True):
        chunks = _split_after_numbers(name[len(patient) :]) if fold_case(name).startswith(fold_case(patient)) else []
        next_chunk = chunks[0] if chunks and not _SLICE_NUMBER.match(chunks[0]) else ""
        last_word = "".join(re.findall(r"[^\W\d_]+", patient)[-1:])
        extended.append(patient + next_chunk)
        has_site_word.append(bool(_SITE_WORD.fullmatch(last_word)))
        has_patient_word.append(bool(_PATIENT_WORD.search(next_chunk)) and not _PATIENT_WORD.search(patient))
    extended = unify_spellings(extended)
    if is_same_grouping(patients, extended) or not (all(has_site_word) or all(has_patient_word)):
        return patients
    if all(has_site_word) and all(has_patient_word):
        return extended
    raise _create_ambiguity_error(names, patients, extended)


def _merge_by_accession_number(patients: Sequence[str]) -> list[str]:
    """Merge patients whose only number is the same accession number, such as `GT2100276` and `GTDC2100276`."""
    first_patients: dict[str, str] = {}
    merged = []
    for patient in patients:
        numbers = re.findall(r"\d+", patient)
        has_accession_number = len(numbers) == 1 and ACCESSION_NUMBER.search(numbers[0])
        merged.append(first_patients.setdefault(numbers[0], patient) if has_accession_number else patient)
    return merged


def _group_by_shared_token(patients: Sequence[str], categories: Sequence[Hashable]) -> Sequence[str]:
    """Return another grouping, by the number or word that several patients share: `scanA/p1` and `scanB/p1`.

    Patients of different classes, splits, sites or diagnoses are not merged, because those number their cases anew.
    """
    scopes: dict[str, Hashable] = {}
    for patient, category in zip(patients, categories, strict=True):
        split_prefix = patient.removesuffix(remove_split_directories(patient))
        site_words = re.findall(rf"{_SITE_WORD.pattern}[\W_]*[^\W_]*", fold_case(patient))
        scopes.setdefault(patient, (category, split_prefix, *site_words, *_DIAGNOSIS_WORD.findall(fold_case(patient))))

    if all(map(_has_digit, scopes)):
        candidates = [{patient: "_".join(re.findall(r"\d+", patient)) for patient in scopes}]
        min_shared_count = 1.0
    else:
        words = {patient: re.findall(r"[^\W_]+", fold_case(patient)) or [patient] for patient in scopes}
        for patient in words:
            words[patient] = [word for word in words[patient] if not _is_category_word(word)] or [patient]
        common_words = set.intersection(*map(set, words.values()))
        distinct = {
            patient: [w for w in patient_words if w not in common_words] or [patient]
            for patient, patient_words in words.items()
        }
        candidates = [
            {patient: patient_words[index] for patient, patient_words in distinct.items()} for index in (0, -1)
        ]
        # Some people share a first or last name, so most patients must share the word.
        min_shared_count = len(scopes) / 2

    for tokens in candidates:
        counts = Counter((scopes[patient], token) for patient, token in tokens.items())
        if sum(count for count in counts.values() if count > 1) > min_shared_count:
            is_shared = {patient: counts[scopes[patient], token] > 1 for patient, token in tokens.items()}
            return [tokens[patient] if is_shared[patient] else patient for patient in patients]
    return patients


def _divide_few_large_groups(names: Sequence[str], patients: Sequence[str]) -> Sequence[str]:
    """Return one patient per case if a few unlabelled numbers, such as years, would each collect many whole scans."""
    are_few_and_large = len(set(patients)) < _MIN_NAMED_PATIENT_COUNT and len(names) >= _MIN_LARGE_GROUP_SIZE * len(
        set(patients)
    )
    is_explained = any(
        _PATIENT_WORD.search(patient) or _SLICE_NUMBER.search(name) or _ACQUISITION_WORD.search(name)
        for name, patient in zip(names, patients, strict=True)
    )
    return names if are_few_and_large and not is_explained else patients


def _group_across_splits(patients: Sequence[str]) -> Sequence[str]:
    """Return another grouping if some patients recur in another split directory.

    If all the patients of one directory recur in another, each directory numbers its own patients from the start.
    """
    merged = [fold_case(remove_split_directories(patient)) for patient in patients]
    by_directory = defaultdict(set)
    for patient, name in zip(patients, merged, strict=True):
        by_directory[patient.removesuffix(remove_split_directories(patient))].add(name)
    has_partial_overlap = any(
        first & second and first - second and second - first
        for first in by_directory.values()
        for second in by_directory.values()
    )
    return merged if has_partial_overlap else patients


def _create_ambiguity_error(names: Sequence[str], first: Sequence[str], second: Sequence[str]) -> SplitError:
    return SplitError(
        f"The case names allow two groupings into patients: {_describe_grouping(names, first)}, or "
        f"{_describe_grouping(names, second)}. Choose one with patient_pattern (--patient-pattern), or list the "
        "patients in a patient_table (--patient-table)."
    )


def _describe_grouping(names: Sequence[str], patients: Sequence[str]) -> str:
    groups = defaultdict(list)
    for name, patient in zip(names, patients, strict=True):
        groups[patient].append(name)
    examples = [
        f"[{', '.join(group[:_MAX_LISTED_CASES])}{', …' if len(group) > _MAX_LISTED_CASES else ''}]"
        for group in sorted(groups.values(), key=len, reverse=True)[:_MAX_LISTED_PATIENTS]
    ]
    description = f"{len(groups)} patients, such as {' '.join(examples)}"
    for pattern in _SUGGESTED_PATTERNS:
        matches = [match[match.re.groups] for name in names if (match := re.search(pattern, name))]
        if len(matches) == len(names) and is_same_grouping(unify_spellings(matches), patients):
            return f"{description} (pattern '{pattern}')"
    return description


def _is_category_word(word: str) -> bool:
    return bool(
        _DIAGNOSIS_WORD.fullmatch(word) or _SITE_WORD.fullmatch(word) or not remove_split_directories(f"{word}/")
    )


def _split_after_numbers(name: str) -> list[str]:
    return re.findall(r"\D*\d+|\D+", name)


def _has_digit(text: str) -> bool:
    return bool(re.search(r"\d", text))
