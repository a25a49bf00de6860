"""A bundle that trains in a fraction of a second, and functions that run and inspect training."""

import csv
import itertools
import json

import pytest
import torch
from ignite.engine import Events

from hbformer_components.bundle import Bundle
from hbformer_components.bundle.running import run_bundle
from tests.phantoms import create_tiny_bundle, edit_config

TINY_NETWORK = {
    "_target_": "monai.networks.nets.SegResNet",
    "spatial_dims": 2,
    "init_filters": 8,
    "blocks_down": [1],
    "blocks_up": [],
    "in_channels": 3,
    "out_channels": 3,
}
# Enough for the tiny network to find both structures of the phantoms.
CONVERGING_OPTIONS = {"epochs": 12, "val_interval": 12, "learning_rate": 0.03, "augmentation#intensity": 0}

_overlay_numbers = itertools.count()


class InterruptHandler:
    """Raises `KeyboardInterrupt` at the start of the epoch `epoch`, which `interrupt_training` sets."""

    epoch = None
    needs_step_outputs = False

    def attach(self, trainer):
        trainer.add_event_handler(Events.EPOCH_STARTED, self.interrupt)

    def interrupt(self, trainer):
        if trainer.state.epoch == self.epoch:
            raise KeyboardInterrupt


def create_quick_bundle(directory, **network_arguments):
    """Write the liver bundle with a tiny stock network and one epoch."""
    bundle = create_tiny_bundle(directory)
    for name in ("train", "inference"):
        edit_config(bundle, name, network_def=TINY_NETWORK | network_arguments)
    train = bundle.read_config("train")["train"]
    train["handlers"].append({"_target_": "tests.training.InterruptHandler"})
    edit_config(bundle, "train", train=train, epochs=1)
    return bundle


def train(bundle, data, name="run", overlay=None, configs=("train",), **options):
    """Train into the directory `name` beside the bundle, and return the run's bundle. `overlay` is a config."""
    if overlay:
        overlay_path = bundle.root.parent / f"overlay_{next(_overlay_numbers)}.json"
        overlay_path.write_text(json.dumps(overlay))
        configs = [*configs, overlay_path]
    output_directory = name and bundle.root.parent / name
    run_bundle(bundle, configs, dataset_dir=data, output_dir=output_directory, **options)
    return output_directory and Bundle(output_directory)


def interrupt_training(bundle, data, name="run", *arguments, at_epoch=2, **options):
    """Run `train` on a bundle from `create_quick_bundle` until the start of `at_epoch`."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(InterruptHandler, "epoch", at_epoch)
        train(bundle, data, name, *arguments, **options)
    return name and Bundle(bundle.root.parent / name)


def read_history(run):
    with (run.root / "history.csv").open() as file:
        return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]


def read_checkpoint(run):
    return torch.load(run.root / "checkpoint.pt")


def have_equal_weights(first_run, second_run):
    first, second = (read_checkpoint(run)["network"] for run in (first_run, second_run))
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def read_files(directory):
    """Return the content of each file under `directory` that is not hidden, by relative path."""
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def overwrite_block(path, offset_fraction=0.5):
    """Overwrite 4 KiB of a file with bytes that are finite as fp16 and as fp32."""
    with path.open("r+b") as file:
        file.seek(int(path.stat().st_size * offset_fraction))
        file.write(b"\x11" * 4096)
