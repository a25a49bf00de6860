"""`hbformer train`."""

from collections.abc import Sequence
from pathlib import Path

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.running import parse_overrides, run_bundle


def train_bundle(
    bundle: str,
    data: Path | None = None,
    output: Path | None = None,
    overlay: str | None = None,
    settings: Sequence[str] = (),
) -> None:
    """Run a bundle's `train.json`.

    Args:
        bundle: a bundle directory, or a unique part of a shipped bundle's name.
        data: the dataset. None uses the config's `dataset_dir`.
        output: the run directory. None selects one under `runs`.
        overlay: the name of another config of the bundle, or the path of a JSON file, to merge over `train.json`.
        settings: ``KEY=VALUE`` overrides.
    """
    configs: list[str | Path] = ["train"]
    if overlay:
        configs.append(Path(overlay) if Path(overlay).is_file() else Path(overlay).stem)
    paths = {key: path for key, path in (("dataset_dir", data), ("output_dir", output)) if path is not None}
    run_bundle(Bundle.find(bundle), configs, **parse_overrides(settings) | paths)
