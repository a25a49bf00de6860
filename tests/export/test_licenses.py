import shutil
from pathlib import Path
from unittest import mock

import monai.bundle
import pytest

from hbformer_components.bundle import Bundle, list_shipped_bundles
from hbformer_components.bundle.directory import compute_file_digest
from hbformer_components.bundle.provenance import get_provenance_path, read_provenance
from hbformer_components.export.zoo import BUNDLE_LICENSE, write_zoo_bundle
from hbformer_components.files import write_json

CODE_LICENSE_PATH = Path(__file__).parents[2] / "LICENSE"


def get_hub_license_tag(bundle):
    """Push `bundle` to a mock of the Hugging Face Hub, and return the licence that its model card is tagged with."""
    with mock.patch("monai.bundle.scripts.huggingface_hub", mock.Mock()) as hub:
        monai.bundle.push_to_hf_hub("user/model", bundle.name, str(bundle.root.parent))
    hub.HfApi().upload_folder.assert_called_once()
    return (bundle.root / "README.md").read_text("utf-8").partition("license: ")[2].splitlines()[0]


@pytest.fixture
def bundle(tmp_path):
    return Bundle(shutil.copytree(Bundle.find("lits").root, tmp_path / "bundle"))


def test_shipped_bundles_state_separate_terms_for_weights(bundle):
    assert {(shipped.root / "LICENSE").read_text("utf-8") for shipped in list_shipped_bundles()} == {BUNDLE_LICENSE}
    assert get_hub_license_tag(bundle) == "unknown"


def test_export_of_format1_license_is_not_tagged_apache(bundle, tmp_path):
    shutil.copyfile(CODE_LICENSE_PATH, bundle.root / "LICENSE")
    assert get_hub_license_tag(bundle) == "apache-2.0"
    exported = write_zoo_bundle(bundle, tmp_path / "exported")
    assert get_hub_license_tag(exported) == "unknown"
    assert "non-commercial" in (exported.root / "docs" / "data_license.txt").read_text("utf-8")
    assert (exported.root / "hbformer_components" / "LICENSE").read_bytes() == CODE_LICENSE_PATH.read_bytes()


def test_export_of_format1_run_drops_template_terms(format1_root, tmp_path):
    source = Bundle(format1_root / "volume_finished")
    assert "LiTS" in source.read_config("metadata")["data_source"]
    exported = write_zoo_bundle(source, tmp_path / "exported")
    assert "LiTS" not in exported.read_config("metadata")["data_source"]
    assert "LiTS" not in (exported.root / "docs" / "data_license.txt").read_text("utf-8")


def test_export_of_fine_tuned_weights_keeps_inherited_terms(format1_root, tmp_path):
    source = Bundle(format1_root / "volume_finished")
    origin = {"started_from": compute_file_digest(Bundle.find("synapse").weights_path)}
    write_json(get_provenance_path(source.weights_path), read_provenance(source.weights_path) | origin)
    exported = write_zoo_bundle(source, tmp_path / "exported")
    assert "research only" in (exported.root / "docs" / "data_license.txt").read_text("utf-8")


def test_custom_license_is_kept(bundle, tmp_path):
    (bundle.root / "LICENSE").write_text("Our terms")
    assert (write_zoo_bundle(bundle, tmp_path / "exported").root / "LICENSE").read_text() == "Our terms"
