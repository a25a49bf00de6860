import csv

import pytest

from hbformer_components.metrics import StudyRun, compare_variants
from hbformer_components.reports import write_comparison


def test_tables_contain_scores_and_escaped_names(tmp_path):
    name = "=a_b|50%\n\\x"
    runs = [
        StudyRun("base", 0, 1, {"p": {"liver": 0.8}}),
        StudyRun("base", 0, 2, {"p": {"liver": 0.9}}),
        StudyRun(name, 0, 1, {"p": {"liver": 0.95}}),
    ]
    write_comparison(tmp_path, compare_variants(runs))
    markdown, latex = ((tmp_path / f"table.{kind}").read_text(encoding="utf-8").splitlines() for kind in ("md", "tex"))
    assert markdown[2:4] == [
        "| base | 2 | 85.00 ± 7.07 | 85.00 ± 7.07 | – | – |",
        r"| =a\_b\|50% \\x | 1 | 95.00 | 95.00 | +10.00 | 1 |",
    ]
    assert r"base & 2 & 85.00 $\pm$ 7.07 & 85.00 $\pm$ 7.07 & -- & -- \\" in latex
    assert r"=a\_b\textbar{}50\% \textbackslash{}x & 1 & 95.00 & 95.00 & +10.00 & 1 \\" in latex
    with (tmp_path / "table.csv").open(newline="", encoding="utf-8") as file:
        row = list(csv.DictReader(file))[1]
    assert (row["variant"], row["against"], float(row["difference"])) == (f"'{name}", "base", pytest.approx(0.1))
