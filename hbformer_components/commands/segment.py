"""`hbformer segment`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai.utils import ensure_tuple

from hbformer_components.bundle.running import resolve_ensemble, run_bundle
from hbformer_components.errors import BatchError, ConfigError


def segment(
    inputs: Path | str | Sequence[Path | str],
    bundle: Path | str | Sequence[Path | str],
    output: Path | str,
    **options: Any,
) -> None:
    """Segment files, directories or zip archives, and write the results.

    Args:
        inputs: the scans.
        bundle: a bundle directory, a unique part of a shipped bundle's name, or a study, whose runs form an ensemble.
            Several bundles run one after the other.
        output: the output directory.
        options: further options of the bundle's `inference.json`.

    Raises:
        UserError: if a bundle or an option is invalid or, after all other scans are done, if any scan failed.
    """
    paths = [Path(path) for path in ensure_tuple(inputs)]
    jobs = [resolve_ensemble(name, options) for name in ensure_tuple(bundle)]
    if options.get("overwrite") and len({source.name for source, _ in jobs}) < len(jobs):
        raise ConfigError(
            "With overwrite, bundles need distinct directory names, or one would replace the other's results."
        )
    failures = []
    for source, overrides in jobs:
        try:
            run_bundle(source, ["inference"], dataset_dir=paths, output_dir=Path(output), **overrides)
        except BatchError as error:
            failures.append(error)
    if failures:
        raise failures[-1]
