"""Learning curves, drawn from the logs of one run or of several."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from exarl_lite import intervals, storage
from exarl_lite.agents.table import plays_at_random
from exarl_lite.config.files import RUN_FILE, read_config
from exarl_lite.envs.control.measures import ACTION_CHANGE, OFFSET, VIOLATIONS
from exarl_lite.errors import UsageError
from exarl_lite.run.output import folder
from exarl_lite.run.output.display import title
from exarl_lite.run.output.figures import new_figure, save_figure
from exarl_lite.run.output.logs import columns_of, read_columns
from exarl_lite.run.output.recorder import INFO, LAST_INFO
from exarl_lite.run.output.scores import counted
from exarl_lite.trajectory import Array

_MOST_DOTS, _POINTS, _MOST_LIMITS = 5000, 300, 4
# Runs that differ only in these are seeds of one experiment.
_INCIDENTAL = (
    *("seed", "seeds", "output_dir", "experiment_id", "run_id", "quiet", "verbose", "tensorboard"),
    *("step_log", "checkpoint_interval", "actor_timeout"),
    *("total_steps", "n_episodes", "time_limit"),
)
_EPISODE_COLUMNS = {
    "return": "return",
    "length": "episode length",
    "terminated": "share terminated",
    "crashed": "share crashed",
}
_MAIN_KEYS = ("agent", "model_type", "env", "workflow")


def plot_run(run_dir: Path, path: Path | None = None, key: str = "return") -> Path:
    config, column = read_config(run_dir / RUN_FILE), _column([run_dir], key)
    logged = columns_of(run_dir / folder.EPISODES) if column == "return" else ()
    columns = [column, *[x for x in logged if x.startswith(VIOLATIONS)][:_MOST_LIMITS]]
    figure, *panels = new_figure("env steps", *map(_y_label, columns))
    for axes, own in zip(panels, columns, strict=True):
        _draw_run(axes, run_dir, config, own)
    path = path or run_dir / folder.PLOTS / f"{_file_stem(column, 'Reward')}_plot.png"
    return _finish(figure, title(config), path, 3)


def _draw_run(axes: Any, run_dir: Path, config: Mapping[str, Any], column: str) -> None:
    steps, values = read_columns(run_dir / folder.EPISODES, "env_steps", column)
    if len(steps):
        every = -(-len(steps) // _MOST_DOTS)
        axes.plot(
            steps[::every], values[::every], ".", color="C0", alpha=0.3, label="training episode"
        )
        if (window := _window(len(steps))) > 1:
            axes.plot(steps, _running_mean(values), color="C0", label=f"mean of the last {window}")
    elif (curve := read_columns(run_dir / folder.METRICS, "env_steps", column)).size:
        axes.plot(*curve, color="C0", label="training")  # no episode has ended yet
    _draw_evaluations(axes, run_dir / folder.EVALUATIONS, column)
    if (level := _baseline([run_dir], column)) is not None:
        axes.axhline(level, color="C2", linestyle="-.", label="baseline")
        summary = storage.read_json(run_dir / folder.SUMMARY)
        if column == "return" and summary["eval_return"] is not None:
            point = summary["policy_env_steps"] or 0, summary["eval_return"]
            axes.plot(*point, "*", color="C2", markersize=14, label="saved policy")
    if config.get("target_return") is not None and column == "return":
        axes.axhline(config["target_return"], color="grey", linestyle="--", label="target_return")
    if column.startswith(VIOLATIONS):
        axes.axhline(config["limit_share"], color="C3", linestyle="--", label="limit_share")
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _draw_evaluations(axes: Any, log: Path, column: str) -> None:
    steps, values = read_columns(log, "env_steps", column)
    if not len(steps):
        return
    label = "evaluation"
    if column == "return":
        deviation, count = read_columns(log, "return_std", "episodes")
        if len(count) == len(steps) and (some := (count > 1) & (deviation > 0)).any():
            deviation, count = deviation[some], count[some]
            margin = intervals.margin(deviation * np.sqrt(count / (count - 1)), count)
            axes.errorbar(steps[some], values[some], margin, fmt="none", color="C1", capsize=2)
            label += ", with its 95% interval"
    is_first = axes is axes.figure.axes[0]  # the panels share one legend
    axes.plot(steps, values, "o-", color="C1", markersize=4, label=label * is_first)
    steps, values, crashed = read_columns(log, "env_steps", column, "crashed")
    if crashed.any():
        some = crashed > 0
        axes.plot(steps[some], values[some], "x", color="C3", markersize=10, label="some crashed")


def plot_runs(run_dirs: Sequence[Path], path: Path, key: str = "return") -> Path:
    """Draw a line for each set of settings: the mean over its seeds, with its 95% interval."""
    configs = [read_config(run_dir / RUN_FILE) for run_dir in run_dirs]
    column, names = _column(run_dirs, key), labels(configs)
    panels: dict[str, dict[str, list[Array]]] = {"training": {}, "evaluation": {}}
    for run_dir, name in zip(run_dirs, names, strict=True):
        steps, values = read_columns(run_dir / folder.EPISODES, "env_steps", column)
        evaluations = read_columns(run_dir / folder.EVALUATIONS, "env_steps", column)
        if not (len(steps) or evaluations.size):
            raise UsageError(f"{run_dir} has no finished episode with {key} to plot.")
        training = np.array([steps, _running_mean(values)])
        for what, curve in (("training", training), ("evaluation", evaluations)):
            if curve.size:
                panels[what].setdefault(name, []).append(curve)
    panels = {what: groups for what, groups in panels.items() if groups}
    figure, *all_axes = new_figure("env steps", *(f"{what}: {_y_label(column)}" for what in panels))
    for axes, groups in zip(all_axes, panels.values(), strict=True):
        _draw_groups(axes, groups, names)
        if (level := _baseline(run_dirs, column)) is not None:
            axes.axhline(level, color="black", linestyle="-.", label="baseline")
    titles = {title(config) for config in configs}
    heading = titles.pop() if len(titles) == 1 else ""
    if len(set(names)) < len(names):
        heading += ": " * bool(heading) + "means over runs, with 95% intervals"
    return _finish(figure, heading, path, 1)


def _draw_groups(axes: Any, groups: Mapping[str, Sequence[Array]], names: Sequence[str]) -> None:
    for name, curves in groups.items():
        steps, least, mean, most = band(curves)
        colour = f"C{list(dict.fromkeys(names)).index(name)}"
        marker = "o" if steps[0] == steps[-1] else None
        label = f"{name} ({counted(names.count(name), 'run')})"
        axes.plot(steps, mean, color=colour, marker=marker, label=label)
        if marker:
            axes.vlines(steps[0], least[0], most[0], color=colour)
        axes.fill_between(steps, least, most, color=colour, alpha=0.2, linewidth=0)
    # The interval of two or three runs is often far wider than the curves, so it may be cut off.
    values = np.concatenate([curve[1] for curves in groups.values() for curve in curves])
    (low, high), room = axes.get_ylim(), np.ptp(values) / 2 or np.inf
    axes.set_ylim(max(low, values.min() - room), min(high, values.max() + room), auto=None)


def band(curves: Sequence[Array]) -> tuple[Array, Array, Array, Array]:
    """A run that ended early keeps its last value, or the mean would jump as runs drop out."""
    steps = np.linspace(min(c[0, 0] for c in curves), max(c[0, -1] for c in curves), _POINTS)
    values = np.array([np.interp(steps, *curve) for curve in curves])
    margin = intervals.margin(values.std(axis=0, ddof=1), len(curves)) if len(curves) > 1 else 0
    mean = values.mean(axis=0)
    return steps, mean - margin, mean, mean + margin


def _column(run_dirs: Sequence[Path], key: str) -> str:
    logs = folder.EPISODES, folder.EVALUATIONS, folder.METRICS
    found = {name for run_dir in run_dirs for log in logs for name in columns_of(run_dir / log)}
    kinds = INFO, LAST_INFO, VIOLATIONS, OFFSET, ACTION_CHANGE
    known = [*_EPISODE_COLUMNS, *sorted(x for x in found if x.startswith(kinds))]
    if (column := next((x for x in (key, INFO + key) if x in known), None)) is None:
        choices = ", ".join(x.removeprefix(INFO) for x in known)
        raise UsageError(f"--y cannot be {key!r}. These runs have {choices}.")
    return column


def _y_label(column: str) -> str:
    if column.startswith(LAST_INFO):
        return f"{column.removeprefix(LAST_INFO)} at an episode's end"
    if column.startswith(VIOLATIONS):
        return f"steps that break the limit on {column.removeprefix(VIOLATIONS)}"
    if column.startswith(OFFSET):
        return f"offset of {column.removeprefix(OFFSET)}"
    return _EPISODE_COLUMNS.get(column, f"{column.removeprefix(INFO)}, mean over steps")


def _file_stem(column: str, usual: str) -> str:
    return usual if column == "return" else re.sub(r"\W+", "_", column)


def comparison_file(run_dir: Path, key: str) -> Path:
    stem = _file_stem(key, "")
    return run_dir / folder.PLOTS / f"Comparison{'_' * bool(stem)}{stem}.png"


def _baseline(run_dirs: Sequence[Path], column: str) -> float | None:
    levels = []
    for run_dir in run_dirs:
        with contextlib.suppress(UsageError):
            summary = storage.read_json(run_dir / folder.SUMMARY)
            known = {"return": summary["baseline_return"]}
            for key, figures in summary["baseline_info"].items():
                known |= {INFO + key: figures["mean"], LAST_INFO + key: figures["last"]}
            known[ACTION_CHANGE] = summary.get("baseline_action_change")
            for prefix in (VIOLATIONS, OFFSET):
                own = summary.get(f"baseline_{prefix.rstrip('/')}", {})
                known |= {prefix + name: value for name, value in own.items()}
            levels.append(known.get(column))
    scored = [level for level in levels if level is not None]
    return float(np.mean(scored)) if scored else None


def labels(configs: Sequence[dict[str, Any]]) -> list[str]:
    """Each label names the settings in which its run differs from others of the same kind."""
    keys = [key for key in dict.fromkeys(itertools.chain(*configs)) if key not in _INCIDENTAL]
    workflows = {config["workflow"] for config in configs if not plays_at_random(config)}
    names = []
    for config in configs:
        same_kind = [c for c in configs if all(c.get(key) == config.get(key) for key in _MAIN_KEYS)]
        own = ((key, config[key]) for key in keys if key in config)
        differing = [key for key, x in own if any(c.get(key, x) != x for c in same_kind)]
        if len(workflows) > 1 and not plays_at_random(config):
            differing.insert(0, "workflow")
        names.append(", ".join([title(config), *(f"{key} {config.get(key)}" for key in differing)]))
    return names


def _finish(figure: Figure, heading: str, path: Path, columns: int) -> Path:
    figure.axes[0].set_xlim(left=0)
    figure.axes[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    return save_figure(figure, heading, path, columns)


def _window(episodes: int) -> int:
    return max(1, min(episodes // 4, max(20, episodes // 50)))


def _running_mean(values: Array) -> Array:
    ends = np.arange(1, len(values) + 1)
    starts, totals = np.maximum(ends - _window(len(values)), 0), np.cumsum([0, *values])
    return (totals[ends] - totals[starts]) / (ends - starts)
