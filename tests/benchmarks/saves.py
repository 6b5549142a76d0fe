"""Saves and loads of GPT-2 124M beside PyTorch's own. See docs/performance.md."""

import argparse
import dataclasses
import functools
import os
import sys
import tempfile
import warnings
from pathlib import Path
from statistics import median

# Before torch is imported: ranks are forked, which an OpenMP pool does not survive.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
sys.path.append(str(Path(__file__).parents[1] / "python/support"))

import hooks
import trials
from workload import Setting

from ranks import run

DEADLINE = 3600
SMALL_POOL_MIB = 16
STEP_COLUMNS = ("all", *hooks.PARTS, hooks.WAITING, hooks.DEFERRED)
TITLES = {
    "copy": 'Shardkeep, `"copy"`',
    "lazy": 'Shardkeep, `"lazy"`',
    "our dcp": "`shardkeep.dcp`",
    "our dcp async": "`shardkeep.dcp.async_save`",
    "DCP": "DCP, tuned",
    "DCP async": "DCP `async_save`",
    "DCP staged": "DCP `async_save`, tuned",
    "gather": "gather and `torch.save`",
    "raw": "raw",
    "one caller": "Shardkeep, rank 0 calls",
    "all callers": "Shardkeep, all ranks call",
}


def spread(figures, scale=1000):
    return (
        f"{median(figures) * scale:.0f} ({min(figures) * scale:.0f} to {max(figures) * scale:.0f})"
    )


def beside(ours, peers):
    return spread(ours), spread(peers), f"{median(ours) / median(peers):.2f}"


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)


class Benchmark:
    def __init__(self, arguments):
        self._arguments = arguments
        self._setting = Setting(arguments.device, *arguments.model, tuple(arguments.batch))
        self.panels = {}  # for the chart

    def rest(self):
        figures = self._run(trials.at_rest)[0]
        self._compare("call to durable commit", figures, "commit", "raw")
        self._compare("processor time of a save", figures, "processor", "DCP async")
        figures.pop(("load", "DCP async"))
        self._compare("verified load", figures, "load", "DCP")

    def training(self):
        figures = self._run(trials.in_training)[0]
        figures = {("blocked", "raw"): figures["copy", "raw"]} | figures
        self._compare("trainer blocked", figures, "blocked", "raw", "DCP async")
        self._compare("training time lost", figures, "lost", "DCP async")
        print(f"A plain step takes {spread(figures['step', 'plain'])} ms.", end=" ")
        print(f"A lazy save adds {spread(figures['slowed', 'lazy'], 100)}% to the next.\n")

    def dcp(self):
        figures = self._run(trials.one_import_at_rest)[0]
        self._compare("`save`, call to durable commit", figures, "commit", "DCP")
        self._compare("`load`", figures, "load", "DCP")
        figures = self._run(trials.one_import_in_training)[0]
        figures = {("blocked", "raw"): figures["copy", "raw"]} | figures
        self._compare("`async_save`, trainer blocked", figures, "blocked", "raw", "DCP async")
        self._compare("`async_save`, training time lost", figures, "lost", "DCP async")

    def loads(self):
        warm, cold = self._run(trials.loads)[0]
        self._compare("verified load, warm cache", warm, "load", "DCP", "raw", is_drawn=False)
        self._compare("verified load, cold cache", cold, "load", "DCP", "raw", is_drawn=False)

    def frozen(self):
        small_pool = functools.partial(trials.frozen_base, pool_mib=SMALL_POOL_MIB)
        figures = self._run(small_pool, adapter_rank=16)[0]
        figures = {("blocked", "raw"): figures["copy", "raw"]} | figures
        title = "blocked, a frozen base that exceeds the pool"
        self._compare(title, figures, "blocked", "raw", is_drawn=False)

    def callers(self):
        figures = self._run(trials.callers)[0]
        self._compare("blocked under DDP", figures, "blocked", "one caller", is_drawn=False)

    def reshard(self):
        with self._folder() as folder:
            self._run(trials.save_for_others, folder=folder)
            figures = self._run(trials.reshard, self._arguments.ranks + 1, folder)[0]
        self._compare("load on one more rank", figures, "load", "DCP")

    def lora(self):
        ranks = self._run(trials.second_save, adapter_rank=16)
        changed = sum(figures["changed"] for figures in ranks)
        rows = []
        for who in ("copy", "DCP"):
            size, seconds = ranks[0][who]
            rows.append(
                [TITLES[who], f"{size / 1e6:.2f}", f"{size / changed:.2f}", f"{seconds * 1000:.0f}"]
            )
        ratio = f"to the {changed / 1e6:.2f} MB changed"
        table(["LoRA, second save", "MB written", ratio, "commit, ms"], rows)

    def scale(self):
        layers = self._setting.layers
        small_pool = functools.partial(trials.ours_alone, pool_mib=SMALL_POOL_MIB)
        cases = {
            "a tenth of the bytes": self._run(trials.ours_alone, width=168),
            "as above": self._run(trials.ours_alone),
            "ten times the tensors": self._run(trials.ours_alone, layers=10 * layers, width=324),
            f"`pool_mib = {SMALL_POOL_MIB}`": self._run(small_pool),
        }
        rows = [
            [
                case,
                *(f"{figures[key]:.0f}" for key in ("tensors", "MiB", "growth")),
                *(spread(figures[measure, "copy"]) for measure in ("call", "commit", "load")),
            ]
            for case, (figures, *_) in cases.items()
        ]
        sizes = ["tensors", "MiB a rank", "extra MiB"]
        table(["case", *sizes, "blocked, ms", "commit, ms", "load, ms"], rows)
        self.steps()

    def steps(self):
        rows = []
        for changes in ({}, {"layers": 10 * self._setting.layers, "width": 324}):
            ranks = self._run(trials.plain_steps, **changes)
            tensors, parts = max(ranks, key=lambda rank: median(rank[1]["all"]))
            rows.append([str(tensors), *(spread(parts[part], 1e6) for part in STEP_COLUMNS)])
        table(["tensors", "added to a step, µs", *STEP_COLUMNS[1:]], rows)

    def engines(self):
        import by_engine  # and so DeepSpeed, which takes seconds

        rows = []
        for engine, title in by_engine.ENGINES.items():
            calls, steps = self._run(functools.partial(by_engine.measure, engine), width=168)[0]
            added = (median(step[part] for step in steps) for part in ("all", "gate"))
            rows.append(
                [title, *(f"{1000 * s:.2f}" for s in (calls[0], median(calls[1:]), *added))]
            )
        saves = ["first lazy save, ms", "later ones, ms"]
        table(["engine", *saves, "added to a step, ms", "by the gate, ms"], rows)

    def layouts(self):
        import by_layout  # and so transformers

        from layouts import ranks_for

        def run_in(layout, job):
            return self._run(functools.partial(job, layout), ranks_for(layout), folder)[0]

        rows, ring = [], list(by_layout.RING)
        for layout, following in zip(ring, ring[1:] + ring[:1], strict=True):
            with self._folder() as folder:
                self._run(by_layout.save_base, 1, folder)
                saved, loaded = run_in(layout, by_layout.save), run_in(following, by_layout.load)
            rows.append(
                [
                    by_layout.RING[layout],
                    *beside(saved["call", "copy"], saved["copy", "raw"]),
                    *beside(saved["commit", "copy"], saved["commit", "DCP"]),
                    by_layout.RING[following],
                    *beside(loaded["load", "copy"], loaded["load", "DCP"]),
                ]
            )
        saves = ["saved in", "blocked, ms", "memcpy", "ratio", "commit, ms", "DCP", "ratio"]
        table([*saves, "loaded in", "load, ms", "DCP", "ratio"], rows)

    def _folder(self):
        return tempfile.TemporaryDirectory(dir=self._arguments.dir)

    def _run(self, job, ranks=None, folder=None, **changes):
        setting = dataclasses.replace(self._setting, **changes)
        with self._folder() as own:
            return run(
                ranks or self._arguments.ranks,
                lambda _: job(setting, Path(folder or own), self._arguments.rounds),
                DEADLINE,
                self._arguments.backend,
            )

    def _compare(self, title, figures, measure, *peers, is_drawn=True):
        found = {who: seconds for (what, who), seconds in figures.items() if what == measure}
        if is_drawn:
            self.panels[title] = {TITLES[who].replace("`", ""): found[who] for who in found}
        rows = [
            [TITLES[who], spread(seconds)]
            + [f"{median(seconds) / median(found[peer]):.3f}" for peer in peers]
            for who, seconds in found.items()
        ]
        table([title, "ms", *(f"to {TITLES[peer]}" for peer in peers)], rows)


def main():
    parts = [
        "training",
        "rest",
        "loads",
        "dcp",
        "reshard",
        "lora",
        "frozen",
        "callers",
        "scale",
        "engines",
        "layouts",
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=[*parts, "steps"], default=parts, help="scale ends with steps"
    )
    parser.add_argument("--rounds", type=int, default=5, help="that are timed")
    parser.add_argument("--dir", default=".", help="on the file system that is to be measured")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument(
        "--model", nargs=2, type=int, default=[12, 768], metavar=("LAYERS", "WIDTH")
    )
    parser.add_argument("--batch", nargs=2, type=int, default=[1, 32], metavar=("ROWS", "TOKENS"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    benchmark = Benchmark(arguments)
    for part in arguments.only:
        getattr(benchmark, part)()
    if arguments.chart:
        from chart import draw

        draw(benchmark.panels, arguments.chart)


if __name__ == "__main__":
    main()
