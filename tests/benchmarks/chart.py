from statistics import median

from matplotlib import pyplot


def draw(panels, path):
    """A panel for each measure, with a bar for each median and a line for each range."""
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})
    heights = [len(bars) + 1 for bars in panels.values()]
    figure, rows = pyplot.subplots(
        len(panels),
        figsize=(7, sum(heights) * 0.3),
        height_ratios=heights,
        squeeze=False,
        layout="constrained",
    )
    for (axes,), (title, bars) in zip(rows, panels.items(), strict=True):
        for who, seconds in bars.items():
            colour = "#2a6fbb" if who.startswith("Shardkeep") else "#b0b0b0"
            axes.barh(who, median(seconds), color=colour)
            axes.hlines(who, min(seconds), max(seconds), color="black", linewidth=1)
            axes.text(max(seconds), who, f"  {median(seconds):.3g} s", va="center")
        axes.set_title(title, loc="left", fontweight="bold")
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
