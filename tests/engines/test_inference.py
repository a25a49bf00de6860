"""`InferenceEvaluator` with a user's writers, handlers and dataset."""

import threading
import weakref

import numpy as np
import pytest
from ignite.engine import Events
from monai.engines.utils import IterationEvents

from hbformer_components.bundle.running import initialize_bundle, run_bundle
from hbformer_components.errors import BatchError, ConfigError
from hbformer_components.inferers import InferencePipeline
from hbformer_components.writers import Writer
from tests.phantoms import create_phantom, create_threshold_bundle, edit_config, load_nifti, save_nifti

IMAGE, MASK = create_phantom()


class VoxelCountWriter(Writer):
    def write(self, result):
        result.get_path("_count.txt").write_text(str(np.count_nonzero(result.prediction.mask)))


@pytest.fixture
def bundle(tmp_path):
    return create_threshold_bundle(tmp_path / "bundle")


@pytest.fixture
def options(tmp_path):
    for name in "ab":
        save_nifti(tmp_path / f"in/{name}.nii", IMAGE)
    return {"dataset_dir": tmp_path / "in", "output_dir": tmp_path / "out", "report": False}


def create_evaluator(bundle, options):
    with initialize_bundle(bundle, ["inference"], options) as parser:
        return parser.get_parsed_content("evaluator")


def test_added_writer_runs_on_finished_scans(bundle, options, tmp_path):
    run_bundle(bundle, ["inference"], **options)
    writers = [*bundle.read_config("inference")["writers"], {"_target_": f"{__name__}.VoxelCountWriter"}]
    edit_config(bundle, "inference", writers=writers)
    run_bundle(bundle, ["inference"], **options)
    assert (tmp_path / "out/a_count.txt").read_text() == str(np.count_nonzero(MASK))


def test_unknown_format_is_rejected(bundle, options):
    with pytest.raises(ConfigError, match="formats"):
        run_bundle(bundle, ["inference"], formats=["stl"], **options)


def test_dataset_data_can_be_overridden(bundle, options, tmp_path):
    data = [{"image": str(tmp_path / "in/b.nii")}]
    run_bundle(bundle, ["inference"], output_dir=options["output_dir"], **{"dataset#data": data})
    assert [path.name for path in (tmp_path / "out").glob("*.nii.gz")] == ["b_seg.nii.gz"]


def test_events_fire_for_predicted_scans_only(bundle, options, tmp_path):
    (tmp_path / "in/c.nii").write_bytes(b"damaged")
    evaluator = create_evaluator(bundle, options)
    events = []

    @evaluator.on(IterationEvents.FORWARD_COMPLETED | IterationEvents.MODEL_COMPLETED | Events.ITERATION_COMPLETED)
    def check_state(engine):
        assert np.array_equal(engine.state.batch[0]["image"][0], IMAGE)
        assert np.array_equal(engine.state.output[0]["pred"][0], MASK)
        events.append(engine.state.result_name)

    for _ in range(2):
        with pytest.raises(BatchError):
            evaluator.run()
        assert events == list("aaabbb")


def test_stock_handlers_accept_finished_and_failed_scans(bundle, options, tmp_path):
    pytest.importorskip("tensorboard")
    image_handler = {
        "_target_": "TensorBoardImageHandler",
        "log_dir": str(tmp_path / "log"),
        "batch_transform": "$lambda batch: ([batch[0]['image']], [batch[0]['pred']])",
        "output_transform": "$monai.handlers.from_engine(['pred'])",
    }
    edit_config(bundle, "inference", handlers=[{"_target_": "StatsHandler"}, image_handler])
    run_bundle(bundle, ["inference"], **options)
    assert sum(path.stat().st_size for path in (tmp_path / "log").iterdir()) > 1000
    (tmp_path / "in/c.nii").write_bytes(b"damaged")
    with pytest.raises(BatchError):
        run_bundle(bundle, ["inference"], **options)


def test_previous_scan_is_released_before_the_next_prediction(bundle, options, monkeypatch):
    references = []
    live_counts = []
    predict = InferencePipeline.__call__

    def count_and_predict(pipeline, scan, predictor):
        live_counts.append(sum(reference() is not None for reference in references))
        prediction = predict(pipeline, scan, predictor)
        references.extend(map(weakref.ref, (scan.voxels, prediction.mask)))
        return prediction

    monkeypatch.setattr(InferencePipeline, "__call__", count_and_predict)
    run_bundle(bundle, ["inference"], **options)
    assert live_counts == [0, 0]


def test_job_waits_for_scans_that_another_job_claimed(bundle, options, tmp_path, monkeypatch):
    first, second = (create_evaluator(bundle, options) for _ in range(2))
    second_names = []
    second.add_event_handler(Events.ITERATION_COMPLETED, lambda: second_names.append(second.state.result_name))
    is_waiting = threading.Event()
    monkeypatch.setattr("hbformer_components.engines.inference.time.sleep", lambda seconds: is_waiting.set())
    thread = threading.Thread(target=second.run)

    @first.on(Events.ITERATION_COMPLETED)
    def interrupt_with_claim_on_b():
        thread.start()
        assert is_waiting.wait(60)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        first.run()
    thread.join()
    assert second_names == ["b"]
    assert np.array_equal(load_nifti(tmp_path / "out/b_seg.nii.gz"), MASK)
