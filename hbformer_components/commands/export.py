"""`hbformer export`."""

import shutil
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.weights import load_network
from hbformer_components.errors import MissingDependencyError, OutputError
from hbformer_components.export.serialization import create_standalone_config, write_onnx, write_torchscript
from hbformer_components.export.zoo import record_trained_flips, write_large_files, write_zoo_bundle
from hbformer_components.transforms import create_spec
from hbformer_components.workflow import read_trained_flips


def export_bundle(bundle: Path | str, output: Path, url: str = "", onnx: bool = True) -> Bundle:
    """Write a bundle as `<name>/` and `<name>_v<version>.zip` under `output`, and return the exported bundle.

    Args:
        bundle: a directory, or a unique part of a shipped bundle's name.
        output: the output directory.
        url: the address at which the files of `models/` will be published, for `large_files.yml`.
        onnx: whether to write `models/model.onnx` in addition to `models/model.ts`.

    Raises:
        OutputError: if `output` already contains the directory or the archive.
        WeightsError: if the weights are missing, damaged or mismatched.
        ConfigError: if the bundle contains a path or a patient id that cannot be removed automatically.
    """
    source = Bundle(Bundle.find(bundle).root.resolve())
    output = output.expanduser().absolute()
    bundle_directory = output / source.name
    archive_path = output / f"{source.name}_v{source.read_config('metadata')['version']}.zip"
    for path in (bundle_directory, archive_path):
        if path.exists():
            raise OutputError(f"Cannot export to {path}: it already exists. Remove it, or set another --output.")
    if onnx and not all(map(find_spec, ("onnxruntime", "onnxscript"))):
        raise MissingDependencyError(
            'ONNX export requires the onnx extra. Run `pip install ".[onnx]"` in the checkout, or pass --no-onnx.'
        )
    network = load_network(source)
    trained_flips = read_trained_flips(str(source.root))

    output.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".export-", dir=output) as staging_directory:
        exported = write_zoo_bundle(source, Path(staging_directory, source.name))
        # A format 1 run records its flips only in `run.json`, which is not exported.
        record_trained_flips(exported, trained_flips)
        metadata = exported.read_config("metadata")
        config = create_standalone_config(exported.read_config("inference"), trained_flips)
        input_shape = create_spec(config).input_shape
        write_torchscript(network, input_shape, metadata, config, exported.weights_path.with_suffix(".ts"))
        if onnx:
            write_onnx(network, input_shape, metadata, exported.weights_path.with_suffix(".onnx"))
        write_large_files(exported, url)
        Path(shutil.make_archive(str(exported.root), "zip", staging_directory, source.name)).rename(archive_path)
        exported.root.rename(bundle_directory)
    print(
        f"Wrote {bundle_directory} and {archive_path}. Review docs/README.md and docs/data_license.txt before sharing."
    )
    return Bundle(bundle_directory)
