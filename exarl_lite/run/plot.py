"""The learning curve, drawn from a run's logs."""

from __future__ import annotations

import csv
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from exarl_lite.config.settings import Settings
from exarl_lite.run.progress import title
from exarl_lite.trajectory import Array

_MOST_DOTS = 5000


def plot_returns(episodes: Path, evaluations: Path, settings: Settings, path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")  # no pyplot: no window, no global state
    axes = figure.subplots()
    steps, returns = _curve(episodes)
    if len(steps):
        every = -(-len(steps) // _MOST_DOTS)
        axes.plot(
            steps[::every], returns[::every], ".", color="C0", alpha=0.3, label="training episode"
        )
        window = max(1, min(len(steps) // 4, max(20, len(steps) // 50)))
        if window > 1:
            totals = np.concatenate([[0], np.cumsum(returns)])
            means = (totals[window:] - totals[:-window]) / window
            axes.plot(steps[window - 1 :], means, color="C0", label=f"mean of the last {window}")
    steps, returns = _curve(evaluations)
    if len(steps):
        axes.plot(steps, returns, "o-", color="C1", markersize=4, label="greedy evaluation")
    if settings.target_return is not None:
        axes.axhline(settings.target_return, color="grey", linestyle="--", label="target_return")
    if axes.lines:
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
    axes.set_title(title(settings), parse_math=False)
    axes.set(xlabel="env steps", ylabel="return", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def _curve(path: Path) -> Array:
    with path.open(newline="", encoding="utf-8") as file:
        rows = [(float(row["env_steps"]), float(row["return"])) for row in csv.DictReader(file)]
    return np.array(rows).reshape(-1, 2).T
