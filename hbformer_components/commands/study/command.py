"""Training, scoring and comparison of the runs of a study."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.bundle.running import initialize_bundle, parse_overrides, run_bundle
from hbformer_components.bundle.weights import read_state_dict
from hbformer_components.commands.study.presets import read_preset
from hbformer_components.commands.study.state import CaseFingerprints, StepRecord, assign_variant_directories
from hbformer_components.data.cases import Case
from hbformer_components.errors import ConfigError, StoredFileError, UserError
from hbformer_components.files import read_json_object
from hbformer_components.metrics import Comparison, StudyRun, compare_variants
from hbformer_components.reports import format_markdown, write_comparison
from hbformer_components.writers.directory import check_output_directory, find_published_file, publish_outputs

logger = logging.getLogger(__name__)

# Every run starts from ImageNet and keeps its last epoch, so evaluation patients do not influence model selection.
_FIXED_OPTIONS = {
    "finetune": False,
    "start_weights": None,
    "replace_weights": False,
    "val_interval": 10**9,
    "patience": None,
}
_PER_RUN_OPTIONS = ("fold", "seed", "output_dir")
_SCORING_CONFIGS = ("train", "evaluate")
_SCORES_NAME = "patients.json"
_RECORD_NAME = "study.json"


def run_study(
    bundle: str,
    data: Path,
    output: Path,
    preset: str | None = None,
    folds: Sequence[int] = (),
    seeds: Sequence[int] = (),
    cases: str = "validation",
    overlay: str | None = None,
    settings: Sequence[str] = (),
) -> Comparison:
    """Train and score every combination of seed, fold and variant, and write the table. A rerun resumes.

    Args:
        bundle: a directory, or a unique part of a shipped bundle's name.
        data: the dataset's directory or datalist.
        output: the study's directory. Each run is a bundle in `<variant>/fold<N>_seed<M>`.
        preset: see `read_preset`.
        folds: replaces the preset's folds.
        seeds: replaces the preset's seeds.
        cases: the split to score, `"validation"` or `"test"`.
        overlay: the name of a config to merge into `train.json`.
        settings: `KEY=VALUE` overrides for every run.
    """
    source = Bundle.find(bundle)
    output = output.expanduser()
    plan = read_preset(source, preset)
    config_names = ["train", Path(overlay).stem] if overlay else ["train"]
    shared_options = {"dataset_dir": data.expanduser().absolute(), **parse_overrides(settings)}
    for overrides in (shared_options, *plan.variants.values()):
        _check_overrides(overrides)
    unique_folds = dict.fromkeys(folds or plan.folds or [0])
    unique_seeds = dict.fromkeys(seeds or plan.seeds or [source.read_config("train")["seed"]])
    check_output_directory(output)
    directories = assign_variant_directories(output, plan.variants)
    fingerprints = CaseFingerprints()

    runs = []
    for seed, fold, (variant, overrides) in itertools.product(unique_seeds, unique_folds, plan.variants.items()):
        logger.info("%s: fold %s, seed %d", variant, fold, seed)
        trained = Bundle(directories[variant] / f"fold{fold}_seed{seed}")
        options = shared_options | {"fold": fold, "seed": seed}
        _train_run(source, config_names, {**options, **overrides, **_FIXED_OPTIONS}, trained, fingerprints)
        # The run's bundle has the variant's settings, so a shared option must not replace them.
        scoring_options = {key: overrides.get(key, value) for key, value in options.items()}
        runs.append(StudyRun(variant, fold, seed, _score_run(trained, scoring_options, cases, fingerprints)))

    comparison = compare_variants(runs)
    with publish_outputs(output, "tables") as staging_directory:
        write_comparison(staging_directory, comparison)
    print(format_markdown(comparison))
    return comparison


def _check_overrides(overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        if key in _PER_RUN_OPTIONS or _FIXED_OPTIONS.get(key, value) != value:
            raise ConfigError(f"A study sets {key} for each run, got {key}={value!r} in --set or a variant. Remove it.")


def _train_run(
    source: Bundle,
    config_names: Sequence[str],
    options: Mapping[str, Any],
    trained: Bundle,
    fingerprints: CaseFingerprints,
) -> None:
    """Train `source` into the directory of `trained`, unless it finished with these options and training cases."""
    configs = [source.read_config(name) for name in config_names]
    training_cases = fingerprints.describe_cases(_select_cases(source, config_names, options, "train"))
    record = StepRecord(trained.root / _RECORD_NAME, [configs, options, training_cases], trained.root / "result.json")
    if not (record.is_current() and _has_readable_weights(trained)):
        # Training resumes an unfinished run, and rejects one with other settings, so a table never mixes two studies.
        run_bundle(source, config_names, **options, output_dir=trained.root)
        record.write()


def _score_run(trained: Bundle, options: Mapping[str, Any], split_name: str, fingerprints: CaseFingerprints) -> Any:
    """Return the Dice scores by patient and structure. Stored scores are used only if their inputs are unchanged."""
    configs = [trained.read_config(name) for name in _SCORING_CONFIGS]
    scored_cases = fingerprints.describe_cases(_select_cases(trained, _SCORING_CONFIGS, options, split_name))
    directory = trained.root / f"scores_{split_name}"
    inputs = [configs, options, scored_cases, compute_file_digest(trained.weights_path)]

    def create_record() -> StepRecord:
        return StepRecord(directory / _RECORD_NAME, inputs, find_published_file(directory, "scores", _SCORES_NAME))

    if not create_record().is_current():
        _remove_if_truncated(directory / _SCORES_NAME)
        run_bundle(trained, _SCORING_CONFIGS, **options, cases=split_name, output_dir=directory)
        create_record().write()
    return read_json_object(create_record().output_path)


def _remove_if_truncated(path: Path) -> None:
    """Remove a file that is not valid JSON. Evaluation would keep it, as it keeps a file that the user edited."""
    try:
        read_json_object(path)
    except StoredFileError:
        path.unlink(missing_ok=True)


def _has_readable_weights(bundle: Bundle) -> bool:
    try:
        read_state_dict(bundle.weights_path)
    except UserError:
        return False
    return True


def _select_cases(
    bundle: Bundle, config_names: Sequence[str], options: Mapping[str, Any], split_name: str
) -> Sequence[Case]:
    with initialize_bundle(bundle, config_names, options) as parser:
        return getattr(parser.get_parsed_content("split"), split_name)
