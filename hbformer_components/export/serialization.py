"""Serialization of a network as TorchScript and ONNX. Each file is verified against the PyTorch module."""

import io
import json
import logging
import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.data import save_net_with_metadata
from torch import Tensor, nn

# The absolute and relative tolerance on logits. It is far above the rounding error of a different summation order.
_LOGIT_TOLERANCE = 1e-2


def create_standalone_config(config: Mapping[str, Any], trained_flips: Sequence[str]) -> dict[str, Any]:
    """Return an inference config whose inferer does not read the bundle directory, which MONAI Deploy lacks."""
    literals = {"ensemble": [], "trained_flips": list(trained_flips)}
    inferer = {key: literals.get(key, value) for key, value in config["inferer"].items() if key != "_requires_"}
    return {**config, "inferer": inferer}


def write_torchscript(
    network: nn.Module, input_shape: tuple[int, ...], metadata: Mapping[str, Any], config: Mapping[str, Any], path: Path
) -> None:
    """Script `network`, for any batch, height and width, and embed `metadata` and `config` for MONAI Deploy."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit", FutureWarning)
        extra_files = {"inference.json": json.dumps(config).encode()}
        save_net_with_metadata(
            torch.jit.script(network), buffer, False, meta_values=metadata, more_extra_files=extra_files
        )
        with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as target:
            # Debug records contain source paths. Deploy requires the top directory to be named after the file.
            for name in source.namelist():
                if not name.endswith(".debug_pkl"):
                    target.writestr(f"{path.stem}/{name.partition('/')[2]}", source.read(name))
        _verify_outputs(torch.jit.load(path), network, input_shape)


def write_onnx(network: nn.Module, input_shape: tuple[int, ...], metadata: Mapping[str, Any], path: Path) -> None:
    """Export `network` for any batch of inputs of `input_shape`, (C, H, W), with the bundle's metadata."""
    import onnxruntime
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program = torch.onnx.export(
        network,
        (torch.rand(2, *input_shape),),
        input_names=["image"],
        output_names=["pred"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    assert program is not None
    # Each node's metadata has a stack trace with source paths.
    ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props["metadata.json"] = json.dumps(metadata)
    program.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    _verify_outputs(lambda x: torch.from_numpy(session.run(None, {"image": x.numpy()})[0]), network, input_shape)


@torch.no_grad()
def _verify_outputs(exported: Callable[[Tensor], Tensor], network: nn.Module, input_shape: tuple[int, ...]) -> None:
    x = torch.rand(3, *input_shape)
    torch.testing.assert_close(exported(x), network(x), atol=_LOGIT_TOLERANCE, rtol=_LOGIT_TOLERANCE)
