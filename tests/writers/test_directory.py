"""The shared output directory and its journal."""

import pytest

from hbformer_components.errors import OutputError, StoredFileError
from hbformer_components.writers.directory import OutputDirectory, find_published_file, publish_outputs
from hbformer_components.writers.journal import Journal


def publish(directory, contents, group="scores", overwrite=False):
    with publish_outputs(directory, group, overwrite) as staging_directory:
        for name, text in contents.items():
            (staging_directory / name).write_text(text)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and ".hbformer" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def test_superseded_files_are_archived_as_a_set(tmp_path):
    for _ in range(2):
        publish(tmp_path, {"a.csv": "1", "b.csv": "1"})
    publish(tmp_path, {"a.csv": "2"})
    assert read_files(tmp_path) == {"a.csv": "2", "previous/1/a.csv": "1", "previous/1/b.csv": "1"}


def test_edited_file_is_replaced_only_with_overwrite(tmp_path):
    publish(tmp_path, {"a.csv": "1"})
    (tmp_path / "a.csv").write_text("edited")
    publish(tmp_path, {"a.csv": "1"})
    assert read_files(tmp_path) == {"a.csv": "edited", "a_hbformer.csv": "1"}
    assert find_published_file(tmp_path, "scores", "a.csv") == tmp_path / "a_hbformer.csv"
    publish(tmp_path, {"a.csv": "2"}, overwrite=True)
    assert read_files(tmp_path) == {"a.csv": "2"}


def test_file_of_another_group_is_kept(tmp_path):
    publish(tmp_path, {"report.html": "scores"})
    publish(tmp_path, {"report.html": "masks"}, group="summaries")
    assert read_files(tmp_path) == {"report.html": "scores", "report_hbformer.html": "masks"}


def test_failed_block_publishes_nothing(tmp_path):
    with pytest.raises(OutputError):
        publish(tmp_path, {"a.csv": "1", "missing/b.csv": "1"})
    assert read_files(tmp_path) == {}


def test_only_files_of_dead_jobs_are_removed(tmp_path):
    with OutputDirectory(tmp_path) as running, running.stage() as staging_directory:
        dead_directory = staging_directory.with_name("dead")
        dead_directory.mkdir()
        dead_directory.with_suffix(".lock").touch()
        with OutputDirectory(tmp_path):
            assert staging_directory.exists()
            assert not list(staging_directory.parent.glob("dead*"))


def test_journal_only_appends_and_survives_a_truncated_line(tmp_path):
    path = tmp_path / "journal.jsonl"
    Journal(path).append(scans={"a": 1, "b": 1})
    Journal(path).append(scans={"lost": 1})
    truncated_content = path.read_bytes()[:-5]
    path.write_bytes(truncated_content)
    journal = Journal(path)
    journal.append(scans={"a": None, "c": 2})
    assert journal.sections["scans"] == {"b": 1, "c": 2}
    assert path.read_bytes().startswith(truncated_content)


def test_newer_journal_is_refused(tmp_path):
    (tmp_path / "journal.jsonl").write_text('{"format": 2}')
    with pytest.raises(StoredFileError):
        Journal(tmp_path / "journal.jsonl").refresh()
