import json

import pytest
import SimpleITK as sitk

from hbformer_components.errors import InputError
from hbformer_components.io import find_scans, list_source_files, naming, read_scan
from tests.dicom_files import create_random_ct, write_series, zip_directory

CT = create_random_ct()
SERIES_UID = "1.2.3.987654321"


def write_two_phases(directory):
    paths = []
    for number, prefix in enumerate("AB"):
        uids = {"SeriesInstanceUID": SERIES_UID, "StudyInstanceUID": "1.2.4"}
        paths.append(write_series(directory, CT + number, prefix=prefix, AcquisitionNumber=number, **uids))
    return paths


def test_identity_is_distinct_per_series_and_independent_of_other_inputs(tmp_path, monkeypatch):
    write_two_phases(tmp_path / "files")
    for patient in ("p1", "p2"):
        (tmp_path / patient).mkdir()
        zip_directory(tmp_path / "files", tmp_path / patient / "study.zip")

    identities = [source.identity for source in find_scans([tmp_path / "p1", tmp_path / "p2"]).sources]

    assert len(set(identities)) == 4
    monkeypatch.chdir(tmp_path / "p2")
    assert [source.identity for source in find_scans(["study.zip"]).sources] == identities[2:]


@pytest.mark.parametrize("is_zipped", [False, True])
def test_description_lists_relative_files_without_header_values(tmp_path, is_zipped):
    phases = write_two_phases(tmp_path / "study")
    path = zip_directory(tmp_path / "study", tmp_path / "study.zip") if is_zipped else tmp_path / "study"
    for source, paths in zip(find_scans([path]).sources, phases, strict=True):
        names = [path.name for path in paths]
        expected = {"files": ["study.zip"], "members": names} if is_zipped else {"files": names, "members": []}
        assert json.loads(json.dumps(source.describe())) == expected


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ({"StudyDate": "20190102", "StudyTime": "2300"}, {"StudyDate": "20210102", "StudyTime": "0100"}),
        ({"AcquisitionTime": "120000.5"}, {"AcquisitionTime": "120140"}),
        ({"AcquisitionDateTime": "20190102120000"}, {"AcquisitionDate": "20190103"}),
    ],
)
def test_series_of_one_path_are_ordered_by_acquisition_time(tmp_path, earlier, later):
    later_paths = write_series(tmp_path / "export", CT, prefix="A", SeriesNumber=3, **later)
    earlier_paths = write_series(tmp_path / "export", CT, prefix="B", SeriesNumber=3, **earlier)
    files_by_name = {source.name: list(source.files) for source in find_scans([tmp_path]).sources}
    assert files_by_name == {"export_3": earlier_paths, "export_3_2": later_paths}


@pytest.mark.parametrize("name", ["ct.mhd", "ct.nhdr"])
def test_detached_data_file_is_listed_under_any_name(tmp_path, name):
    header_path = tmp_path / name
    sitk.WriteImage(sitk.GetImageFromArray(CT.T), header_path)
    data_path = (tmp_path / "ct.raw").rename(tmp_path / "voxel data.bin")
    header_path.write_text(header_path.read_text().replace("ct.raw", data_path.name))

    assert list(find_scans([tmp_path]).sources[0].files) == [header_path, data_path]
    assert list_source_files(header_path) == list_source_files(tmp_path) == [header_path, data_path]
    assert read_scan(header_path).voxels.size == CT.size
    data_path.write_bytes(b"")
    with pytest.raises(InputError, match="got 0"):
        read_scan(header_path)
    data_path.unlink()
    with pytest.raises(InputError, match=data_path.name):
        read_scan(header_path)


@pytest.mark.parametrize("field", ["slice%02d.raw 1 2 1", "LIST\nslice01.raw\nslice02.raw"])
def test_one_data_file_per_slice_is_listed(tmp_path, field):
    header_path = tmp_path / "ct.mhd"
    header_path.write_text(f"NDims = 3\nDimSize = 9 7 2\nElementType = MET_SHORT\nElementDataFile = {field}\n")
    data_paths = [tmp_path / f"slice0{number}.raw" for number in (1, 2)]
    for index, path in enumerate(data_paths):
        path.write_bytes(CT[..., index].tobytes("F"))
    assert list_source_files(header_path) == [header_path, *data_paths]
    assert (read_scan(header_path).voxels[0] == CT[..., :2]).all()


@pytest.mark.parametrize("name", ["mask.nii.gz", "mask.nrrd", "mask.mha", "mask.png", "mask.dcm"])
def test_empty_file_is_an_error(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(InputError, match="0 bytes"):
        read_scan(tmp_path / name)


def test_empty_slice_without_suffix_is_an_error_but_other_empty_files_are_not(tmp_path):
    paths = write_series(tmp_path, CT, suffix="")
    (tmp_path / "LOCKFILE").touch()
    read_scan(tmp_path)
    paths[-1].write_bytes(b"")
    with pytest.raises(InputError, match=paths[-1].name):
        read_scan(tmp_path)


def test_naming_work_is_linear_in_equal_stems(monkeypatch):
    calls = []
    monkeypatch.setattr(naming, "_normalize_name", lambda name: calls.append(name) or name)
    call_counts = []
    for count in (100, 1000):
        calls.clear()
        assert len(set(naming.assign_unique_names(["export_3"] * count, [("study",)] * count))) == count
        call_counts.append(len(calls))
    assert call_counts[1] <= 11 * call_counts[0]
