"""A chart of every lead that counts towards a target."""

import statistics
import textwrap
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from results import Results
from suites import TARGETS

_WON, _LOST, _INK = "#3b7dd8", "#d1495b", "#222222"


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes, leads = figure.subplots(), list(results.leads())
    for y, target in enumerate(TARGETS):
        if not (ratios := [x.ratio for x in leads if x.target == target]):
            continue
        heights = y + np.random.default_rng(0).uniform(-0.2, 0.2, len(ratios))
        colours = [_WON if ratio >= 1 else _LOST for ratio in ratios]
        axes.scatter(ratios, heights, 14, colours, alpha=0.7, lw=0, label="one workload and size")
        mean, span = statistics.geometric_mean(ratios), [y - 0.3, y + 0.3]
        axes.plot([mean] * 2, span, color=_INK, lw=2, label="geometric mean")
        axes.plot([target.mean] * 2, span, ":", color=_INK, lw=1.2, label="its target")
        axes.text(mean, span[0], f"{mean:.1f}x", ha="center", va="bottom", size=8, weight="bold")
    axes.axvline(1, color="grey", lw=0.8)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    digits = (1, 2, 5) if high < 3000 * low else (1,)
    ticks = [m * 10.0**n for n in range(-3, 4) for m in digits if low <= m * 10.0**n <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    names = [f"{x.path}\n{textwrap.fill(f'against {x.against}', 42)}" for x in TARGETS]
    axes.set_yticks(range(len(TARGETS)), names, size=8)
    axes.set(ylim=(len(TARGETS) - 0.5, -0.7), xlabel="The rival's time over ndengine's")
    axes.spines[["top", "right"]].set_visible(False)
    handles, labels = (x[:3] for x in axes.get_legend_handles_labels())
    figure.legend(handles, labels, loc="outside upper right", ncols=3, frameon=False, fontsize=8)
    # These keep an SVG small, and the same for the same figures.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "leads"}):
        figure.savefig(path, metadata={"Date": None})
