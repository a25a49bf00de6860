import pickle
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from hbformer_components.errors import InputError
from hbformer_components.io import find_scans, limits, read_scan
from tests.dicom_files import AXIAL, create_random_ct, write_series, zip_directory

CT = create_random_ct()


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("content")


def find_names(*inputs, exclude=None):
    return [source.name for source in find_scans(inputs, exclude).sources]


@pytest.mark.parametrize(
    "expected",
    [
        {"CT.NII.GZ": "CT", "crâne v1.2.nrrd": "crâne v1.2"},
        {"p1/ct.nii.gz": "p1_ct", "p2/ct.nii.gz": "p2_ct", "p2/mr.nii": "mr"},
        {"p1/raw/ct.nii": "p1_ct", "p2/raw/ct.nii": "p2_ct"},
        {"a/1/ct.nii": "a_1_ct", "a/2/ct.nii": "a_2_ct", "b/1/ct.nii": "b_1_ct"},
        {"p1/CT.nii": "p1_CT", "p2/ct.nii": "p2_ct"},
        {"ct.nii": "ct", "ct.nrrd": "ct_2"},
        {"p1/ct.nii": "p1_ct_2", "p1_ct.nii": "p1_ct", "p2/ct.nii": "p2_ct"},
        {"<script>a:b.png": "_script_a_b", "x" * 240 + ".png": "x" * 180},
    ],
)
def test_names_are_unique_and_sanitized(tmp_path, expected):
    create_files(tmp_path, *expected)
    assert {
        str(source.path.relative_to(tmp_path)): source.name for source in find_scans([tmp_path]).sources
    } == expected


def test_output_name_never_collides_with_input(tmp_path):
    create_files(tmp_path, "ct.nii.gz", "ct_seg.nii.gz")
    assert find_names(tmp_path / "ct.nii.gz", tmp_path / "ct_seg.nii.gz") == ["ct_2", "ct_seg"]


def test_series_are_named_after_directory_zip_or_file(tmp_path, monkeypatch):
    paths = write_series(tmp_path / "in/1.2.840.1", CT)
    write_series(tmp_path / "in/1.2.840.2", CT)
    zip_directory(tmp_path / "in", tmp_path / "two.zip")
    zip_directory(tmp_path / "in/1.2.840.1", tmp_path / "one.ZIP")

    assert find_names(tmp_path / "in") == ["1.2.840.1", "1.2.840.2"]
    assert find_names(tmp_path / "one.ZIP") == ["one"]
    assert find_names(tmp_path / "two.zip") == ["1.2.840.1_two_2", "1.2.840.2_two_2"]
    assert find_names(paths[0]) == [paths[0].stem]
    assert find_names(*paths) == ["1.2.840.1"]
    monkeypatch.chdir(paths[0].parent)
    assert find_names(Path()) == ["1.2.840.1"]


def test_source_lists_files_and_is_picklable(tmp_path):
    paths = write_series(tmp_path / "ct", CT)
    archive = zip_directory(tmp_path / "ct", tmp_path / "ct.zip")
    directory, zipped = pickle.loads(pickle.dumps(find_scans([tmp_path]).sources))
    assert (directory.files, zipped.files) == (tuple(paths), (archive,))
    np.testing.assert_array_equal(read_scan(zipped).voxels, read_scan(directory).voxels)


def test_unrelated_files_and_outputs_are_ignored(tmp_path):
    create_files(
        tmp_path, "ct.nii.gz", ".DS_Store", "._ct.nii.gz", "Thumbs.db", ".git/a.png", "__MACOSX/a.png", "notes.txt"
    )
    create_files(
        tmp_path, "ct.json", "ct_seg.nii.gz", "ct_seg.seg.nrrd", "ct_seg.dcm", "ct_prob.nii.gz", "ct_preview.png"
    )
    assert find_names(tmp_path) == ["ct"]


def test_output_directory_is_excluded_only_strictly_inside_input(tmp_path):
    create_files(tmp_path, "in/ct.nii", "in/out/plot.png")
    assert find_names(tmp_path / "in", exclude=tmp_path / "in/out") == ["ct"]
    assert find_names(tmp_path / "in", exclude=tmp_path / "in") == ["ct", "plot"]
    assert find_names(tmp_path / "in", exclude=tmp_path) == ["ct", "plot"]


def test_symbolic_links_are_followed_without_duplicates(tmp_path):
    create_files(tmp_path, "in/a.nii", "elsewhere/b.nii")
    (tmp_path / "in/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    assert find_names(tmp_path / "in", tmp_path / "in/../in/a.nii") == ["a", "b"]


def test_missing_input_is_an_error(tmp_path):
    with pytest.raises(InputError, match="nowhere"):
        find_scans([tmp_path / "nowhere"])


def test_damaged_files_fail_independently_with_file_name(tmp_path):
    damaged_names = ["a.nii.gz", "b.zip", "c.dcm", "d.png", "e.mha", "f.txt"]
    create_files(tmp_path, *damaged_names)
    (tmp_path / "g.nii").symlink_to(tmp_path / "gone")
    nib.save(nib.Nifti1Image(CT, AXIAL), tmp_path / "good.nii.gz")

    *failing, good = find_scans([tmp_path, tmp_path / "f.txt"]).sources

    np.testing.assert_array_equal(read_scan(good).voxels[0], CT)
    for source, name in zip(failing, [*damaged_names, "g.nii"], strict=True):
        with pytest.raises(InputError, match=rf"^\S+/{name}: [^\n]+\Z"):
            read_scan(source)


def test_zip_without_scans_fails_only_if_explicit(tmp_path):
    create_files(tmp_path, "papers/notes.txt")
    archive = zip_directory(tmp_path / "papers", tmp_path / "papers.zip")
    assert [skipped.path for skipped in find_scans([tmp_path]).skipped] == [archive]
    with pytest.raises(InputError, match="papers.zip"):
        read_scan(archive)


def test_zip_members_with_outside_paths_are_read_without_extraction(tmp_path):
    paths = write_series(tmp_path / "ct", CT)
    (tmp_path / "in").mkdir()
    with zipfile.ZipFile(tmp_path / "in/ct.zip", "w") as archive:
        for index, path in enumerate(paths):
            archive.writestr(f"{tmp_path if index % 2 else '..'}/{path.name}", path.read_bytes())
    before = set(tmp_path.rglob("*"))
    np.testing.assert_array_equal(read_scan(tmp_path / "in/ct.zip").voxels[0], CT)
    assert set(tmp_path.rglob("*")) == before


def test_zip_above_uncompressed_size_limit_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w") as archive:
        archive.writestr("ct.nii", b"")
        archive.infolist()[0].file_size = 2**40
    with pytest.raises(InputError, match="bomb.zip: .*1,024.0 GiB"):
        read_scan(tmp_path / "bomb.zip")


def test_file_count_limits_are_enforced(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ARCHIVE_FILES", 5)
    monkeypatch.setattr(limits, "MAX_DIRECTORY_FILES", 5)
    write_series(tmp_path / "ct", CT)
    with pytest.raises(InputError, match="6 files"):
        read_scan(zip_directory(tmp_path / "ct", tmp_path / "ct.zip"))
    with pytest.raises(InputError, match="5 files"):
        find_scans([tmp_path / "ct"])
