"""Selection of the cases to score, without those that a bundle's weights have seen."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.directory import find_ensemble_members
from hbformer_components.bundle.provenance import read_provenance
from hbformer_components.data.cases import Case
from hbformer_components.data.seen_cases import classify_cases, combine_statuses
from hbformer_components.data.splits import PatientSplit
from hbformer_components.errors import ConfigError, SplitError

logger = logging.getLogger(__name__)

_SUBSETS = ("unseen", "all", "validation", "test")
_UNKNOWN_WEIGHTS_NOTICE = "The training data of the model is not known, so these scores may include training cases."


@dataclass(frozen=True)
class Selection:
    """The cases to score.

    Args:
        left_out: the names of the cases that are not scored, because the weights have seen their patient.
        notice: why the scores are not known to be an independent test. It is empty if they are.
    """

    cases: Sequence[Case]
    left_out: Sequence[str] = ()
    notice: str = _UNKNOWN_WEIGHTS_NOTICE

    def describe(self) -> dict[str, Any]:
        """Return the entries of `summary.json` that describe the selection."""
        return {"left_out": list(self.left_out), "unseen": not self.notice, "notice": self.notice}


def select_cases(
    split: PatientSplit, bundle_root: str, subset: str = "unseen", ensemble: str | Sequence[str] = ()
) -> Selection:
    """Select ``"all"`` cases, or those not known to be seen: anywhere (``"unseen"``), or in one split.

    Args:
        subset: ``"unseen"``, ``"all"``, ``"validation"`` or ``"test"``.
        ensemble: more bundles or studies. A case is seen if any member has seen it.
    """
    if subset not in _SUBSETS:
        raise ConfigError(f"cases must be one of {', '.join(_SUBSETS)}, got {subset!r}.")
    candidates = split.cases if subset in ("unseen", "all") else getattr(split, subset)
    if not candidates:
        raise SplitError(f"{split.dataset_dir}: the {subset} split has no cases.")
    members = find_ensemble_members([ensemble] if isinstance(ensemble, str) else ensemble)
    provenances = [read_provenance(bundle.weights_path) for bundle in (Bundle(Path(bundle_root)), *members)]
    return select_by_provenance(candidates, split.cases, provenances, include_seen=subset == "all")


def select_by_provenance(
    candidates: Sequence[Case],
    dataset: Sequence[Case],
    provenances: Sequence[Mapping[str, Any]],
    include_seen: bool = False,
) -> Selection:
    """Select the candidates that no weights are known to have seen, or else the validation cases.

    Args:
        dataset: all cases of the dataset, including `candidates`.
        provenances: of each of the weights that predict; `{}` where it is not known.
        include_seen: select every candidate.

    Raises:
        SplitError: if the weights were trained on every candidate.
    """
    member_statuses = [classify_cases(dataset, provenance) for provenance in provenances]
    statuses = {case.name: combine_statuses(member[case.name] for member in member_statuses) for case in candidates}
    cases = [case for case in candidates if include_seen or statuses[case.name] in ("unseen", "unknown")]
    cases = cases or [case for case in candidates if statuses[case.name] == "validation"]
    if not cases:
        raise SplitError("The weights were trained on all of these patients. Score them anyway with --cases all.")
    selected_names = {case.name for case in cases}
    left_out = [case.name for case in candidates if case.name not in selected_names]
    if left_out:
        logger.info("Left out %d cases that training used. summary.json lists them.", len(left_out))
    return Selection(cases, left_out, _create_notice([statuses[case.name] for case in cases]))


def _create_notice(statuses: Sequence[str]) -> str:
    explanations = {
        "train": "were used for training",
        "validation": "were used for validation, and may have influenced the choice of checkpoint or settings",
        "unknown": "match no recorded training case, but the record cannot rule out a renamed or converted copy",
    }
    clauses = [
        f"{statuses.count(status)} of {len(statuses)} cases {explanation}"
        for status, explanation in explanations.items()
        if status in statuses
    ]
    return f"These scores are not known to be an independent test: {'; '.join(clauses)}." if clauses else ""
