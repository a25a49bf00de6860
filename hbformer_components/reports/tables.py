"""A study's comparison table, as Markdown, CSV and LaTeX."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hbformer_components.files import write_csv, write_text
from hbformer_components.metrics.comparison import Comparison, Spread

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # Without braces, LaTeX parses these as arguments of the preceding row's line break.
        **{character: f"{{{character}}}" for character in "[*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "–": "--",
    }
)


def write_comparison(output_dir: Path, comparison: Comparison) -> None:
    """Write `table.md`, `table.tex` and `table.csv`. The first two give Dice in percent, as papers do."""
    write_text(output_dir / "table.md", format_markdown(comparison))
    write_text(output_dir / "table.tex", format_latex(comparison))
    write_csv(output_dir / "table.csv", _iterate_csv_rows(comparison))


def format_markdown(comparison: Comparison) -> str:
    """Return the table and its caption as Markdown."""
    (header, *rows), caption = _build_table(comparison, lambda text: re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text))
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows)]
    return "\n".join([*lines, "", caption, ""])


def format_latex(comparison: Comparison) -> str:
    """Return a `table` environment that needs the `booktabs` package."""
    cells, caption = _build_table(comparison, lambda text: text.translate(_LATEX_ESCAPES))
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
    tabular = [rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}", r"\toprule", header, r"\midrule", *rows]
    opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
    return "\n".join([*opening, *tabular, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _build_table(comparison: Comparison, escape: Callable[[str], str]) -> tuple[list[list[str]], str]:
    """Return the escaped cells, header first, and the caption."""
    rows = [["Variant", "Runs", *comparison.structures, "Mean", "Difference", "p (Holm)"]]
    for row in comparison.variants:
        spreads = [*map(row.structures.get, comparison.structures), row.mean]
        test = [f"{100 * row.test.difference:+.2f}", f"{row.test.p_holm:.2g}"] if row.test else ["–", "–"]
        rows.append([row.variant, str(row.runs), *map(_format_percent, spreads), *test])
    # The columns are either structures, each with its Dice, or named metrics.
    quantity = "Scores" if "Dice" in comparison.structures else "Dice"
    caption = (
        f"{quantity} (%) per patient: mean ± standard deviation over runs. Differences are the means over patients "
        f"against {comparison.reference}, with two-sided Wilcoxon signed-rank tests and Holm's correction."
    )
    return [[escape(" ".join(cell.split())) for cell in row] for row in rows], escape(" ".join(caption.split()))


def _format_percent(spread: Spread | None) -> str:
    if spread is None:
        return "–"
    return f"{100 * spread.mean:.2f}" + ("" if spread.sd is None else f" ± {100 * spread.sd:.2f}")


def _iterate_csv_rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for row in comparison.variants:
        cells: dict[str, Any] = {"variant": row.variant, "runs": row.runs, "dice": row.mean.mean, "sd": row.mean.sd}
        for name, spread in row.structures.items():
            cells |= {f"dice_{name}": spread.mean, f"sd_{name}": spread.sd}
        yield cells | ({"against": comparison.reference, **vars(row.test)} if row.test else {})
