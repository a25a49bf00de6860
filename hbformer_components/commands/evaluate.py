"""`hbformer evaluate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hbformer_components.bundle.running import parse_overrides, resolve_ensemble, run_bundle


def evaluate_bundle(bundle: str, data: Path, output: Path, settings: Sequence[str] = (), **options: Any) -> None:
    """Run a bundle's `evaluate.json`.

    Args:
        bundle: a bundle directory, a unique part of a shipped bundle's name, or a study, whose runs form an ensemble.
        data: the labelled dataset.
        output: the output directory.
        settings: ``KEY=VALUE`` overrides.
        options: further options of `evaluate.json`.
    """
    source, overrides = resolve_ensemble(bundle, parse_overrides(settings) | options)
    run_bundle(source, ["train", "evaluate"], **overrides | {"dataset_dir": data, "output_dir": output})
