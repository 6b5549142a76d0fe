from statistics import median

from matplotlib import pyplot

# By the benchmark's own names. The chart is on the README's first screen, so it has only these.
PANELS = {
    "trainer blocked": "Training is blocked by a save for",
    "training time lost": "Training time that a save costs in all",
    "call to durable commit": "Until the checkpoint is on disk",
    "verified load": "A load, which only Shardkeep verifies",
}
TITLE = "GPT-2 124M with AdamW, FSDP2 on 2 CPU ranks. DCP is PyTorch Distributed Checkpoint."


def draw(panels, path):
    """A panel for each measure, with a bar for each median and a line for each range."""
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})
    figure, grid = pyplot.subplots(2, 2, figsize=(9, 3.3), layout="constrained")
    figure.supxlabel(TITLE, fontsize=9, color="#555555")
    for axes, (measure, title) in zip(grid.flat, PANELS.items(), strict=True):
        for who, seconds in panels[measure].items():
            colour = "#2a6fbb" if who.startswith("Shardkeep") else "#b0b0b0"
            axes.barh(who, median(seconds), color=colour)
            axes.hlines(who, min(seconds), max(seconds), color="black", linewidth=1)
            label = f"{1000 * median(seconds):,.0f} ms"
            axes.annotate(
                label, (max(seconds), who), (4, 0), textcoords="offset points", va="center"
            )
        axes.set_title(title, loc="left", fontweight="bold", fontsize=9)
        axes.invert_yaxis()
        axes.margins(x=0.25)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
