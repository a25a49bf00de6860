"""Derivation of a bundle's structures from the values and value names of a dataset's masks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hbformer_components.data.cases import Case
from hbformer_components.data.masks import format_value
from hbformer_components.data.value_tables import RESERVED_NAME_IDS, get_default_name
from hbformer_components.errors import LabelError
from hbformer_components.labels import Labels, is_same_name


@dataclass(frozen=True)
class StructurePlan:
    """The structures of a dataset, and the `mask_values` that read it, which is None if it needs none."""

    labels: Labels
    mask_values: dict[str, int] | None


def plan_structures(values_by_case: Sequence[tuple[Case, Collection[int]]]) -> StructurePlan:
    """Create a structure for each distinct value name, or for each value if the dataset has no names.

    Args:
        values_by_case: each case with its packed mask values, without 0.

    Raises:
        LabelError: if only some masks have value names, or if regions overlap without being nested.
    """
    cases = [case for case, values in values_by_case if values]
    unnamed_cases = [case for case in cases if not case.value_names]
    if 0 < len(unnamed_cases) < len(cases):
        raise LabelError(
            f"{unnamed_cases[0].masks[0]}: the values have no names, but those of other masks have. Name them in the "
            "labels entry of a dataset.json."
        )

    names: list[str] = []
    ids_by_value: dict[int, int] = {}
    occurrences = [(value, case) for case, values in values_by_case for value in values]
    for value, case in sorted(occurrences, key=lambda occurrence: occurrence[0]):
        name = case.value_names.get(value) or get_default_name(value)
        if name.casefold() in RESERVED_NAME_IDS:
            continue
        if name not in names and case.value_names:
            # Annotators spell one name differently in different files. Within one file, names are distinct.
            other_names = (other for other in names if other not in case.value_names.values())
            name = next((other for other in other_names if is_same_name(other, name)), name)
        if name not in names:
            names.append(name)
        ids_by_value[value] = names.index(name) + 1

    regions = cases[0].regions if cases else {}
    names += [name for name, values in regions.items() if name not in names and ids_by_value.keys() & set(values)]
    labels = Labels(names, contains=_find_contained_ids(names, regions, ids_by_value))
    is_identity = all(value == label_id for value, label_id in ids_by_value.items())
    if is_identity or any(case.has_per_file_values for case in cases):
        return StructurePlan(labels, None)
    return StructurePlan(labels, {format_value(value): label_id for value, label_id in ids_by_value.items()})


def _find_contained_ids(
    names: Sequence[str], regions: Mapping[str, Sequence[int]], ids_by_value: Mapping[int, int]
) -> dict[str, list[int]]:
    """Return the `contains` entry under which each structure consists of exactly the values of its region."""
    contains = {}
    for label_id, name in enumerate(names, 1):
        values = ids_by_value.keys() & set(regions.get(name, ()))
        member_ids = {ids_by_value[value] for value in values} - {label_id}
        for value, member_id in ids_by_value.items():
            if member_id in member_ids and value not in values:
                raise LabelError(
                    f"The regions {name!r} and {names[member_id - 1]!r} overlap, but neither contains the other. "
                    "Give their common values a name of their own in dataset.json."
                )
        if member_ids:
            contains[str(label_id)] = sorted(member_ids)
    return contains
