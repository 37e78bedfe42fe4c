"""Learning curves, drawn from the logs of one run or of several."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from exarl_lite.agents.configure import settings_class
from exarl_lite.agents.table import plays_at_random
from exarl_lite.config.files import RUN_FILE, plain, read_config
from exarl_lite.errors import UsageError
from exarl_lite.run.output import folder
from exarl_lite.run.output.display import title
from exarl_lite.run.output.figures import new_figure, save_figure
from exarl_lite.trajectory import Array

_MOST_DOTS, _POINTS = 5000, 300
# Runs that differ only in these are seeds of one experiment.
_INCIDENTAL = (
    *("seed", "output_dir", "experiment_id", "run_id", "quiet", "verbose", "tensorboard"),
    *(
        "step_log",
        "checkpoint_interval",
        "actor_timeout",
        "total_steps",
        "n_episodes",
        "time_limit",
    ),
)
_MAIN_KEYS = ("agent", "model_type", "env", "workflow")


def plot_run(run_dir: Path, path: Path | None = None) -> Path:
    config = read_config(run_dir / RUN_FILE)
    figure, axes = new_figure("env steps", "return")
    steps, returns = _curve(run_dir / folder.EPISODES)
    if len(steps):
        every = -(-len(steps) // _MOST_DOTS)
        axes.plot(
            steps[::every], returns[::every], ".", color="C0", alpha=0.3, label="training episode"
        )
        if (window := _window(len(steps))) > 1:
            axes.plot(steps, _running_mean(returns), color="C0", label=f"mean of the last {window}")
    steps, returns = _curve(run_dir / folder.EVALUATIONS)
    if len(steps):
        axes.plot(steps, returns, "o-", color="C1", markersize=4, label="greedy evaluation")
    if config.get("target_return") is not None:
        axes.axhline(config["target_return"], color="grey", linestyle="--", label="target_return")
    return _finish(figure, title(config), path or run_dir / folder.PLOTS / "Reward_plot.png", 4)


def plot_runs(run_dirs: Sequence[Path], path: Path) -> Path:
    """A line for each set of settings: the mean over its seeds, in a band from least to most."""
    configs = [read_config(run_dir / RUN_FILE) for run_dir in run_dirs]
    figure, axes = new_figure("env steps", "training return: mean and range over runs")
    groups: dict[str, list[Array]] = {}
    for run_dir, label in zip(run_dirs, labels(configs), strict=True):
        steps, returns = _curve(run_dir / folder.EPISODES)
        if not len(steps):
            raise UsageError(f"{run_dir} has no finished episode to plot.")
        groups.setdefault(label, []).append(np.array([steps, _running_mean(returns)]))
    for label, curves in groups.items():
        steps, least, mean, most = band(curves)
        count = f"{len(curves)} runs" if len(curves) > 1 else "1 run"
        (line,) = axes.plot(steps, mean, label=f"{label} ({count})")
        axes.fill_between(steps, least, most, color=line.get_color(), alpha=0.2, linewidth=0)
    titles = {title(config) for config in configs}
    return _finish(figure, titles.pop() if len(titles) == 1 else "", path, 1)


def band(curves: Sequence[Array]) -> tuple[Array, Array, Array, Array]:
    """A run that ended early keeps its last value, or the mean would jump as runs drop out."""
    steps = np.linspace(min(c[0, 0] for c in curves), max(c[0, -1] for c in curves), _POINTS)
    values = np.array([np.interp(steps, *curve) for curve in curves])
    return steps, values.min(axis=0), values.mean(axis=0), values.max(axis=0)


def labels(configs: Sequence[dict[str, Any]]) -> list[str]:
    """Each names what sets its run apart, but not the defaults that follow from agent or model."""
    usual = plain(dict(settings_class()()))  # for keys that an earlier release did not have
    configs = [usual | config for config in configs]
    keys = [key for key in dict.fromkeys(itertools.chain(*configs)) if key not in _INCIDENTAL]
    workflows = {config["workflow"] for config in configs if not plays_at_random(config)}
    names = []
    for config in configs:
        kin = [c for c in configs if all(c.get(key) == config.get(key) for key in _MAIN_KEYS)]
        differing = [key for key in keys if any(c.get(key) != config.get(key) for c in kin)]
        if len(workflows) > 1 and not plays_at_random(config):
            differing.insert(0, "workflow")
        names.append(", ".join([title(config), *(f"{key} {config.get(key)}" for key in differing)]))
    return names


def _finish(figure: Figure, heading: str, path: Path, columns: int) -> Path:
    figure.axes[0].set_xlim(left=0)
    figure.axes[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    return save_figure(figure, heading, path, columns)


def _window(episodes: int) -> int:
    return max(1, min(episodes // 4, max(20, episodes // 50)))


def _running_mean(values: Array) -> Array:
    ends = np.arange(1, len(values) + 1)
    starts, totals = np.maximum(ends - _window(len(values)), 0), np.cumsum([0, *values])
    return (totals[ends] - totals[starts]) / (ends - starts)


def _curve(path: Path) -> Array:
    """A run may be writing, so a last line that is not whole is left out."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            whole = (line for line in file if line.endswith(("\n", "\r")))
            rows = (
                (float(row["env_steps"]), float(row["return"])) for row in csv.DictReader(whole)
            )
            return np.fromiter(rows, np.dtype((float, 2))).reshape(-1, 2).T
    except FileNotFoundError:
        return np.zeros((2, 0))
    except (OSError, ValueError, TypeError, KeyError, csv.Error) as error:
        raise UsageError(f"{path} is not a log that can be plotted: {error!r}.") from None
