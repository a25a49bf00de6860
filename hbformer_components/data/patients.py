"""Assignment of cases to patients."""

import re
import zipfile
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from hbformer_components.data.cases import Case
from hbformer_components.data.layouts.pairing import is_dicom_file
from hbformer_components.data.patient_names import infer_patients, unify_spellings
from hbformer_components.data.tables import normalize_table_key, read_table
from hbformer_components.errors import InputError, SplitError, UnmatchedOptionError
from hbformer_components.io.dicom.headers import has_dicom_signature
from hbformer_components.io.dicom.privacy import suppress_header_values
from hbformer_components.io.source import split_file_name

# Values that anonymisers write for every patient.
_PLACEHOLDER_PATIENT_ID = re.compile(r"[\W_0x]*|anon(?:ym[a-z]*)?|unknown|none|n/?a|removed|patient|id", re.IGNORECASE)


def find_patients(
    cases: Sequence[Case], pattern: str | None, table: Path | str | None, categories: Sequence[Hashable] | None = None
) -> list[str]:
    """Return the patient of each case: from `table`, else by `pattern`, else from DICOM PatientID and the case names.

    A patient is named after its cases, never after a DICOM header value.

    Args:
        categories: as for `infer_patients`.

    Raises:
        SplitError: if a case has no row in `table` or does not match `pattern`, or if the names are ambiguous.
    """
    names = [case.name for case in cases]
    if table:
        return unify_spellings(_look_up_patients(cases, Path(str(table)).expanduser()))
    if pattern:
        return unify_spellings(_match_pattern(str(pattern), names))
    if cases[0].collection:
        return names

    dicom_ids = [_read_dicom_patient_id(case.images[0]) for case in cases]
    if len(set(dicom_ids) - {None}) < 2:
        # One id for the whole dataset is an anonymiser's constant.
        return infer_patients(names, categories)
    try:
        patients = infer_patients(names, categories)
    except SplitError:
        if None in dicom_ids:
            raise
        patients = names
    return _merge_by_dicom_id(patients, dicom_ids)


def check_matches(matches: Mapping[str, str | None], option_name: str, message: str) -> None:
    """Check that an option has a value for every name in `matches`.

    Raises:
        SplitError: with `message` and the first name whose value is missing. `UnmatchedOptionError` if all are.
    """
    if unmatched_names := [name for name, value in matches.items() if not value]:
        message = f"{message} {unmatched_names[0]!r}. Correct {option_name}, or set it to null."
        raise (
            UnmatchedOptionError(message, option_name) if len(unmatched_names) == len(matches) else SplitError(message)
        )


def _match_pattern(pattern: str, names: Sequence[str]) -> list[str]:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise SplitError(f"patient_pattern {pattern!r} is not a regular expression: {error}") from error
    patients = {
        name: match[min(expression.groups, 1)] if (match := expression.search(name)) else None for name in names
    }
    check_matches(patients, "patient_pattern", f"patient_pattern {pattern!r} finds no patient in the case name")
    return [str(patients[name]) for name in names]


def _look_up_patients(cases: Sequence[Case], path: Path) -> list[str]:
    table = {split_file_name(key)[0]: patient for key, patient in read_table(path, "case", "patient").items()}
    patients = []
    for case in cases:
        names = (case.name, split_file_name(case.images[0].name)[0], split_file_name(case.masks[0].name)[0])
        patients.append(next((table[key] for key in map(normalize_table_key, names) if key in table), ""))
    # Class directories can repeat a case name, and a missing row must not be hidden by its namesake.
    matches = dict(sorted(zip((case.name for case in cases), patients, strict=True), key=lambda pair: not pair[1]))
    check_matches(matches, "patient_table", f"{path}: no row for the case")
    return patients


def _merge_by_dicom_id(patients: Sequence[str], dicom_ids: Sequence[str | None]) -> list[str]:
    """Merge patients that share a PatientID. None is divided, because anonymisers can give each study its own id."""
    merged = list(patients)
    first_indices: dict[str, int] = {}
    for index, dicom_id in enumerate(dicom_ids):
        if dicom_id is not None:
            target = merged[first_indices.setdefault(dicom_id, index)]
            source = merged[index]
            merged = [target if patient == source else patient for patient in merged]
    return merged


def _read_dicom_patient_id(path: Path) -> str | None:
    """Return the PatientID of a DICOM file, directory or zip, or None if there is none or it is a placeholder."""
    # A damaged file raises its error when the case is read.
    with suppress(Exception):
        file_format = split_file_name(path.name)[1]
        if path.is_dir() or file_format in (None, "dicom"):
            with next(filter(is_dicom_file, sorted(path.iterdir()) if path.is_dir() else [path])).open("rb") as file:
                return _parse_patient_id(file)
        if file_format == "zip":
            with zipfile.ZipFile(path) as archive:
                for member in archive.infolist():
                    with archive.open(member) as member_file:
                        if Path(member.filename).name.upper() != "DICOMDIR" and has_dicom_signature(member_file):
                            return _parse_patient_id(member_file)
    return None


def _parse_patient_id(file: IO[bytes]) -> str | None:
    import pydicom

    with suppress_header_values(InputError, "the DICOM header is damaged"):
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=["PatientID"])
        patient_id = str(header.get("PatientID") or "").strip()
    return None if _PLACEHOLDER_PATIENT_ID.fullmatch(patient_id) else patient_id
