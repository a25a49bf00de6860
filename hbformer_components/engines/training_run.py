"""The state that the handlers of a training run share."""

import platform
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ignite.distributed as idist
import monai
import torch
from filelock import BaseFileLock

from hbformer_components import __version__
from hbformer_components.bundle import Bundle
from hbformer_components.bundle.entries import list_augmentation_flips
from hbformer_components.bundle.terms import describe_training_data, list_starting_terms
from hbformer_components.data import Case
from hbformer_components.data.seen_cases import record_seen_cases
from hbformer_components.engines.run_directory import RunDirectory, claim_default_directory
from hbformer_components.engines.run_settings import create_settings

# The entries of the `CheckpointLoader` that MONAI Label inserts as the first handler.
_LABEL_LOADER_KEYS = {"_target_", "load_path", "load_dict", "strict"}


class TrainingRun:
    """A run's directory, settings, cases and provenance. Creating it writes nothing.

    Args:
        bundle_root: the bundle that is trained.
        output_dir: the run's directory. None selects one under `runs`: an unfinished one with equal settings, or else a
            new one.
        config: the whole config of the run.
        train_cases: the cases that the weights are trained on.
        validation_cases: the cases that select the best weights.
        resume: False starts again in a new directory, or refuses an `output_dir` that contains a run.

    Attributes:
        inherited_provenance: that of the starting weights. ImageNet weights have only `name`, and random ones nothing.
        was_finished: whether an earlier process completed this run.
        replacement_skip_reason: why the source bundle keeps its weights, or None once they are replaced.
    """

    def __init__(
        self,
        bundle_root: str,
        output_dir: str | None,
        config: Mapping[str, Any],
        train_cases: Sequence[Case],
        validation_cases: Sequence[Case],
        resume: bool = True,
    ) -> None:
        self.source = Bundle(Path(bundle_root).absolute())
        self.output_dir = output_dir
        self.config = config
        self.resume = resume
        self.cases = {"train": train_cases, "validation": validation_cases}
        self.settings = create_settings(config, self.cases)
        self.inherited_provenance: dict[str, Any] = {}
        self.was_finished = False
        self.replacement_skip_reason: str | None = "no handler updates it"
        self._lock: BaseFileLock | None = None

    @cached_property
    def directory(self) -> RunDirectory:
        """The run's directory. The first access claims it, and all processes must make that access together."""
        path = ""
        if idist.get_rank() == 0:
            if self.output_dir is None:
                directory, self._lock = claim_default_directory(self.source, self.settings, self.resume)
            else:
                directory = RunDirectory(Path(str(self.output_dir)).expanduser().absolute())
                self._lock = directory.claim(self.settings, self.resume)
            path = str(directory.path)
        paths = [path]
        if idist.get_world_size() > 1:
            torch.distributed.broadcast_object_list(paths)
        return RunDirectory(Path(paths[0]))

    @property
    def bundle(self) -> Bundle:
        """The bundle in the run's directory."""
        return Bundle(self.directory.path)

    @property
    def is_monai_label_run(self) -> bool:
        """Whether MONAI Label started the run. It passes a literal case list, and prepends a loader of `model.pt`."""
        train = self.config["train"]
        handler = next(iter(train["handlers"]), None)
        return (
            isinstance(train["dataset"].get("data"), list)
            and isinstance(handler, dict)
            and handler.keys() == _LABEL_LOADER_KEYS
            and handler["_target_"] == "CheckpointLoader"
            and Path(handler["load_path"]).resolve() == self.source.weights_path.resolve()
        )

    @cached_property
    def seen_cases(self) -> dict[str, Any]:
        """The provenance entries that identify the patients of this run and of its starting weights."""
        return record_seen_cases(self.cases, self.inherited_provenance)

    def release_directory(self) -> None:
        """Release the lock on the run's directory."""
        if self._lock is not None:
            self._lock.release()

    def create_provenance(self, best_row: Mapping[str, Any]) -> dict[str, Any]:
        """Return the provenance of the weights of the history row `best_row`. It has no path and no patient name."""
        inherited = self.inherited_provenance
        scores = {key.removeprefix("val_"): value for key, value in best_row.items() if key.startswith("val_")}
        return {
            "started_from": inherited.get("sha256") or inherited.get("name"),
            "epoch": best_row["epoch"],
            "recipe": {key: value for key, value in self.settings.items() if isinstance(value, int | float)},
            "flips": list_augmentation_flips(self.config),
            "cases": {split: len(cases) for split, cases in self.cases.items()},
            "validation": {name: round(value, 4) for name, value in scores.items()},
            "versions": get_versions(),
            "terms": [
                describe_training_data(self.source, self.config.get("dataset_dir")),
                *list_starting_terms(inherited),
            ],
            **self.seen_cases,
        }


def get_versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that affect training."""
    return {
        "python": platform.python_version(),
        "hbformer_components": __version__,
        "monai": monai.__version__,
        **{name: version(name) for name in ("torch", "numpy", "timm", "pytorch-ignite")},
    }
