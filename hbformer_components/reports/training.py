"""The report on a training run."""

from collections.abc import Mapping, Sequence
from math import isfinite
from pathlib import Path

from hbformer_components.reports.pages import format_css_colour, write_page
from hbformer_components.reports.plots import LINE_COLOUR, Curve, plot_curves

_DICE_PREFIX = "val_dice_"


def write_training_report(path: Path, history: Sequence[Mapping[str, float]], summary: Mapping[str, str]) -> None:
    """Write one offline HTML file.

    Args:
        history: a row for each epoch, with `epoch`, `minutes`, `loss` and `learning_rate`. The rows of validated epochs
            also have `val_score`, and `val_dice_<name>` for each structure.
        summary: the entries below the title, such as the case counts and the seed.
    """

    def create_curve(key: str, colour: str = LINE_COLOUR) -> Curve:
        rows = [row for row in history if key in row]
        return colour, [row["epoch"] for row in rows], [row[key] for row in rows]

    keys = dict.fromkeys(key for row in history for key in row)
    names = {key: key.removeprefix(_DICE_PREFIX) for key in keys if key.startswith(_DICE_PREFIX)}
    titles = {"loss": "Training loss", "val_score": "Validation score", "learning_rate": "Learning rate"}
    charts = {
        title: plot_curves({title: create_curve(key)}, "Epoch", title) for key, title in titles.items() if key in keys
    }
    if names:
        curves = {
            name: create_curve(key, format_css_colour(index)) for index, (key, name) in enumerate(names.items(), 1)
        }
        charts["Validation Dice"] = plot_curves(curves, "Epoch", "Validation Dice")
    validated_rows = [row for row in history if "val_score" in row and isfinite(row["val_score"])]
    best = max(validated_rows, key=lambda row: row["val_score"], default=None)
    write_page(path, "training.html", history=history, names=names, charts=charts, best=best, header_fields=summary)
