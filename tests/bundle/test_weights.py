import shutil

import pytest
import torch

from hbformer_components.bundle import Bundle, list_shipped_bundles
from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.bundle.provenance import read_provenance
from hbformer_components.bundle.terms import DATA_LICENSE_PATH, RELEASED_WEIGHTS, read_data_license
from hbformer_components.bundle.weights import read_state_dict
from hbformer_components.errors import WeightsError
from tests.training import overwrite_block


@pytest.fixture
def bundle(tmp_path):
    return Bundle(shutil.copytree(Bundle.find("lits").root, tmp_path / "bundle"))


@pytest.mark.parametrize("offset_fraction", [0, 0.001, 0.3, 0.9, 0.999])
def test_overwritten_block_is_an_error(bundle, offset_fraction):
    overwrite_block(bundle.weights_path, offset_fraction)
    with pytest.raises(WeightsError, match="model.pt"):
        read_state_dict(bundle.weights_path)


@pytest.mark.parametrize("use_zip", [True, False])
def test_other_valid_state_dict_loads_without_provenance(bundle, use_zip):
    torch.save({"weight": torch.ones(2)}, bundle.weights_path, _use_new_zipfile_serialization=use_zip)
    assert read_state_dict(bundle.weights_path)["weight"].tolist() == [1, 1]
    assert read_provenance(bundle.weights_path) == {}
    assert "LiTS" not in str(read_data_license(bundle))


@pytest.mark.parametrize("value", [torch.tensor([1, torch.nan]), torch.tensor([torch.inf]).half(), {"nested": 1}])
def test_non_finite_or_nested_value_is_an_error(bundle, value):
    torch.save({"weight": value}, bundle.weights_path)
    with pytest.raises(WeightsError, match="'weight'"):
        read_state_dict(bundle.weights_path)


def test_shipped_weights_are_listed_as_released():
    for bundle in list_shipped_bundles():
        if bundle.weights_path.exists():
            assert compute_file_digest(bundle.weights_path) in RELEASED_WEIGHTS
            expected_text = (bundle.root / DATA_LICENSE_PATH).read_text("utf-8")
            assert read_data_license(bundle) == (bundle.read_config("metadata")["data_source"], expected_text)


def test_format1_run_does_not_have_template_terms(format1_root):
    run = Bundle(format1_root / "volume_finished")
    assert "LiTS" in (run.root / DATA_LICENSE_PATH).read_text()
    assert "LiTS" not in str(read_data_license(run))
    (run.root / DATA_LICENSE_PATH).write_text("Our terms")
    assert read_data_license(run)[1] == "Our terms"
