"""Migration of validation and of `evaluate.json` from format 1."""

from typing import Any

from hbformer_components.bundle.entries import SHARED_TRANSFORM_KEYS
from hbformer_components.bundle.migration.edits import find_components, insert_entries, is_base_config, override_entry
from hbformer_components.bundle.migration.inference import TRAINED_FLIPS, add_preprocessor, create_pipeline_entry

# The arguments that replace each class's argument `inferer`.
_SCORING_ARGUMENTS = {
    "VolumeValidation": {"labels": "@labels"},
    "VolumeScoring": {},
    "TileValidation": {"labels": "@labels", "classes": "@classes"},
    "TileScoring": {"classes": "@classes"},
}


def migrate_evaluation(config: dict[str, Any]) -> None:
    """Make the evaluator run the pipeline, and the scoring classes receive its predictions."""
    for class_name, arguments in _SCORING_ARGUMENTS.items():
        for component in find_components(config, class_name):
            insert_entries(component, arguments, before="inferer")
            component.pop("inferer", None)
    if is_base_config(config) and "validate" in config:
        _migrate_validation(config)
    if "evaluating" in config and "save_masks" not in config:
        _migrate_overlay(config)


def _migrate_validation(config: dict[str, Any]) -> None:
    insert_entries(config, dict.fromkeys(SHARED_TRANSFORM_KEYS), before="augmentation")
    add_preprocessor(config, before="augmentation")
    config["imports"].append("$import hbformer_components.evaluation as evaluation")
    config["split"]["inherited_options"] = "$workflow.list_inherited_options(@bundle_root, @resolved_config)"
    validate = config["validate"]
    validate["inferer"]["trained_flips"] = "$workflow.list_augmentation_flips(@resolved_config)"
    insert_entries(validate, {"pipeline": create_pipeline_entry("@validate#inferer")}, before="scoring")
    insert_entries(validate, {"key_metric": None, "additional_metrics": None}, before="handlers")
    evaluator_arguments = {
        "pipeline": "@validate#pipeline",
        "key_val_metric": "@validate#key_metric",
        "additional_metrics": "@validate#additional_metrics",
    }
    insert_entries(validate["evaluator"], evaluator_arguments, before="val_handlers")


def _migrate_overlay(config: dict[str, Any]) -> None:
    insert_entries(config, {"ensemble": [], "save_masks": False, "overwrite": False}, before="network")
    if "selection" in config:
        config["selection"] = config["selection"].replace("@cases)", "@cases, @ensemble)")
    for scorer in find_components(config, "Scorer"):
        scorer["overwrite"] = "@overwrite"
    ensemble = "$workflow.load_ensemble(@network_def, @bundle_root, @ensemble)"
    override_entry(config, "validate#inferer#ensemble", ensemble, before="validate#scoring")
    override_entry(config, "validate#inferer#trained_flips", TRAINED_FLIPS, before="validate#scoring")
    saver = {
        "_target_": "hbformer_components.handlers.SaveMaskHandler",
        "_disabled_": "$not @save_masks",
        "output_dir": "@output_dir",
        "overwrite": "@overwrite",
    }
    if "validate" in config:
        config["validate"]["handlers"].append(saver)
    else:
        insert_entries(config, {"+validate#handlers": [saver]}, before="validate#scoring")
