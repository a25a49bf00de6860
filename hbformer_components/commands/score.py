"""`hbformer score`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.bundle.entries import get_component_arguments
from hbformer_components.bundle.provenance import read_provenance
from hbformer_components.data import transunet
from hbformer_components.data.cases import Case, CaseReader
from hbformer_components.data.layouts.volumes import find_cases
from hbformer_components.data.masks import format_value
from hbformer_components.data.segment_names import read_value_names
from hbformer_components.errors import ConfigError, LabelError
from hbformer_components.evaluation.predictions import (
    PredictionFiles,
    infer_prediction_numbering,
    pair_predictions,
    read_manifest_entries,
    read_mask_values,
    read_prediction,
)
from hbformer_components.evaluation.scorer import Scorer
from hbformer_components.evaluation.selection import Selection, select_by_provenance
from hbformer_components.labels import MAX_LABEL_COUNT, Labels
from hbformer_components.metrics import Summary
from hbformer_components.planning.structures import plan_structures

logger = logging.getLogger(__name__)

# Programs save binary masks as 0/1 or as 0/255.
_BINARY_VALUES = {1, 255}


def score_masks(
    pred: Path,
    ref: Path,
    output: Path,
    bundle: str | None = None,
    protocol: str = "patient",
    lesions: Sequence[int] = (),
    report: bool = True,
    patient_pattern: str | None = None,
    patient_table: Path | None = None,
    pred_values: str | None = None,
    cases: str = "unseen",
    overwrite: bool = False,
) -> Summary:
    """Score the masks in `pred` against those in `ref`, and write the tables and the report into `output`.

    Args:
        bundle: defines the structures. Without it, each mask value or value name is a structure.
        lesions: without `bundle`, the mask values whose connected components are scored as lesions.
        pred_values: with `bundle`, `"ids"` or `"reference"`: how the predictions are numbered. None infers it.
        cases: `"unseen"` omits the cases that the bundle's weights were trained on, if they made `pred`. `"all"` omits
            none.
        overwrite: see `Scorer`.
    """
    if bundle is None and pred_values:
        raise ConfigError("--pred-values requires --bundle.")
    if bundle is not None and lesions:
        raise ConfigError("--lesions cannot be combined with --bundle, whose labels define the lesions.")
    pred = pred.expanduser().absolute()
    ref = ref.expanduser().absolute()
    references = find_cases(ref, patient_pattern, patient_table, allow_masks_only=True).cases
    model = None if bundle is None else Bundle.find(bundle)
    weights_digest = compute_file_digest(model.weights_path) if model and model.weights_path.exists() else None
    manifest_entries = read_manifest_entries(pred)
    files = pair_predictions(pred, references, ref, manifest_entries, weights_digest)
    selection = Selection(references)
    window_hu = None
    if model is None:
        reader, pred_reader = _create_readers(references, files, lesions)
    else:
        config = model.read_config("train")
        reader = CaseReader(Labels(**get_component_arguments(config["labels"])), config["mask_values"])
        window_hu = config.get("slicing", {}).get("window_hu")
        entries = [manifest_entries.get(file, {}) for case_files in files.values() for file in filter(None, case_files)]
        if weights_digest and all(entry.get("weights_sha256") == weights_digest for entry in entries):
            provenances = [read_provenance(model.weights_path)]
            if any(entry["ensemble_size"] > 1 for entry in entries):
                # The manifest does not say where the other members' provenance is.
                provenances.append({})
            selection = select_by_provenance(references, references, provenances, include_seen=cases == "all")
        if all(entries):
            pred_values = pred_values or "ids"
        pred_values = pred_values or infer_prediction_numbering(selection.cases, files, reader)
        pred_reader = CaseReader(reader.labels) if pred_values == "ids" else reader

    first_case = references[0]
    has_images = first_case.images != first_case.masks or first_case.images[0].suffix in transunet.SUFFIXES
    scorer = Scorer(reader.labels, selection, output, protocol, window_hu if has_images else None, report, overwrite)
    scored = []
    for case in tqdm(selection.cases, "Scoring", unit="case", delay=1, disable=None):
        item = reader(case)
        first_file = next(filter(None, files[case.name]), None)
        if first_file and (bundle or case.value_names) and (segment_names := read_value_names(first_file)):
            numbering = replace(case, value_names=segment_names, has_per_file_values=True)
            prediction = read_prediction(files[case.name], item, reader, numbering)
        else:
            numbering = replace(case, value_names={}) if pred_values == "ids" else case
            prediction = read_prediction(files[case.name], item, pred_reader, numbering)
        scored.append(scorer.score(item, prediction))
    summary = scorer.write(scored)
    logger.info("%s\nThe scores are in %s.", summary, output)
    return summary


def _create_readers(
    references: Sequence[Case], files: PredictionFiles, lesion_values: Sequence[int]
) -> tuple[CaseReader, CaseReader]:
    """Return readers of the references and of the predictions, with a structure for each value or value name."""
    unnamed_files = [
        (case, file)
        for case in references
        for file in filter(None, files[case.name])
        if not (case.value_names and read_value_names(file))
    ]
    for case, file in unnamed_files:
        if case.has_per_file_values:
            raise LabelError(
                f"{file}: has no segment names, and the references number their segments differently. Give --bundle."
            )
    values_by_case = [
        (case, set(case.value_names) - {0} or set().union(*map(read_mask_values, case.masks))) for case in references
    ]
    reference_values = set().union(*(values for _, values in values_by_case))
    pred_values = set().union(*(read_mask_values(file) for _, file in unnamed_files))

    has_names = any(case.value_names for case in references)
    is_binary = not has_names and len(reference_values) == len(pred_values) == 1
    is_binary = is_binary and reference_values | pred_values == _BINARY_VALUES
    is_disjoint = reference_values and pred_values and reference_values.isdisjoint(pred_values)
    if (is_disjoint and not is_binary) or (has_names and pred_values - reference_values):
        raise LabelError(
            f"The references have the values {sorted(reference_values)}, but the predictions have "
            f"{sorted(pred_values)}. Give --bundle to define the structures."
        )
    if not has_names and not is_binary:
        values_by_case.append((references[0], pred_values))
    value_count = len(reference_values | pred_values)
    if not 0 < value_count <= MAX_LABEL_COUNT:
        raise LabelError(
            f"The masks have {value_count} values besides 0, expected 1 to {MAX_LABEL_COUNT}. Give --bundle to define "
            "the structures."
        )

    plan = plan_structures(values_by_case)
    table = CaseReader(plan.labels, plan.mask_values).build_value_table(references[0])
    if unknown := [value for value in lesion_values if table.get(value) not in plan.labels.ids]:
        expected = ", ".join(format_value(value) for value in sorted(table) if table[value] in plan.labels.ids)
        raise ConfigError(f"--lesions must be among the mask values {expected}, got {unknown[0]}.")
    labels = replace(plan.labels, lesions=[table[value] for value in lesion_values])
    reader = CaseReader(labels, plan.mask_values)
    return reader, CaseReader(labels, {str(value): 1 for value in _BINARY_VALUES}) if is_binary else reader
