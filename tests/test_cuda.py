import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hbformer_components import HBFormer, prepare_for_inference, segment
from hbformer_components.backends import autocast
from hbformer_components.bundle import Bundle
from hbformer_components.bundle.running import run_bundle
from hbformer_components.engines.gradient_step import GradientStep
from hbformer_components.labels import Labels
from hbformer_components.losses import SegmentationLoss
from hbformer_components.transforms import SliceAugmentation
from tests import tissue
from tests.overlays import BIAS_FIELD, DICE_FOCAL, STEP_SCHEDULER, TENSORBOARD, TRAIN_DICE
from tests.phantoms import create_tiny_bundle, load_nifti, write_dataset
from tests.training import create_quick_bundle, read_history, train

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture
def captured_graphs(monkeypatch):
    """The CUDA graphs that training captures during the test."""
    graphs = []
    capture_graph = GradientStep._capture_graph

    def record_graph(step, batch):
        graphs.append(capture_graph(step, batch))
        return graphs[-1]

    monkeypatch.setattr(GradientStep, "_capture_graph", record_graph)
    return graphs


def compute_flat_gradient(loss, network):
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, network.parameters())])


@pytest.mark.parametrize("size", ["small", "paper"])
@pytest.mark.parametrize("shape", [(96, 128), (75, 41)])
def test_outputs_and_gradients_match_cpu(size, shape):
    network = HBFormer(3, 4, size).eval()
    inputs = torch.rand(2, 3, *shape)
    target = torch.randint(4, (2, *shape))
    expected = network(inputs)
    expected_gradient = compute_flat_gradient(F.cross_entropy(expected, target), network)
    assert (prepare_for_inference(network, "cuda")(inputs).cpu() - expected).norm() < 0.02 * expected.norm()

    with autocast("cuda"):
        loss = F.cross_entropy(network.cuda()(inputs.cuda()), target.cuda())
    assert F.cosine_similarity(expected_gradient, compute_flat_gradient(loss, network).cpu(), 0) > 0.99


def test_step_does_not_synchronize_with_device():
    network = HBFormer(3, 3).cuda()
    augment = SliceAugmentation(Labels(["left", "right"]), 64, rotation_degrees=20, flip_left_right=True)
    batch = {"image": torch.rand(2, 3, 96, 96).pin_memory(), "label": torch.ones(2, 1, 192, 192).byte().pin_memory()}
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            inputs, target = augment(batch, "cuda")
            with autocast("cuda"):
                logits = network(inputs)
            SegmentationLoss()(logits, target).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def accumulate_gradient(capture):
    torch.manual_seed(0)
    network = HBFormer(1, 3).cuda().eval()
    step = GradientStep(network, lambda inputs, target: SegmentationLoss()(network(inputs), target), capture)
    for index in range(3):
        if index == 1:
            step.clear()
        step(torch.rand(2, 1, 64, 64).cuda(), torch.randint(3, (2, 1, 64, 64)).cuda(), weight=0.5)
    return torch.cat([parameter.grad.flatten() for parameter in network.parameters()])


def test_graph_gives_eager_gradients_for_new_batches():
    expected = accumulate_gradient(capture=False)
    assert (accumulate_gradient(capture=True) - expected).norm() < 0.01 * expected.norm()


def test_training_with_graph_learns_and_mask_matches_cpu(tmp_path, captured_graphs):
    bundle = create_tiny_bundle(tmp_path / "bundle")
    data = write_dataset(tmp_path / "data")
    run = train(bundle, data, epochs=20, val_interval=10)
    assert len(captured_graphs) == 1
    first_score, second_score = (row["val_score"] for row in read_history(run)[9::10])
    assert first_score != second_score
    assert json.loads((run.root / "result.json").read_text())["best"]["val_score"] > 0.8
    masks = []
    for device in ("cuda", "cpu"):
        segment(data / "volume-0.nii", bundle.root, tmp_path / device, device=device)
        masks.append(load_nifti(tmp_path / device / "volume-0_seg.nii.gz"))
    assert np.mean(masks[0] == masks[1]) > 0.998


@pytest.mark.parametrize(
    ("overlay", "expected_graph_count"),
    [(BIAS_FIELD, 1), (STEP_SCHEDULER, 1), (DICE_FOCAL, 0), (TRAIN_DICE, 0), (TENSORBOARD, 0)],
)
def test_extension_trains_with_or_without_graph(tmp_path, captured_graphs, overlay, expected_graph_count):
    bundle = create_quick_bundle(tmp_path / "bundle")
    history = read_history(train(bundle, write_dataset(tmp_path / "data"), overlay=overlay, epochs=3))
    assert history[-1]["loss"] < history[0]["loss"]
    assert len(captured_graphs) == expected_graph_count


def test_histology_bundle_trains_with_graph(tmp_path, captured_graphs):
    options = {"pretrained": None, "replace_weights": False, "epochs": 2, "batch_size": 4}
    sizes = {"tiling#tile_size": 64, "tiling#input_size": 64}
    data = tissue.write_dataset(tmp_path / "data")
    run_bundle(Bundle.find("ebhi"), ["train"], dataset_dir=data, output_dir=tmp_path / "run", **options, **sizes)
    assert len(captured_graphs) == 1
    assert np.isfinite(read_history(Bundle(tmp_path / "run"))[-1]["loss"])
