"""The report's charts, as SVG from matplotlib. Labels stay text."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from batchyard.model.errors import printable
from batchyard.survey.scores import Scaling

BLUE, GREY = "#3572b0", "#8a94a0"
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}


def _label(text: str, most: int) -> str:
    return text if len(text := printable(text)) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


@contextmanager
def _chart(
    out: io.StringIO, width: float, height: float, left: float, bottom: float, top: float = 0.1
) -> Iterator[Axes]:
    """In inches. Fixed margins take a tenth of the time of fitted ones."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text
        figure = Figure((width, height))
        yield figure.add_axes((left / width, bottom / height, 1 - (left + 0.15) / width, 1 - (bottom + top) / height))
        figure.savefig(
            out, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )


def _inline(out: io.StringIO) -> Markup:
    return Markup("<svg" + out.getvalue().partition("<svg")[2])


def bars(counts: Mapping[str, int]) -> Markup:
    with _chart(out := io.StringIO(), 4.8, 0.2 + 0.23 * len(counts), 2.5, 0.05) as axes:
        axes.bar_label(axes.barh(range(len(counts)), list(counts.values()), color=BLUE), fmt="{:,.0f}", padding=3)
        axes.set_yticks(range(len(counts)), [_label(text, 33) for text in counts])
        axes.set(xticks=[], xlim=(0, 1.3 * max(counts.values())), ylim=(len(counts) - 0.5, -0.5))
        axes.spines["bottom"].set_visible(False)
    return _inline(out)


def histogram(values: Sequence[float]) -> Markup:
    with _chart(out := io.StringIO(), 4.8, 1.7, 0.75, 0.3) as axes:
        axes.hist(values, bins=30, histtype="stepfilled", color=BLUE)
        axes.set_ylabel("nodes")
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    return _inline(out)


def boxes(groups: Mapping[str, Sequence[float]]) -> Markup:
    """The whiskers reach the least and the most."""
    with _chart(out := io.StringIO(), 11, 0.6 + 0.22 * len(groups), 4.6, 0.05, 0.5) as axes:
        for row, values in enumerate(groups.values()):
            least, low, middle, high, most = numpy.percentile(values, (0, 25, 50, 75, 100))
            axes.plot((least, most), (row, row), color=GREY, linewidth=1)
            axes.plot((low, high), (row, row), color=BLUE, linewidth=7, solid_capstyle="butt", alpha=0.5)
            axes.plot(middle, row, "o", color=BLUE, markersize=5)
        axes.set_yticks(range(len(groups)), [_label(text, 64) for text in groups])
        axes.set(
            xlabel="DB12 for each core", xlim=(0, 1.08 * max(map(max, groups.values()))), ylim=(len(groups) - 0.5, -0.5)
        )
        axes.xaxis.set(ticks_position="top", label_position="top")  # a long one is scrolled
        axes.grid(axis="x", alpha=0.3)
    return _inline(out)


def scaling(found: Scaling) -> Markup:
    nodes, rates = [step.nodes for step in found.steps], [step.throughput / 1e6 for step in found.steps]
    with _chart(out := io.StringIO(), 4.8, 2.4, 0.75, 0.45) as axes:
        axes.plot(nodes, [rates[0] * count / nodes[0] for count in nodes], "--", color=GREY, label="if it scaled")
        axes.plot(nodes, rates, "o-", color=BLUE, label="measured")
        if found.stops_at:
            axes.axvline(found.stops_at, color=GREY, linewidth=0.8)
        axes.set(
            xlabel="nodes that read at once", ylabel="MB/s", xlim=(0, 1.05 * nodes[-1] + 1), ylim=(0, 1.4 * max(rates))
        )
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.legend(loc="lower right", frameon=False)
    return _inline(out)
