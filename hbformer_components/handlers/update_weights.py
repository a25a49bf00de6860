"""Replacement of the source bundle's weights by those of a finished run."""

import logging
from collections.abc import Sequence
from typing import Literal

import ignite.distributed as idist
from filelock import FileLock

from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.bundle.provenance import read_provenance
from hbformer_components.bundle.terms import RELEASED_WEIGHTS, has_other_stated_terms, write_terms
from hbformer_components.bundle.weights import archive_weights, have_equal_files, load_weights, save_weights
from hbformer_components.data import Case, CaseDataset
from hbformer_components.data.seen_cases import classify_cases
from hbformer_components.engines.evaluator import CaseEvaluator
from hbformer_components.engines.phases import TrainingPhase
from hbformer_components.engines.trainer import Trainer
from hbformer_components.engines.training_run import TrainingRun
from hbformer_components.errors import ConfigError, StoredFileError, WeightsError, describe_error
from hbformer_components.handlers.base import RunHandler
from hbformer_components.morphology.voxels import compute_label_statistics
from hbformer_components.reports.card import mark_card_outdated

logger = logging.getLogger(__name__)

_LOCK_NAME = ".lock"
_OVERRIDE_HINT = "replace_weights=always overrides this"


class UpdateBundleWeightsHandler(RunHandler):
    """Gives the source bundle the run's best weights, and archives its previous ones.

    Args:
        run: the run.
        validator: its cases, pipeline and scoring compare the previous weights with the new ones.
        replace_weights: False never replaces. True replaces missing weights, unreleased weights that validate
            worse, and the weights that MONAI Label serves unless they validate better.
            ``"always"`` replaces any weights of the same model.
    """

    def __init__(
        self, run: TrainingRun, validator: CaseEvaluator, replace_weights: bool | Literal["always"] = True
    ) -> None:
        if replace_weights not in (True, False, "always"):
            raise ConfigError(f'replace_weights must be true, false or "always", got {replace_weights!r}.')
        super().__init__(run)
        self.validator = validator
        self.replace_weights = replace_weights
        self._unannotated_names = ""

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        trainer.add_event_handler(TrainingPhase.PREPARE, self._find_unannotated_names)
        trainer.add_event_handler(TrainingPhase.UPDATE_SOURCE_BUNDLE, self._update_weights)

    def _find_unannotated_names(self, trainer: Trainer) -> None:
        list_names = getattr(trainer.loader.dataset, "list_unannotated_names", list)
        self._unannotated_names = ", ".join(list_names())
        if self._unannotated_names and idist.get_rank() == 0:
            logger.warning(
                "The training data does not annotate %s, so the new weights learn to omit them. To train on a subset "
                "of a bundle's structures, create a bundle with `hbformer new --like`.",
                self._unannotated_names,
            )

    def _update_weights(self, trainer: Trainer) -> None:
        previous_digest = self._compute_source_digest()
        reason = self._get_replacement_skip_reason(trainer, previous_digest)
        # Every process must have read the previous weights before the first one replaces them.
        idist.barrier()
        if reason is None and idist.get_rank() == 0:
            try:
                with FileLock(self.run.source.weights_path.with_name(_LOCK_NAME)):
                    if self._compute_source_digest() == previous_digest:
                        self._replace_weights(trainer)
                    else:
                        reason = "another run replaced it meanwhile"
            except OSError as error:
                reason = f"the bundle cannot be written ({describe_error(error)})"
        self.run.replacement_skip_reason = reason

    def _compute_source_digest(self) -> str | None:
        path = self.run.source.weights_path
        return compute_file_digest(path) if path.exists() else None

    def _replace_weights(self, trainer: Trainer) -> None:
        source = self.run.source
        provenance = self.run.create_provenance(trainer.state.best_row)
        had_weights = source.weights_path.exists()
        if had_weights or has_other_stated_terms(source, provenance["terms"]):
            logger.info("The previous weights and terms are archived in %s.", archive_weights(source))
        save_weights(source, trainer.state.best_weights, provenance)
        write_terms(source, provenance["terms"])
        if had_weights:
            mark_card_outdated(source.card_path)

    def _get_replacement_skip_reason(self, trainer: Trainer, previous_digest: str | None) -> str | None:
        run = self.run
        if not self.replace_weights:
            return "replace_weights is false"
        if run.source.is_installed:
            return "it belongs to the installed package"
        if changed_keys := run.source.find_model_differences(run.config):
            return f"this run changed {' and '.join(changed_keys)}"
        if self.replace_weights == "always":
            is_current = run.was_finished and have_equal_files(run.source.weights_path, run.bundle.weights_path)
            return "it already equals this run's weights" if is_current else None
        if run.was_finished:
            return f"this run had already finished; {_OVERRIDE_HINT}"
        if previous_digest is None:
            return None
        if self._unannotated_names:
            reason = f"the training data does not annotate {self._unannotated_names}"
        elif run.is_monai_label_run:
            if not (cases := self._select_comparison_cases()):
                return None
            previous_score, score = self._score_both_weights(trainer, cases)
            reason = _describe_scores(previous_score, score) if score < previous_score else ""
        elif previous_digest in RELEASED_WEIGHTS:
            reason = "these are released weights"
        else:
            try:
                reason = self._compare_weights(trainer)
            except (WeightsError, StoredFileError) as error:
                reason = f"it cannot be compared ({error})"
        return f"{reason}; {_OVERRIDE_HINT}" if reason else None

    def _compare_weights(self, trainer: Trainer) -> str:
        """Return why the new weights are not shown to be strictly better, or an empty string if they are."""
        cases = self._select_comparison_cases()
        if not cases:
            return "there is no validation patient that neither weights were trained on"
        if missing_names := _list_missing_structures(CaseDataset(cases, self.validator.dataset.reader)):
            return f"the patients available for a comparison have no {', '.join(missing_names)}"
        previous_score, score = self._score_both_weights(trainer, cases)
        return "" if score > previous_score else _describe_scores(previous_score, score)

    def _score_both_weights(self, trainer: Trainer, cases: Sequence[Case]) -> tuple[float, float]:
        """Return the scores of the previous and of the new weights on `cases`."""
        dataset = CaseDataset(cases, self.validator.dataset.reader)
        validator = self.validator
        evaluator = CaseEvaluator(trainer.state.device, dataset, trainer.network, validator.pipeline, validator.scoring)
        load_weights(trainer.network, self.run.source.weights_path)
        evaluator.run()
        previous_score = evaluator.state.metrics["score"]
        # The history's score is that of the fp32 weights. Scoring both as stored makes equal weights tie.
        trainer.network.load_state_dict(trainer.state.best_weights)
        evaluator.run()
        return previous_score, evaluator.state.metrics["score"]

    def _select_comparison_cases(self) -> Sequence[Case]:
        """Return the validation cases whose patients trained neither the previous weights nor the new ones."""
        run = self.run
        cases = run.cases["validation"]
        for provenance in (read_provenance(run.source.weights_path), run.seen_cases):
            statuses = classify_cases([*run.cases["train"], *run.cases["validation"]], provenance)
            cases = [case for case in cases if statuses[case.name] != "train"]
        return cases


def _describe_scores(previous_score: float, score: float) -> str:
    return f"it scores {previous_score:.4f}, and the new weights {score:.4f}"


def _list_missing_structures(dataset: CaseDataset) -> list[str]:
    """Return the names of the structures that occur in no reference mask of `dataset`."""
    labels = dataset.reader.labels
    missing_ids = list(labels.ids)
    for index in range(len(dataset)):
        statistics = compute_label_statistics(dataset[index].mask)
        missing_ids = [label_id for label_id in missing_ids if statistics.get_bounding_box([label_id]) is None]
        if not missing_ids:
            break
    return [labels.get_name(label_id) for label_id in missing_ids]
