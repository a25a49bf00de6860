"""Charts, as SVG data URLs."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hbformer_components.metrics.summary import LesionSummary
from hbformer_components.reports.drawing import encode_data_url

LINE_COLOUR = "#1c2733"
_MAX_POINTS_WITH_MARKERS = 40
_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#9aa7b4",
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#e6eaef",
    "svg.fonttype": "none",
    "svg.hashsalt": "hbformer",
    "text.parse_math": False,
}

Curve = tuple[str, Sequence[float], Sequence[float]]
"""A colour, and the x and y values."""


def plot_curves(curves: Mapping[str, Curve], x_title: str, y_title: str) -> str:
    """Plot curves over an integer x axis, with a legend if there are several."""

    def draw(axes: Any) -> None:
        _draw_curves(axes, curves, x_title, y_title)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)

    return _render_svg(draw)


def plot_against_diagonal(curves: Mapping[str, Curve], x_title: str, y_title: str) -> str:
    """Plot curves in the unit square, such as ROC curves, with the diagonal."""

    def draw(axes: Any) -> None:
        axes.plot([0, 1], [0, 1], color=_STYLE["axes.edgecolor"], linestyle=":")
        _draw_curves(axes, curves, x_title, y_title)

    return _render_svg(draw)


def _draw_curves(axes: Any, curves: Mapping[str, Curve], x_title: str, y_title: str) -> None:
    lines = [
        axes.plot(x, y, color=colour, marker="." if len(x) < _MAX_POINTS_WITH_MARKERS else "")[0]
        for colour, x, y in curves.values()
    ]
    axes.set(xlabel=x_title, ylabel=y_title)
    if len(curves) > 1:
        axes.legend(lines, list(curves), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def plot_recall(rows: Sequence[LesionSummary], colour: str) -> str:
    """Plot a recall bar for each range of lesion sizes, with its confidence interval."""

    def draw(axes: Any) -> None:
        for index, recall in enumerate(row.recall for row in rows):
            if recall:
                axes.bar(index, recall.mean, width=0.6, color=colour)
                if recall.low is not None:
                    axes.plot([index, index], [recall.low, recall.high], color=LINE_COLOUR, marker="_", markersize=10)
        axes.set_xticks(range(len(rows)), [f"{row.size}\n{row.found} of {row.lesions}" for row in rows])
        axes.set(ylabel=f"Recall, {rows[0].name}", ylim=(0, 1.03), xlim=(-0.6, len(rows) - 0.4))
        axes.grid(False, axis="x")

    return _render_svg(draw)


def _render_svg(draw: Callable[[Any], None]) -> str:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    buffer = io.BytesIO()
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(5.6, 3.2), layout="constrained")
        draw(figure.subplots())
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return encode_data_url(buffer.getvalue(), "svg+xml")
