"""Stock MONAI components, added to training by editing only a config."""

import json
import logging
import random

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.engines.utils import IterationEvents
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hbformer_components import segment
from hbformer_components.bundle import Bundle
from hbformer_components.bundle.running import initialize_bundle
from hbformer_components.errors import ConfigError
from tests import tissue
from tests.overlays import (
    BIAS_FIELD,
    BOTH_KEYS,
    DICE_FOCAL,
    SPACING,
    STEP_SCHEDULER,
    TENSORBOARD,
    TRAIN_DICE,
    VALIDATION_DICE,
)
from tests.phantoms import create_phantom, load_nifti, save_nifti, write_dataset
from tests.training import (
    CONVERGING_OPTIONS,
    create_quick_bundle,
    have_equal_weights,
    interrupt_training,
    read_history,
    train,
)

SMALL_HYBRID = {
    "network_def#streams": ["resunet"],
    "tiling#tile_size": 32,
    "tiling#input_size": 32,
    "batch_size": 8,
    "report": False,
    "replace_weights": False,
}


@pytest.fixture(scope="module")
def baseline(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("baseline")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HBFORMER_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
        return train(create_quick_bundle(directory / "bundle"), data, epochs=2)


def test_random_transforms_change_weights_and_resume_exactly(bundle, data, baseline):
    whole = train(bundle, data, "whole", BIAS_FIELD, epochs=2, replace_weights=False)
    assert not have_equal_weights(whole, baseline)
    interrupt_training(bundle, data, "resumed", BIAS_FIELD, epochs=2)
    assert have_equal_weights(train(bundle, data, "resumed", BIAS_FIELD, epochs=2), whole)


def test_preprocessing_is_part_of_cache_key_and_of_run_bundle(bundle, data, baseline, tmp_path):
    def count_slices(**entries):
        with initialize_bundle(bundle, ["train"], {"dataset_dir": data}) as parser:
            parser.update(entries)
            parser["resolved_config"].update(entries)
            return len(parser.get_parsed_content("train#dataset"))

    slice_counts = [count_slices(**SPACING | {"through_plane_mm": spacing_mm}) for spacing_mm in (7.0, 1.5)]
    assert [count_slices(), *slice_counts] == [16, 8, 30]

    run = train(bundle, data, overlay=SPACING, epochs=2)
    assert not have_equal_weights(run, baseline)
    assert not bundle.weights_path.exists()
    config = run.read_config("inference")
    assert config["through_plane_mm"] == 6.0
    class_names = [transform["_target_"] for transform in config["preprocessing"]["transforms"]]
    assert class_names == ["LoadImaged", "EnsureChannelFirstd", "Spacingd"]
    segment(data / "volume-0.nii", run.root, tmp_path / "out", report=False)
    assert load_nifti(tmp_path / "out/volume-0_seg.nii.gz").shape == (48, 40, 8)


def test_stock_network_trains_and_segments_odd_sizes(data, tmp_path):
    bundle = create_quick_bundle(tmp_path / "bundle", blocks_down=[1, 1, 1], blocks_up=[1, 1])
    run = train(bundle, data, **CONVERGING_OPTIONS, **{"slicing#crop_size": 37})
    assert read_history(run)[-1]["val_dice_liver"] > 0.8
    image, expected = create_phantom(7, (45, 39, 3))
    segment(save_nifti(tmp_path / "odd.nii", image), run.root, tmp_path / "out", report=False)
    assert np.mean((load_nifti(tmp_path / "out/odd_seg.nii.gz") > 0) == (expected > 0)) > 0.97


def test_stock_loss_changes_weights(bundle, data, baseline):
    assert not have_equal_weights(train(bundle, data, overlay=DICE_FOCAL, epochs=2), baseline)


def test_stock_loss_and_metric_accept_ignored_voxels(bundle, tmp_path):
    data = write_dataset(tmp_path / "data", 3)
    for path in data.glob("segmentation-*"):
        mask = load_nifti(path).copy()
        mask[20:28] = 9
        save_nifti(path.with_name("edited.nii"), mask).replace(path)
    overlay = DICE_FOCAL | TRAIN_DICE | {"mask_values": {"1": 1, "2": 2, "9": 255}}
    (row,) = read_history(train(bundle, data, overlay=overlay, **{"augmentation#flip_left_right": True}))
    assert np.isfinite([row["loss"], row["train_dice"]]).all()


@pytest.mark.slow
def test_histology_bundle_takes_stock_loss_and_transforms(tmp_path):
    data = tissue.write_dataset(tmp_path / "data", patients=5)
    bundle = Bundle.find("ebhi")
    smoothing = {"preprocessing": {"_target_": "GaussianSmoothd", "keys": "image", "sigma": 2}}
    losses = []
    for index, overlay in enumerate(({}, DICE_FOCAL, BIAS_FIELD, smoothing)):
        overlay_path = tmp_path / f"overlay{index}.json"
        overlay_path.write_text(json.dumps(overlay | SMALL_HYBRID))
        options = {"dataset_dir": data, "output_dir": tmp_path / f"run{index}", "pretrained": None, "epochs": 1}
        with initialize_bundle(bundle, ["train", overlay_path], options) as parser:
            trainer = parser.get_parsed_content("train#trainer")
            trainer.run()
        losses.append(trainer.state.history[0]["loss"])
    assert len(set(losses)) == 4
    assert trainer.state.output[0]["pred"].shape == (2, 32, 32)


def test_scheduler_handler_controls_learning_rate_across_resume(bundle, data):
    interrupt_training(bundle, data, "run", STEP_SCHEDULER, epochs=5)
    history = read_history(train(bundle, data, "run", STEP_SCHEDULER, epochs=5))
    assert [row["learning_rate"] for row in history] == pytest.approx([2e-3, 2e-3, 2e-4, 2e-4, 2e-5])


def test_stock_metrics_reach_history(bundle, data):
    row = read_history(train(bundle, data, overlay=TRAIN_DICE | VALIDATION_DICE, **CONVERGING_OPTIONS))[-1]
    assert row["train_dice"] > 0.4
    # The built-in liver score includes the tumour, and MONAI's does not.
    assert row["val_mean_dice"] == pytest.approx(row["val_score"], abs=0.1)


def test_additional_metrics_need_no_key_metric(bundle, data):
    overlay = {
        "train#postprocessing": TRAIN_DICE["train#postprocessing"],
        "train#additional_metrics": TRAIN_DICE["train#key_metric"],
    }
    assert "train_dice" in read_history(train(bundle, data, overlay=overlay))[0]


def test_stock_logging_handlers_write_without_changing_weights(bundle, data, baseline, caplog):
    caplog.set_level(logging.INFO, "hbformer_components")
    run = train(bundle, data, overlay=TENSORBOARD, epochs=2)
    assert have_equal_weights(run, baseline)
    assert set(EventAccumulator(str(run.root / "images")).Reload().Tags()["images"]) == {
        "input_0_HW_0",
        "input_1_HW_0",
        "output_HW_0",
    }
    step_losses = [event.value for event in EventAccumulator(str(run.root / "steps")).Reload().Scalars("step_loss")]
    assert np.mean(step_losses[:4]) == pytest.approx(read_history(run)[0]["loss"], rel=1e-5)
    assert caplog.text.count("step_loss") == len(step_losses) == 8


@pytest.mark.parametrize("seed", [0, 1])
def test_handler_order_has_no_effect(bundle, data, baseline, seed):
    handlers = bundle.read_config("train")["train"]["handlers"]
    overlay = {"train#handlers": random.Random(seed).sample(handlers, len(handlers)) if seed else handlers[::-1]}
    interrupt_training(bundle, data, "run", overlay, epochs=2)
    run = train(bundle, data, "run", overlay, epochs=2)
    assert [row["val_score"] for row in read_history(run)] == [row["val_score"] for row in read_history(baseline)]
    assert bundle.weights_path.read_bytes() == run.weights_path.read_bytes() == baseline.weights_path.read_bytes()
    assert json.loads((run.root / "result.json").read_text())["replaced_weights"]


def test_trainer_fires_iteration_events_with_outputs(bundle, data):
    events = [
        IterationEvents.FORWARD_COMPLETED,
        IterationEvents.LOSS_COMPLETED,
        IterationEvents.BACKWARD_COMPLETED,
        IterationEvents.MODEL_COMPLETED,
        Events.ITERATION_COMPLETED,
    ]
    fired = []
    with initialize_bundle(bundle, ["train"], {"dataset_dir": data}) as parser:
        trainer = parser.get_parsed_content("train#trainer")
        assert trainer.allows_cuda_graph
        for event in events:
            trainer.add_event_handler(event, lambda _, event=event: fired.append(event))
        assert not trainer.allows_cuda_graph
        trainer.run()
    assert fired == events * 4
    sample = trainer.state.output[0]
    assert [sample[key].shape for key in ("image", "label", "pred")] == [(3, 48, 48), (1, 48, 48), (3, 48, 48)]
    assert isinstance(sample["loss"], float)
    assert torch.equal(trainer.state.batch[0]["image"], sample["image"])


@pytest.mark.parametrize(
    ("overlay", "expected"), [(STEP_SCHEDULER, True), (BIAS_FIELD, True), (TRAIN_DICE, False), (DICE_FOCAL, False)]
)
def test_cuda_graph_is_allowed_only_without_step_outputs(bundle, data, tmp_path, overlay, expected):
    (tmp_path / "overlay.json").write_text(json.dumps(overlay))
    with initialize_bundle(bundle, ["train", tmp_path / "overlay.json"], {"dataset_dir": data}) as parser:
        assert parser.get_parsed_content("train#trainer").allows_cuda_graph == expected


@pytest.mark.parametrize(
    "transform",
    [
        {"_target_": "RandAffined", "keys": BOTH_KEYS, "prob": 1, "rotate_range": 1},
        {"_target_": "RandSpatialCropd", "keys": BOTH_KEYS, "roi_size": [16, 16]},
    ],
)
def test_interpolated_label_or_changed_size_is_rejected(bundle, data, transform):
    with pytest.raises(ConfigError, match="train#preprocessing"):
        train(bundle, data, overlay={"train#preprocessing": transform})
