"""Weights files: bare half-precision state dicts, each with its provenance beside it."""

import filecmp
import io
import itertools
import shutil
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from torch import Tensor, nn

from hbformer_components.bundle.directory import Bundle, compute_file_digest
from hbformer_components.bundle.provenance import PROVENANCE_FORMAT, get_provenance_path
from hbformer_components.bundle.terms import DATA_LICENSE_PATH
from hbformer_components.errors import UserError, WeightsError
from hbformer_components.files import write_atomically, write_json
from hbformer_components.networks.weight_tracking import set_weights_loaded

_READ_CHUNK_BYTES = 1 << 20


def read_torch_file(path: Path, error_type: type[UserError]) -> dict[str, Any]:
    """Read a dict that `torch.save` wrote, without running any code in it. Damage is raised as `error_type`."""
    with path.open("rb") as file:
        try:
            if zipfile.is_zipfile(file):
                _verify_checksums(zipfile.ZipFile(file))
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:
            raise error_type(f"{path}: is damaged, or contains objects other than tensors.") from error
    if not isinstance(content, dict):
        raise error_type(f"{path}: contains a {type(content).__name__}, expected a dict.")
    return content


def _verify_checksums(archive: zipfile.ZipFile) -> None:
    """Read each member, which compares its CRC-32. `torch.load` compares none, and `torch.save` can omit them."""
    for member in archive.infolist():
        if member.CRC:
            with archive.open(member) as stream:
                while stream.read(_READ_CHUNK_BYTES):
                    pass


def write_torch_file(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` atomically, as `torch.save` does."""
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(_serialize(content))


def _serialize(content: Mapping[str, Any]) -> memoryview:
    """Serialize in memory. Writing a file, `torch.save` embeds its name and hides an `OSError` in a `RuntimeError`."""
    buffer = io.BytesIO()
    torch.save(dict(content), buffer)
    return buffer.getbuffer()


def get_half_state_dict(network: nn.Module) -> dict[str, Tensor]:
    """Return a CPU copy of the weights in fp16. A tensor that would overflow fp16 keeps its dtype."""

    def convert_tensor(tensor: Tensor) -> Tensor:
        fits_half = tensor.is_floating_point() and tensor.half().isfinite().all()
        return tensor.to("cpu", torch.float16 if fits_half else tensor.dtype, copy=True).contiguous()

    return {name: convert_tensor(tensor) for name, tensor in network.state_dict().items()}


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read a bare state dict.

    Raises:
        WeightsError: if the file is missing or damaged, or contains anything but finite tensors.
    """
    if not path.is_file():
        raise WeightsError(
            f"{path}: there are no weights. Train them with `hbformer train --bundle {path.parent.parent} --data DATA`."
        )
    state = read_torch_file(path, WeightsError)
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise WeightsError(f"{path}: {name!r} is a {type(value).__name__}, expected a bare state dict of tensors.")
        if not value.isfinite().all():
            raise WeightsError(f"{path}: the tensor {name!r} contains NaN or infinity.")
    return state


def load_weights(network: nn.Module, path: Path | str) -> nn.Module:
    """Load every tensor of `network` from `path`, and return the network.

    Raises:
        WeightsError: if the file is missing or damaged, or its keys or shapes differ from the network's.
    """
    state = read_state_dict(Path(path))
    expected = network.state_dict()
    if mismatched_keys := [*_find_mismatched_keys(expected, state), *(state.keys() - expected.keys())]:
        raise WeightsError(
            f"{path}: {len(mismatched_keys)} tensors do not match network_def, such as {mismatched_keys[0]!r}."
        )
    network.load_state_dict(state)
    set_weights_loaded(network)
    return network


def load_network(bundle: Bundle) -> nn.Module:
    """Return the bundle's network with its weights, in evaluation mode. It raises what `load_weights` does."""
    network = ConfigParser(bundle.read_config("inference")).get_parsed_content("network_def")
    return load_weights(network, bundle.weights_path).eval()


def transfer_weights(network: nn.Module, path: Path) -> list[str]:
    """Load the tensors whose names and shapes match, and return the names of the network's other tensors.

    Raises:
        WeightsError: if the file is missing or damaged, or fewer than half of the tensors match.
    """
    state = read_state_dict(path)
    initial = network.state_dict()
    mismatched_keys = _find_mismatched_keys(initial, state)
    if len(mismatched_keys) > len(initial) / 2:
        raise WeightsError(f"{path}: {len(mismatched_keys)} of {len(initial)} tensors do not match network_def.")
    network.load_state_dict({name: (initial if name in mismatched_keys else state)[name] for name in initial})
    return mismatched_keys


def _find_mismatched_keys(expected: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> list[str]:
    return [name for name, tensor in expected.items() if name not in state or state[name].shape != tensor.shape]


def save_weights(bundle: Bundle, state: Mapping[str, Tensor], provenance: Mapping[str, Any]) -> None:
    """Write `state` as the bundle's weights, and the validation scores of `provenance` as its `eval_metrics`."""
    # Both files are complete before either is renamed, so a full disk leaves the previous pair intact.
    with (
        write_atomically(get_provenance_path(bundle.weights_path)) as partial_provenance_path,
        write_atomically(bundle.weights_path) as partial_path,
    ):
        partial_path.write_bytes(_serialize(state))
        digest = compute_file_digest(partial_path)
        write_json(partial_provenance_path, {"format": PROVENANCE_FORMAT, "sha256": digest, **provenance})
    bundle.update_metadata(eval_metrics=provenance["validation"])


def archive_weights(bundle: Bundle) -> Path:
    """Copy the bundle's weights and the files that describe them into a new `models/previous/<number>`."""
    for number in itertools.count(1):
        directory = bundle.weights_path.parent / "previous" / str(number)
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    descriptions = (
        get_provenance_path(bundle.weights_path),
        bundle.get_config_path("metadata"),
        bundle.root / DATA_LICENSE_PATH,
    )
    for path in filter(Path.exists, (bundle.weights_path, *descriptions)):
        with write_atomically(directory / path.name) as partial_path:
            shutil.copyfile(path, partial_path)
    return directory


def have_equal_files(first_path: Path, second_path: Path) -> bool:
    """Return whether both files exist and have the same bytes."""
    return first_path.is_file() and second_path.is_file() and filecmp.cmp(first_path, second_path, shallow=False)
