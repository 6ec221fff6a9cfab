"""Draws the medians of `versus.py`."""

from statistics import median

from matplotlib import rcParams
from matplotlib.figure import Figure


def draw(results, file):
    rcParams.update({"svg.fonttype": "none", "font.size": 9})
    heights = [len(times) for times in results.values()]
    figure = Figure(figsize=(7, 0.24 * sum(heights) + 0.45 * len(heights)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, times) in zip(panels, results.items(), strict=True):
        colours = ["#1f6fb2" if name.startswith(("batchyard", "through")) else "#9a9a9a" for name in times]
        bars = panel.barh(list(times), [median(runs) for runs in times.values()], color=colours)
        panel.bar_label(bars, fmt="%.1f s", padding=3)
        panel.set_title(title, loc="left", fontweight="bold")
        panel.invert_yaxis()
        panel.margins(x=0.12)
        panel.set_xticks([])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, metadata={"Date": None, "Creator": None})
