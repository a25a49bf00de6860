"""The functions that the expressions in a bundle's configs call."""

import copy
import datetime
import inspect
import os
import sys
from collections import UserDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from monai.bundle import DEFAULT_MLFLOW_SETTINGS, ConfigParser, ConfigWorkflow
from monai.utils import ensure_tuple
from torch import nn

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.directory import find_ensemble_members
from hbformer_components.bundle.entries import (
    CASE_SELECTION_OPTIONS,
    SHARED_TRANSFORM_KEYS,
    collect_entries,
    list_augmentation_flips,
)
from hbformer_components.bundle.migration import migrate_config
from hbformer_components.bundle.provenance import read_provenance
from hbformer_components.bundle.validation import validate_config
from hbformer_components.bundle.weights import load_weights
from hbformer_components.errors import ConfigError, InputError
from hbformer_components.files import read_json_object
from hbformer_components.io import ScanDiscoveryResult, find_scans
from hbformer_components.networks.weight_tracking import register_load_validation_hook
from hbformer_components.process import configure_process, keep_freed_memory
from hbformer_components.transforms import create_spec

# The other processes wait while the first one fills the cache, which can take hours.
_PROCESS_GROUP_TIMEOUT = datetime.timedelta(hours=24)
# Programs whose only job is to run a bundle: MONAI's command line, and the training process of MONAI Label.
_ENTRY_POINT_MODULES = ("monai.bundle.__main__", "monailabel.interfaces.utils.app")
_MAX_LISTED_SKIPS = 3
_Caller = TypeVar("_Caller")


def _find_caller(caller_type: type[_Caller]) -> _Caller | None:
    """Return the innermost `self` of this type on the call stack. MONAI gives an expression no access to its config."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), caller_type):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def find_bundle_root() -> str:
    """Return the parent of the directory that contains the running `--config_file`."""
    workflow = _find_caller(ConfigWorkflow)
    if workflow is None or not (workflow.config_root_path / "metadata.json").is_file():
        raise ConfigError("Cannot locate the bundle from the config file. Set bundle_root to its directory.")
    return os.path.abspath(workflow.config_root_path.absolute().parent)  # noqa: PTH100 (resolve follows symlinks)


def initialize(bundle_root: str) -> None:
    """Migrate, complete and validate the running config, and store a snapshot of it as `resolved_config`."""
    parser = _find_caller(ConfigParser)
    if parser is None:
        raise RuntimeError("initialize must be called from an expression in a bundle's config.")
    if getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "") in _ENTRY_POINT_MODULES:
        configure_process()
        keep_freed_memory(large_blocks="training" in parser and "evaluating" not in parser)
    # MONAI Label evaluates this function a second time, in the middle of building the trainer.
    if parser.get("resolved_config") == _get_entries(parser):
        return

    bundle = Bundle(Path(bundle_root))
    config = migrate_config(_get_entries(parser))
    inherited_keys = [key for key in SHARED_TRANSFORM_KEYS if "train" in config and config.get(key) is None]
    inference_entries = collect_entries(bundle.read_config("inference"), inherited_keys)
    inherited_entries = {key: value for key, value in inference_entries.items() if config.get(key) is None}
    config |= inherited_entries
    tracking_settings: Any = DEFAULT_MLFLOW_SETTINGS["configs"]
    config["resolved_config"] = None
    validate_config(config, bundle, ignored_keys=[*tracking_settings, *inherited_entries])
    _check_device(config.get("device"))
    parser.set({parser.meta_key: parser.get(parser.meta_key, {}), **config})
    parser.resolve_macro_and_relative_ids()
    # MONAI evaluates the content of a dict, and passes any other mapping on unchanged.
    parser["resolved_config"] = UserDict(copy.deepcopy(_get_entries(parser)))
    parser.parse(reset=True)


def _check_device(device: Any) -> None:
    if isinstance(device, str) and not device.startswith(("$", "@")):
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError) as error:
            raise ConfigError(f"device={device!r} is not available: {str(error).splitlines()[0]}") from error


def _get_entries(parser: ConfigParser) -> dict[str, Any]:
    return {key: value for key, value in parser.get().items() if key not in (parser.meta_key, "resolved_config")}


def select_default_device() -> torch.device:
    """Return this process's GPU if there is one, else the CPU."""
    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")


def initialize_process_group(device: torch.device | str) -> None:
    """Join the process group that `torchrun` started."""
    device = torch.device(device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PROCESS_GROUP_TIMEOUT)


def find_inputs(
    inputs: str | Sequence[str] | None, output_dir: str, modality: str | None = None
) -> ScanDiscoveryResult:
    """Find the scans to segment. None gives no scans, because MONAI's checks build the evaluator without inputs."""
    if inputs is None:
        return ScanDiscoveryResult([], [])
    paths = [Path(str(path)) for path in ensure_tuple(inputs)]
    result = find_scans(paths, exclude=Path(str(output_dir)), modality=modality)
    if not result.sources:
        reasons = "".join(f"; skipped {one.path}: {one.reason}" for one in result.skipped[:_MAX_LISTED_SKIPS])
        raise InputError(f"Found no scan for this bundle in {', '.join(map(str, paths))}{reasons}")
    return result


def prepare_network_for_training(
    network: nn.Module, device: torch.device | str, config: Mapping[str, Any]
) -> nn.Module:
    """Move a new network to `device`, after checking its channel counts against the spec and the labels."""
    expected_counts = {
        "in_channels": create_spec(config).in_channels,
        "out_channels": len(config["labels"]["names"]) + 1,
    }
    for key, expected in expected_counts.items():
        if isinstance(actual := config["network_def"].get(key), int) and actual != expected:
            raise ConfigError(f"network_def#{key} must be {expected} for this preprocessing and labels, got {actual}.")
    register_load_validation_hook(network)
    if getattr(network, "supports_casting", False):
        return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network.to(device)


def load_trained_network(network: nn.Module, bundle_root: str, device: torch.device | str) -> nn.Module:
    """Load the bundle's weights into `network`, and move it to `device`."""
    return load_weights(network, Bundle(Path(bundle_root)).weights_path).to(device)


def load_ensemble(network: nn.Module, bundle_root: str, others: str | Sequence[str]) -> list[nn.Module]:
    """Return a copy of `network` with the weights of each bundle in `others`, which may also name studies.

    Raises:
        ConfigError: if a member is another model than the bundle at `bundle_root`.
    """
    networks = []
    for member in find_ensemble_members(map(str, ensure_tuple(others))):
        if member.root.resolve() == Path(bundle_root).resolve():
            continue
        if differences := member.find_model_differences(Bundle(Path(bundle_root)).read_config("inference")):
            raise ConfigError(f"{member.root} cannot join the ensemble: it differs in {', '.join(differences)}.")
        networks.append(load_weights(copy.deepcopy(network), member.weights_path))
    return networks


def list_inherited_options(bundle_root: str, config: Mapping[str, Any]) -> list[str]:
    """Return the case selection options that the bundle has from the run that wrote it, and that `config` keeps."""
    bundle = Bundle(Path(bundle_root))
    run_settings = _read_run_settings(bundle)
    return [key for key in CASE_SELECTION_OPTIONS if _is_same_option(config.get(key), run_settings.get(key))]


def _is_same_option(value: Any, run_value: Any) -> bool:
    """Compare with the value in `run.json`, whose relative paths the run's bundle has made absolute."""
    are_strings = isinstance(value, str) and isinstance(run_value, str)
    return bool(run_value) and (Path(value).name == Path(run_value).name if are_strings else value == run_value)


def _read_run_settings(bundle: Bundle) -> dict[str, Any]:
    """Return the settings of the run that wrote `bundle`, or {} if it is not a run."""
    path = bundle.root / "run.json"
    return read_json_object(path).get("settings", {}) if path.exists() else {}


def read_trained_flips(bundle_root: str) -> list[str]:
    """Return the flips that the bundle's weights were trained with."""
    bundle = Bundle(Path(bundle_root))
    if bundle.weights_path.exists() and "flips" in (provenance := read_provenance(bundle.weights_path)):
        return provenance["flips"]
    # A format 1 run records its overridden augmentation in `run.json` only.
    if run_settings := _read_run_settings(bundle):
        return list_augmentation_flips(run_settings)
    return list_augmentation_flips(bundle.read_config("train")) if bundle.get_config_path("train").exists() else []
