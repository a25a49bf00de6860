"""`hbformer segment`: its files, and the rules for an output directory that is used again."""

import csv
import errno
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

from hbformer_components import writers
from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.inferers import InferencePipeline
from hbformer_components.writers import summaries
from hbformer_components.writers.manifest import read_manifest
from tests.dicom_files import write_series
from tests.phantoms import AFFINE, create_phantom, create_threshold_bundle, edit_config, load_nifti, save_nifti

IMAGE, MASK = create_phantom(9)
REPOSITORY_ROOT = Path(__file__).parents[2]
# These weights swap the liver and the tumour.
SWAPPED_INTENSITIES = (0.2, 0.5, 0.85)


@pytest.fixture
def bundle(tmp_path):
    return create_threshold_bundle(tmp_path / "bundle").root


@pytest.fixture
def scan_path(tmp_path):
    return save_nifti(tmp_path / "in/ct.nii", IMAGE)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def segment(hbformer, bundle, output):
    def run(*arguments, output=output, bundle=bundle):
        return hbformer("segment", *arguments, "--bundle", bundle, "--output", output)

    return run


@pytest.fixture
def predicted_scans(monkeypatch):
    """A list that gets an item for each call of the pipeline."""
    scans = []
    predict = InferencePipeline.__call__

    def record_and_predict(pipeline, scan, predictor):
        scans.append(scan)
        return predict(pipeline, scan, predictor)

    monkeypatch.setattr(InferencePipeline, "__call__", record_and_predict)
    return scans


def read_entries(directory):
    return json.loads((directory / "manifest.json").read_bytes())["scans"]


def read_statuses(directory):
    return {name: entry["status"] for name, entry in read_entries(directory).items()}


def read_column(path, column):
    """Return the value of `column` by scan."""
    return {row["scan"]: row[column] for row in csv.DictReader(path.read_text("utf-8").splitlines())}


def read_result_files(directory):
    """Return the content of each file in `directory` by name, except for the summaries."""
    paths = (path for path in directory.iterdir() if path.is_file())
    return {path.name: path.read_bytes() for path in paths if path.stem not in ("manifest", "measurements", "report")}


def swap_classes(bundle):
    torch.save({"intensities": torch.tensor(SWAPPED_INTENSITIES).view(1, -1, 1, 1)}, bundle / "models/model.pt")


def truncate(path):
    path.write_bytes(path.read_bytes()[:40])


def fail_with(error):
    def fail(*arguments, **options):
        raise error

    return fail


def test_nifti_and_dicom_give_equal_uint8_masks_on_the_input_grid(segment, tmp_path, output):
    save_nifti(tmp_path / "in/ct é.v2.NII.GZ", IMAGE)
    write_series(tmp_path / "in/series", IMAGE, AFFINE)
    assert segment(tmp_path / "in", "--formats", "nrrd", "dicom", "--probabilities")[0] == 0
    for name in ("ct é.v2", "series"):
        mask = nib.load(output / f"{name}_seg.nii.gz")
        assert mask.get_data_dtype() == np.uint8
        assert np.allclose(mask.affine, AFFINE)
        assert np.array_equal(mask.dataobj, MASK)
    assert load_nifti(output / "series_prob.nii.gz").shape == (*IMAGE.shape, 3)
    assert [path.name for path in output.glob("*.dcm")] == ["series_seg.dcm"]
    liver = json.loads((output / "series.json").read_text())["structures"][0]
    assert liver["volume_ml"] == pytest.approx(np.count_nonzero(MASK) * 0.012)
    entry = read_entries(output)["series"]
    assert entry["sha256"] == {name: compute_file_digest(output / name) for name in entry["outputs"]}


def test_failed_scans_are_reported_without_absolute_paths(segment, tmp_path, output):
    inputs = tmp_path / "Jane Doe"
    for name in ("p1/ct", "p2/ct"):
        save_nifti(inputs / f"{name}.nii", IMAGE)
    save_nifti(inputs / "mri.nii", np.abs(IMAGE))
    save_nifti(inputs / "series.nii", np.stack([IMAGE] * 2, -1))
    write_series(inputs / "p3/pet", IMAGE, AFFINE, Modality="PT")
    (inputs / "=<script>.nii.gz").write_bytes(b"not a scan")
    status, log = segment(inputs)
    assert status == 1
    assert all(text in log for text in ("mri.nii: ", "series.nii: ", "3 of 5"))
    assert "Traceback" not in log
    assert sorted(path.name for path in output.glob("*.nii.gz")) == ["p1_ct_seg.nii.gz", "p2_ct_seg.nii.gz"]
    report = (output / "report.html").read_text("utf-8")
    assert all(text in report for text in ("Failed (3)", "Skipped (1)", "mri.nii"))
    recorded_text = report + str([entry["error"] for entry in read_entries(output).values()])
    assert not any(text in recorded_text for text in (tmp_path.name, "Jane"))
    assert "=<script>" not in report


def test_unexpected_error_is_recorded_without_its_text(segment, scan_path, output, monkeypatch):
    monkeypatch.setattr(writers.SegNrrdWriter, "write", fail_with(ValueError("invalid date 1950-31-12")))
    assert segment(scan_path, "--formats", "nrrd")[0] == 1
    assert "ValueError" in read_entries(output)["ct"]["error"]
    assert not any(b"1950-31" in path.read_bytes() for path in output.rglob("*") if path.is_file())


def test_rerun_computes_only_unfinished_scans(segment, tmp_path, predicted_scans):
    output = tmp_path / "in/out"
    for name in "ab":
        save_nifti(tmp_path / f"in/{name}.nii", IMAGE)

    def count_predictions(*options):
        predicted_scans.clear()
        assert segment(tmp_path / "in", *options, output=output)[0] == 0
        assert read_statuses(output) == {"a": "done", "b": "done"}
        return len(predicted_scans)

    assert [count_predictions(), count_predictions()] == [2, 0]
    (tmp_path / "in/a.nii").touch()
    assert [count_predictions(), count_predictions()] == [1, 0]
    (output / "b_seg.nii.gz").unlink()
    assert count_predictions() == 1
    assert np.array_equal(load_nifti(output / "b_seg.nii.gz"), MASK)
    shutil.rmtree(output / ".hbformer")
    assert [count_predictions(), count_predictions("--overwrite")] == [0, 2]


def test_manifest_is_written_once_per_command(segment, tmp_path, monkeypatch):
    for name in "abc":
        save_nifti(tmp_path / f"in/{name}.nii", IMAGE)
    target_paths = []
    replace = Path.replace

    def record_and_replace(path, target):
        target_paths.append(target)
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", record_and_replace)
    assert segment(tmp_path / "in")[0] == 0
    assert target_paths.count(tmp_path / "out/manifest.json") == 1


def test_two_bundles_share_a_directory(segment, scan_path, tmp_path, output):
    other = create_threshold_bundle(tmp_path / "other", intensities=SWAPPED_INTENSITIES)
    for name in ("train", "inference"):
        edit_config(other, name, labels={"_target_": "hbformer_components.labels.Labels", "names": ["cyst", "kidney"]})
    assert segment(scan_path)[0] == 0
    first_files = read_result_files(output)
    assert segment(scan_path, bundle=other.root)[0] == 0
    assert read_result_files(output).items() > first_files.items()
    assert np.array_equal(load_nifti(output / "ct_other_seg.nii.gz"), np.array([0, 2, 1])[MASK])
    assert read_column(output / "measurements.csv", "bundle") == {"ct": "bundle", "ct_other": "other"}
    first_section, second_section = (output / "report.html").read_text("utf-8").split('class="card scan"')[1:]
    assert "liver" in first_section and "kidney" not in first_section
    assert "kidney" in second_section and "liver" not in second_section


def test_failed_rerun_deletes_nothing(segment, scan_path, output):
    segment(scan_path, "--formats", "nrrd", "--probabilities")
    files = read_result_files(output)
    assert segment(scan_path)[0] == 0
    scan_path.write_bytes(b"damaged")
    assert segment(scan_path, "--overwrite")[0] == 1
    assert read_result_files(output) == files
    assert read_statuses(output) == {"ct": "done", "ct_bundle": "failed"}
    save_nifti(scan_path, IMAGE)
    assert segment(scan_path)[0] == 0
    assert read_statuses(output) == {"ct": "done"}


def test_failure_of_another_bundle_yields_the_plain_name(segment, scan_path, tmp_path, output, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(InferencePipeline, "__call__", fail_with(MemoryError()))
        assert segment(scan_path, bundle=create_threshold_bundle(tmp_path / "other").root)[0] == 1
    assert segment(scan_path)[0] == 0
    assert read_statuses(output) == {"ct": "done", "ct_other": "failed"}


@pytest.mark.parametrize("changed", ["weights", "input"])
def test_irreproducible_result_is_replaced_only_with_overwrite(segment, bundle, scan_path, output, changed):
    segment(scan_path, "--formats", "nrrd")
    first_files = read_result_files(output)
    if changed == "weights":
        swap_classes(bundle)
    else:
        save_nifti(scan_path, IMAGE[::-1])
    replaced = shutil.copytree(output, output.with_name("replaced"))
    assert segment(scan_path)[0] == 0
    assert read_result_files(output).items() > first_files.items()
    new_mask = load_nifti(output / "ct_bundle_seg.nii.gz")
    assert not np.array_equal(new_mask, MASK)

    assert segment(scan_path, "--overwrite", output=replaced)[0] == 0
    assert set(read_result_files(replaced)) == {"ct_seg.nii.gz", "ct.json", "ct_preview.png"}
    assert np.array_equal(load_nifti(replaced / "ct_seg.nii.gz"), new_mask)


def test_edited_mask_is_kept_and_flagged(segment, scan_path, output):
    segment(scan_path)
    assert read_column(output / "measurements.csv", "mask_edited") == {"ct": "False"}
    mask_path = save_nifti(output / "ct_seg.nii.gz", 0 * MASK)
    status, log = segment(scan_path, "--formats", "nrrd")
    assert status == 0
    assert "ct_seg.nii.gz" in log
    assert not load_nifti(mask_path).any()
    assert (output / "ct_seg.seg.nrrd").exists()
    assert read_column(output / "measurements.csv", "mask_edited") == {"ct": "True"}
    assert "ct_seg.nii.gz was edited" in (output / "report.html").read_text("utf-8")
    segment(scan_path, "--overwrite")
    assert np.array_equal(load_nifti(mask_path), MASK)


def test_user_files_are_kept(segment, scan_path, output):
    output.mkdir()
    names = ["ct_seg.nii.gz", "ct_2_seg.seg.nrrd", "manifest.json", "measurements.csv", "report.html"]
    for name in names:
        (output / name).write_text("{}")
    status, log = segment(scan_path)
    assert status == 0
    assert "report_hbformer.html" in log
    assert read_column(output / "measurements_hbformer.csv", "bundle") == {"ct_2": "bundle"}
    assert segment(scan_path, "--formats", "nrrd")[0] == 1
    assert all((output / name).read_text() == "{}" for name in names)


def test_summaries_cover_earlier_commands(segment, tmp_path, output, monkeypatch):
    monkeypatch.setattr(summaries, "MAX_DETAILED_RESULTS", 2)
    for name in ("p1/ct", "p2/ct", "p3/manifest"):
        segment(save_nifti(tmp_path / f"{name}.nii", IMAGE))
    assert list(read_column(output / "measurements.csv", "bundle")) == ["ct", "ct_2", "manifest_2"]
    report = (output / "report.html").read_text("utf-8")
    assert "Scans (3)" in report
    assert report.count('class="viewer"') == 2
    for path in output.glob("ct_2*"):
        path.unlink()
    segment(tmp_path / "p1/ct.nii")
    assert read_statuses(output) == {"ct": "done", "manifest_2": "done"}


def test_each_series_of_a_zip_has_its_own_traceable_result(segment, tmp_path, output):
    for patient, phases in {"p1": ["arterial"], "p2": ["arterial", "venous"]}.items():
        for phase in phases:
            write_series(tmp_path / "files" / patient / "export", IMAGE, AFFINE, prefix=phase, SeriesNumber=3)
        archive = shutil.make_archive(tmp_path / patient / "study", "zip", tmp_path / "files" / patient)
        assert segment(archive)[0] == 0
    entries = read_entries(output).values()
    assert len(list(output.glob("*_seg.nii.gz"))) == len(read_column(output / "measurements.csv", "bundle")) == 3
    origins = {(Path(entry["input"]).parent.name, "venous" in entry["source"]["members"][0]) for entry in entries}
    assert origins == {("p1", False), ("p2", False), ("p2", True)}
    assert all(len(entry["source"]["members"]) == IMAGE.shape[2] for entry in entries)


def test_failed_writer_does_not_affect_the_others(segment, scan_path, output, monkeypatch):
    def write_half(writer, result):
        result.get_path("_seg.seg.nrrd").write_bytes(b"half")
        raise ValueError

    with monkeypatch.context() as patch:
        patch.setattr(writers.SegNrrdWriter, "write", write_half)
        assert segment(scan_path, "--formats", "nrrd")[0] == 1
    assert set(read_result_files(output)) == {"ct_seg.nii.gz", "ct.json", "ct_preview.png"}
    assert read_statuses(output) == {"ct": "failed"}
    assert segment(scan_path, "--formats", "nrrd")[0] == 0
    assert read_statuses(output) == {"ct": "done"}
    assert (output / "ct_seg.seg.nrrd").exists()


@pytest.mark.parametrize(
    ("error", "expected_status", "cause"),
    [(OSError(errno.ENOSPC, "No space left"), 1, "No space left"), (KeyboardInterrupt("SIGTERM"), 130, "SIGTERM")],
)
def test_full_disk_or_interrupt_gives_one_line_and_no_partial_file(
    segment, scan_path, output, monkeypatch, predicted_scans, error, expected_status, cause
):
    def write_half(voxels, scan, path, slope):
        path.write_bytes(b"half")
        raise error

    shutil.copy(scan_path, scan_path.with_name("second.nii"))
    with monkeypatch.context() as patch:
        patch.setattr("hbformer_components.io.writing.write_nifti", write_half)
        status, log = segment(scan_path.parent)
    assert (status, len(log.splitlines()), len(predicted_scans)) == (expected_status, 1, 1)
    assert cause in log
    assert not list(output.rglob("*seg*"))
    assert segment(scan_path.parent)[0] == 0
    assert read_statuses(output) == {"ct": "done", "second": "done"}


@pytest.mark.parametrize("problem", ["file", "read-only"])
def test_unwritable_output_fails_before_inference(segment, scan_path, output, monkeypatch, predicted_scans, problem):
    if problem == "file":
        output.touch()
    else:
        # Permissions do not apply to the root user.
        monkeypatch.setattr("tempfile.TemporaryFile", fail_with(OSError(errno.EROFS, "Read-only file system")))
    status, log = segment(scan_path)
    assert (status, len(log.splitlines()), predicted_scans) == (1, 1, [])
    assert str(output) in log


@pytest.mark.parametrize("name", ["manifest.json", "ct.json", ".views/ct.json", ".hbformer/journal.jsonl"])
def test_truncated_file_is_rebuilt(segment, scan_path, output, name):
    segment(scan_path)
    names = ["manifest.json", "measurements.csv", "report.html", "ct.json", ".views/ct.json"]
    expected = [(output / name).read_bytes() for name in names]
    truncate(output / name)
    assert segment(scan_path)[0] == 0
    assert [(output / name).read_bytes() for name in names] == expected


@pytest.mark.parametrize("content", ['{"format": 1, "scans": {"ct": {"inp', '{"format": 3, "scans": {}}'])
def test_unreadable_manifest_without_journal_is_refused(segment, scan_path, output, content):
    output.mkdir()
    (output / "manifest.json").write_text(content)
    status, log = segment(scan_path)
    assert (status, len(log.splitlines())) == (1, 1)
    assert "manifest.json" in log
    assert (output / "manifest.json").read_text() == content


def test_format_1_directory_opens_whole(segment, scan_path, format1_root):
    output = format1_root / "segmentations"
    save_nifti(output / "volume-1_seg.nii.gz", 0 * MASK)
    stored_files = read_result_files(output)
    stored_entries = read_entries(output)
    stored_table = (output / "measurements.csv").read_bytes()
    assert segment(scan_path, output=output)[0] == 0
    assert all(read_entries(output)[name].items() >= entry.items() for name, entry in stored_entries.items())
    assert read_column(output / "measurements.csv", "mask_edited") == {"ct": "False", "volume-0": "", "volume-1": ""}
    assert (output / "report.html").read_text("utf-8").count('class="viewer"') == 3
    assert (output / "measurements_previous.csv").read_bytes() == stored_table

    scans = [format1_root / f"volumes/volume-{index}.nii" for index in range(2)]
    assert segment(*scans, "--precision", "fp32", output=output, bundle=format1_root / "volume_finished")[0] == 0
    assert set(read_entries(output)) == {"ct", "volume-0", "volume-1", "volume-1_volume_finished"}
    assert read_result_files(output).items() > stored_files.items()


def test_ensemble_averages_its_members(segment, scan_path, tmp_path, output):
    member = create_threshold_bundle(tmp_path / "member", intensities=SWAPPED_INTENSITIES).root
    segment(scan_path)
    segment(scan_path, "--ensemble", member, shutil.copytree(member, tmp_path / "copy"))
    assert np.array_equal(load_nifti(output / "ct_bundle_seg.nii.gz"), np.array([0, 2, 1])[MASK])


@pytest.mark.slow
def test_concurrent_jobs_with_one_killed_end_with_every_mask(bundle, tmp_path, output):
    names = [f"ct{index:03}" for index in range(120)]
    for name in names:
        save_nifti(tmp_path / f"in/{name}.nii", IMAGE)
    # The killed job has all scans. The others have overlapping parts, so some scans are left to the rerun.
    command = [sys.executable, "-m", "hbformer_components", "segment", "--bundle", bundle, "--output", output]
    scan_paths = sorted((tmp_path / "in").iterdir())
    job_inputs = [scan_paths[::-1], scan_paths[:60], scan_paths[:60], scan_paths[30:90]]
    jobs = [subprocess.Popen([*command, *paths], cwd=REPOSITORY_ROOT) for paths in job_inputs]
    killed_job, *other_jobs = jobs
    try:
        while not (output / "ct115_seg.nii.gz").exists():
            assert killed_job.poll() is None
            time.sleep(0.01)
        killed_job.kill()
        assert [job.wait(600) for job in other_jobs] == [0, 0, 0]
    finally:
        for job in jobs:
            job.kill()
            job.wait()
    assert all((output / f"{name}_seg.nii.gz").exists() for name in names[:90])
    assert len(read_manifest(output)) < len(names)

    subprocess.run([*command, tmp_path / "in"], cwd=REPOSITORY_ROOT, check=True)
    assert read_statuses(output) == dict.fromkeys(names, "done")
    assert sorted(read_column(output / "measurements.csv", "bundle")) == names
    assert all(np.array_equal(load_nifti(output / f"{name}_seg.nii.gz"), MASK) for name in names)
    assert not list((output / ".hbformer/jobs").iterdir())


class CodeOnUnpickling:
    def __reduce__(self):
        return print, ("code ran",)


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        truncate,
        lambda path: torch.save({"x": CodeOnUnpickling()}, path),
        lambda path: torch.save({"model": torch.load(path)}, path),
        lambda path: torch.save({"other": torch.zeros(1)}, path),
    ],
)
def test_invalid_weights_give_one_error_and_no_mask(segment, bundle, scan_path, output, damage):
    damage(bundle / "models/model.pt")
    status, log = segment(scan_path)
    assert (status, len(log.splitlines())) == (1, 1)
    assert not output.exists()


@pytest.mark.slow
def test_process_exits_with_the_status_and_message_of_the_command(tmp_path):
    command = [sys.executable, "-m", "hbformer_components", "segment", "nowhere", "--bundle", "lits", "--output", "out"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith(f"Error: {tmp_path / 'nowhere'}: ")


def test_help_does_not_import_torch():
    code = "import sys, hbformer_components.cli, hbformer_components.writers; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("run_id", [["inference"], []])
def test_monai_bundle_run_gives_the_same_mask_from_any_directory(bundle, scan_path, output, monkeypatch, run_id):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
    monkeypatch.chdir(scan_path.parent)
    command = [sys.executable, "-m", "monai.bundle", "run", *run_id]
    command += ["--config_file", "../bundle/configs/inference.json"]
    subprocess.run([*command, "--dataset_dir", ".", "--output_dir", "../out"], check=True)
    assert np.array_equal(load_nifti(output / "ct_seg.nii.gz"), MASK)

    process = subprocess.run([*command, "--dataset_dir", "nowhere"], capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith("Error: nowhere: ")
    assert "Traceback" not in process.stderr
