import datetime

import torch

from hbformer_components import workflow
from hbformer_components.bundle.running import run_bundle
from tests.phantoms import create_threshold_bundle, write_dataset


def test_process_group_outlasts_filling_the_cache(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend, **options: calls.append(options))
    workflow.initialize_process_group("cpu")
    assert calls[0]["timeout"] >= datetime.timedelta(hours=12)


def test_training_needs_no_foreach_kernels(tmp_path, monkeypatch):
    # As on Apple's MPS, `foreach=True` now raises.
    for name in ("_has_foreach_support", "_device_has_foreach_support"):
        monkeypatch.setattr(torch.nn.utils.clip_grad, name, lambda *_: False)
    bundle = create_threshold_bundle(tmp_path / "bundle")
    run_bundle(bundle, ["train"], dataset_dir=write_dataset(tmp_path / "data", 2), output_dir=tmp_path / "run")
    assert (tmp_path / "run/result.json").is_file()
