from hbformer_components.bundle.running import initialize_bundle, parse_overrides
from tests.phantoms import create_threshold_bundle


def test_each_bundle_imports_its_scripts_package(tmp_path):
    for name in ("first", "second"):
        bundle = create_threshold_bundle(tmp_path / name)
        (bundle.root / "scripts").mkdir()
        (bundle.root / "scripts/names.py").write_text(f"def get_name(): return {name!r}")
        with initialize_bundle(bundle, ["inference"], {"output_dir": {"_target_": "scripts.names.get_name"}}) as parser:
            assert parser.get_parsed_content("output_dir") == name


def test_overrides_are_json_or_text():
    settings = ["epochs=3", "fold=null", "report=False", "pattern=a=b", "flips=[]"]
    assert parse_overrides(settings) == {"epochs": 3, "fold": None, "report": False, "pattern": "a=b", "flips": []}
