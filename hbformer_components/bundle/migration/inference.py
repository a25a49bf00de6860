"""Migration of `inference.json` from format 1."""

from typing import Any

from hbformer_components.bundle.entries import SPEC_KEYS
from hbformer_components.bundle.migration.edits import find_components, insert_entries, is_base_config

TRAINED_FLIPS = "$workflow.read_trained_flips(@bundle_root)"
_FORMAT_1_CHANNEL_REMOVAL = "$lambda mask: mask[0] if mask.ndim == 3 else mask"


def migrate_inference(config: dict[str, Any]) -> None:
    """Route the config's transforms and inferer through an `InferencePipeline`."""
    if not is_base_config(config) or "evaluator" not in config:
        return
    insert_entries(config, {"overwrite": False}, before="labels")
    add_preprocessor(config, before="dataset")
    config["inputs"] = "$workflow.find_inputs(@dataset_dir, @output_dir, @preprocessor.spec.expected_modality)"
    config["inferer"] |= {"trained_flips": TRAINED_FLIPS, "_requires_": "@network"}
    _migrate_postprocessing(config)
    insert_entries(config, {"pipeline": create_pipeline_entry("@inferer")}, before="displayable_configs")
    _migrate_writer(config)


def add_preprocessor(config: dict[str, Any], before: str) -> None:
    """Add the `ScanPreprocessor` and, for volumes, its option `units`."""
    preprocessor = {
        "_target_": "hbformer_components.transforms.ScanPreprocessor",
        "spec": next(f"@{key}" for key in SPEC_KEYS if key in config),
        "preprocessing": "@preprocessing",
    }
    if "slicing" in config:
        insert_entries(config, {"units": None}, before="labels")
        preprocessor["units"] = "@units"
    insert_entries(config, {"preprocessor": preprocessor}, before=before)


def create_pipeline_entry(inferer_reference: str) -> dict[str, Any]:
    """Return the entry of an `InferencePipeline` around an inferer."""
    return {
        "_target_": "hbformer_components.inferers.InferencePipeline",
        "preprocessor": "@preprocessor",
        "inferer": inferer_reference,
        "postprocessing": "@postprocessing",
    }


def _migrate_postprocessing(config: dict[str, Any]) -> None:
    """Move component filtering out of the inferer. Transforms that the user added stay."""

    def create_transform(class_name: str, **arguments: str) -> dict[str, str]:
        return {"_target_": f"hbformer_components.transforms.{class_name}", "keys": "pred", **arguments}

    entry = config.get("postprocessing") or []
    transforms = entry.get("transforms", [entry]) if isinstance(entry, dict) else entry
    config["postprocessing"] = {
        "_target_": "Compose",
        "transforms": [
            *([create_transform("RemoveSmallComponentsd", labels="@labels")] if "slicing" in config else []),
            *(one for one in transforms if not isinstance(one, dict) or one.get("func") != _FORMAT_1_CHANNEL_REMOVAL),
            create_transform("RestoreInputGridd"),
            create_transform("DropChannelForLabeld"),
        ],
    }


def _migrate_writer(config: dict[str, Any]) -> None:
    """Replace `writer` by a list with one writer for each kind of file. The arguments that the user set stay."""

    def create_writer(class_name: str, condition: str | None = None, **arguments: Any) -> dict[str, Any]:
        switch = {"_disabled_": f"$not {condition}"} if condition else {}
        return {"_target_": f"hbformer_components.writers.{class_name}", **switch, **arguments}

    old_arguments = config.pop("writer")
    report = old_arguments.get("report", True)
    writers = [create_writer("MaskWriter"), create_writer("MeasurementWriter")]
    if "slicing" in config:
        config["imports"].append("$from hbformer_components.writers import is_format_requested")
        formats = _to_expression(old_arguments.get("formats", []))
        algorithm = old_arguments.get("algorithm", "HBFormer")
        preview_arguments: dict[str, Any] = {"window_hu": "$@slicing.window_hu", "plane": "$@slicing.plane"}
        writers += [
            create_writer("ProbabilityWriter", "@probabilities"),
            create_writer("SegNrrdWriter", f"is_format_requested('nrrd', {formats})"),
            create_writer("DicomSegWriter", f"is_format_requested('dicom', {formats})", algorithm=algorithm),
        ]
    else:
        preview_arguments = {"rgb": True}
        writers.append(create_writer("SlideWriter", classes="@classes", suspicious=old_arguments.get("suspicious", [])))
    writers.append(create_writer("PreviewWriter", _to_expression(report), **preview_arguments))
    insert_entries(config, {"writers": writers}, before="handlers")

    evaluator_arguments = {
        "pipeline": "@pipeline",
        "writers": "@writers",
        "labels": "@labels",
        "output_dir": old_arguments["output_dir"],
        "report": report,
        "overwrite": "@overwrite",
    }
    for evaluator in find_components(config, "InferenceEvaluator"):
        insert_entries(evaluator, evaluator_arguments, before="writer")
        del evaluator["writer"]


def _to_expression(value: Any) -> str:
    """Return a reference, an expression or a literal as an operand of an expression."""
    if isinstance(value, str) and value.startswith("@"):
        return value
    return f"({value[1:]})" if isinstance(value, str) and value.startswith("$") else repr(value)
