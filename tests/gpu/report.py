"""The results in Markdown, for docs/performance.md."""

import math
from statistics import fmean, median, stdev

from benchmark import COPY, LAZY

COPY_TARGET = 1.25  # times a pinned copy
LAZY_TARGET = 0.005  # of the steps that it overlaps
# Student's t for 95%, by the least number of rounds that it holds for.
_T = {30: 2.05, 15: 2.15, 10: 2.27, 7: 2.45, 5: 2.78, 4: 3.19, 3: 4.31, 2: 12.71}


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def outcome_of(result):
    return result.outcome + (f"; skipped: {', '.join(result.skipped)}" if result.skipped else "")


def outcomes(results_by_part):
    rows = [
        [part, result.case.name, str(result.case.launch), outcome_of(result)]
        for part, results in results_by_part.items()
        for result in results
    ]
    return table(["part", "case", "ranks", "outcome"], rows)


def timings(launch, figures):
    """`figures` has those of each contender that finished."""
    sections = []
    if figures:
        some = next(iter(figures.values()))
        lead = median(some["host's lead"])
        sections.append(
            f"On {launch}, with {some['bytes'][0] / 1e6:,.0f} MB a rank. A plain step takes "
            f"{_spread(some['step'])} ms, and the host is {lead * 1000:.0f} ms ahead of the device."
            f" A pinned copy to the host takes {_spread(some['pinned copy'])} ms.\n"
        )
        header = ["", "the call blocks, ms", "until the commit, ms", "steps overlapped"]
        rows = [
            [
                who,
                *(_spread(own[measure]) for measure in ("blocked", "commit")),
                f"{median(own['steps']):.0f}",
                _spread(own["added"]),
            ]
            for who, own in figures.items()
        ]
        sections.append(table([*header, "added to them, ms"], rows))
    unknown = ["", "not measured"]
    rows = [
        [
            '`"copy"` blocks for',
            f"{COPY_TARGET} x a pinned copy",
            *(judge_copy(figures[COPY]) if COPY in figures else unknown),
        ],
        [
            '`"lazy"` adds to the steps that it overlaps',
            f"{LAZY_TARGET:.1%}",
            *(judge_lazy(figures[LAZY]) if LAZY in figures else unknown),
        ],
    ]
    return "\n".join([*sections, table([f"on {launch}", "target", "measured", ""], rows)])


def judge_copy(figures):
    ratio = median(figures["blocked"]) / median(figures["pinned copy"])
    return f"{ratio:.2f} x, in {len(figures['blocked'])} rounds", _verdict(ratio <= COPY_TARGET)


def judge_lazy(figures):
    """By the mean, so that a rare long stall counts, with its 95% interval."""
    rounds = zip(figures["added"], figures["steps"], figures["step"], strict=True)
    shares = [added / (steps * step) for added, steps, step in rounds]
    share, count = fmean(shares), len(shares)
    margin = next(t for least, t in _T.items() if count >= least) * stdev(shares) / math.sqrt(count)
    doubt = ", but within the noise" if abs(share - LAZY_TARGET) < margin else ""
    return f"{share:.2%} ± {margin:.2%}, in {count} rounds", _verdict(share <= LAZY_TARGET) + doubt


def _verdict(is_met):
    return "met" if is_met else "missed"


def _spread(seconds):
    middle, least, most = (1000 * pick(seconds) for pick in (median, min, max))
    return f"{middle:,.1f} ({least:,.1f} to {most:,.1f})"
