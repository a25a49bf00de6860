"""Checks that the manual matches the product, and runs its examples."""

import inspect
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from hbformer_components import cli
from hbformer_components.bundle import list_shipped_bundles
from hbformer_components.bundle.running import run_bundle
from tests.manual import read_code_blocks
from tests.phantoms import create_phantom, create_threshold_bundle, edit_config, load_nifti, save_nifti, write_dataset
from tests.trained import write_real_ct

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *(bundle.card_path for bundle in list_shipped_bundles())]


def test_reference_lists_every_option():
    options = set(re.findall(r'add_argument\((?:"-o", )?"--([\w-]+)"', inspect.getsource(cli))) - {"version"}
    for bundle in list_shipped_bundles():
        for name in ("train", "inference", "evaluate"):
            # A config's options precede the first component that it builds.
            keys = list(bundle.read_config(name))
            options |= set(keys[: keys.index("network" if name == "evaluate" else "labels")]) - {
                "imports",
                "config_format",
            }
    assert options <= set(re.findall(r"`-*([\w-]+)", (ROOT / "docs" / "options.md").read_text("utf-8")))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_documented_command_parses(page):
    text = page.read_text("utf-8").replace("\\\n", " ")
    for command in re.findall(r"^[\w./-]*hbformer (.+)", text, re.MULTILINE):
        assert cli.create_parser().parse_args(shlex.split(command, comments=True)).command


@pytest.mark.parametrize("index", range(len(read_code_blocks("extending.md", "json"))))
def test_extending_overlay_runs(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overlay = read_code_blocks("extending.md", "json")[index]
    (tmp_path / "overlay.json").write_text(overlay)
    bundle = create_threshold_bundle(tmp_path / "bundle")
    data = write_dataset(tmp_path / "data", 2)
    options = {"dataset_dir": data / "volume-0.nii", "output_dir": tmp_path / "out"}
    if "+postprocessing#transforms" in json.loads(overlay):
        run_bundle(bundle, ["inference", tmp_path / "overlay.json"], **options)
        assert load_nifti(tmp_path / "out/volume-0_seg.nii.gz").shape == create_phantom()[0].shape
    else:
        run_bundle(bundle, ["train", tmp_path / "overlay.json"], **options | {"dataset_dir": data, "epochs": 1})
        assert (tmp_path / "out/models/model.pt").is_file()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page_name", "output_name"),
    [("python.md", "OUT/ct_seg.seg.nrrd"), ("inputs.md", "out/ct_seg.nii.gz")],
)
def test_python_examples_write_their_outputs(page_name, output_name, tmp_path):
    write_real_ct(tmp_path / "ct.nii.gz")
    write_real_ct(tmp_path / "scans/ct.nii.gz")
    subprocess.run([sys.executable, "-c", "\n".join(read_code_blocks(page_name, "python"))], cwd=tmp_path, check=True)
    assert (tmp_path / output_name).is_file()


def test_scoring_example_prints_a_summary(capsys):
    _, mask = create_phantom()
    exec(read_code_blocks("scoring.md", "python")[0], {"pred": mask, "ref": mask})
    assert re.search(r"tumour.* 1/1", capsys.readouterr().out)


@pytest.mark.slow
def test_tutorial_trains_and_evaluates_a_bundle(real_data, tmp_path):
    (tmp_path / "Task04_Hippocampus").symlink_to(real_data / "Task04_Hippocampus")
    environment = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])}
    # The first block installs the package.
    for commands in read_code_blocks("tutorial.md", "bash")[1:]:
        subprocess.run(["bash", "-e", "-c", commands], cwd=tmp_path, env=environment, check=True)
    patients = json.loads((tmp_path / "scores/patients.json").read_text())
    assert len(patients) == 26
    assert np.mean([list(scores.values()) for scores in patients.values()]) > 0.7
    assert load_nifti(tmp_path / "masks/hippocampus_003_seg.nii.gz").max() == 2


def test_custom_writer_example_runs_from_the_scripts_directory(tmp_path):
    bundle = create_threshold_bundle(tmp_path / "bundle")
    (bundle.root / "scripts").mkdir()
    (bundle.root / "scripts/count.py").write_text(read_code_blocks("segmenting.md", "python")[0])
    edit_config(
        bundle,
        "inference",
        writers=[*bundle.read_config("inference")["writers"], {"_target_": "scripts.count.VoxelCountWriter"}],
    )
    image, mask = create_phantom()
    run_bundle(bundle, ["inference"], dataset_dir=save_nifti(tmp_path / "ct.nii", image), output_dir=tmp_path / "out")
    assert (tmp_path / "out/ct_count.txt").read_text() == str(np.count_nonzero(mask))
