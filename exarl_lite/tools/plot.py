"""The `plot` command: the curves of runs, the predictions of a model, or a recorded episode."""

from __future__ import annotations

import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from exarl_lite import storage
from exarl_lite.config.files import RUN_FILE
from exarl_lite.errors import UsageError
from exarl_lite.run import seeds
from exarl_lite.run.output import folder
from exarl_lite.run.output.curves import comparison_file, plot_run, plot_runs
from exarl_lite.run.output.figures import new_figure, save_figure
from exarl_lite.run.output.recorder import INFO
from exarl_lite.tools.surrogate.learned_model import has_model
from exarl_lite.tools.surrogate.plot import plot_predictions
from exarl_lite.trajectory import Array

_MODEL = "model"  # as --y
_FORMATS = (".png", ".svg", ".pdf")
_MOST_LINES, _MOST_INFO_PANELS = 10, 4
_LEAST_SHARE = 0.1  # of a panel's height, for a line that varies
_FLAGS = ("terminated", "truncated", "crashed")


def draw(
    paths: Sequence[Path], output: Path | None, key: str | None = None, episode: int | None = None
) -> list[Path]:
    """Without `output`, the pictures go in the first run's `Plots`, or beside a recording."""
    if output is not None and output.suffix.lower() not in _FORMATS:
        raise UsageError(f"--output is {output}, but must end in {', '.join(_FORMATS)}.")
    if output is not None:
        storage.prepare_output_path(output)
    try:
        if any(path.is_file() and zipfile.is_zipfile(path) for path in paths):
            return [_plot_episode(paths, output, key, episode or 0)]
        if episode is not None:
            raise UsageError("--episode is for a file from evaluate --record.")
        runs = list(dict.fromkeys(x for path in paths for x in _runs_in(path)))
        key = key or "return"
        if not runs:
            raise UsageError(f"No run of {paths[0]} has begun, so there is nothing to plot.")
        if len(runs) > 1:
            return [plot_runs(runs, output or comparison_file(runs[0], key), key)]
        if key == _MODEL and has_model(runs[0]):
            return [plot_predictions(runs[0], output)]
        drawn = [plot_run(runs[0], output, key)]
        if key == "return" and output is None:
            drawn += _plot_model_if_any(runs[0])
        return drawn
    except OSError as error:
        raise UsageError(f"Cannot write the plot: {error}. Give another --output.") from None


def _plot_model_if_any(run_dir: Path) -> list[Path]:
    """The curve needs only the logs, so a model that cannot be read does not fail the command."""
    try:
        return [plot_predictions(run_dir, None)] if has_model(run_dir) else []
    except UsageError as error:
        warnings.warn(f"Only the curve is drawn. {error}", stacklevel=1)
        return []


def _runs_in(path: Path) -> Iterator[Path]:
    """The folder of an experiment, or of several seeds, stands for all its runs."""
    if (path / seeds.FILE).exists():
        return iter(seeds.run_dirs(path))
    inside = [] if (path / RUN_FILE).exists() else sorted(path.glob(f"*/{RUN_FILE}"))
    return map(folder.find_run, [config.parent for config in inside] or [path])


def _plot_episode(paths: Sequence[Path], output: Path | None, key: str | None, number: int) -> Path:
    """A panel for each part of the observation, the action, the reward and some `info`."""
    if len(paths) > 1:
        raise UsageError("plot takes one recording, or the folders of runs.")
    rows = _episode(path := paths[0], number)
    keys = [name for name in rows if name.startswith(INFO)]
    if key is not None and INFO + key not in keys:
        choices = ", ".join(name.removeprefix(INFO) for name in keys) or "none"
        raise UsageError(f"--y cannot be {key!r}. Of info, {path.name} has {choices}.")
    names = [name for name in rows if name.startswith("observation")]
    names += [*_action_names(rows), "reward"]
    names += keys[:_MOST_INFO_PANELS] if key is None else [INFO + key]
    drawn = [panel for name in names for panel in _panels(name, rows[name])]
    figure, *panels = new_figure("step", *(label for label, _ in drawn))
    for axes, (label, values) in zip(panels, drawn, strict=True):
        if (width := values.shape[1]) > _MOST_LINES:
            image = axes.imshow(values.T, aspect="auto", origin="lower", interpolation="nearest")
            figure.colorbar(image, cax=axes.inset_axes((1.01, 0, 0.02, 1)))
            axes.grid(visible=False)
            continue
        for entry, line in enumerate(values.T):
            style = {"drawstyle": "steps-post"} if label.startswith("action") else {}
            marker = "." if len(line) < 3 or np.isnan(line).any() else None
            axes.plot(line, label=f"entry {entry}" * (width > 1), marker=marker, **style)
    ending = next((flag for flag in reversed(_FLAGS) if flag in rows and rows[flag][-1]), "cut off")
    heading = (
        f"{path.name}, episode {number}: return {rows['reward'].sum():.4g}, {ending} after "
        f"{len(rows['reward']):,} steps"
    )
    return save_figure(
        figure, heading, output or path.with_name(f"{path.stem}_episode_{number}.png"), 0
    )


def _action_names(rows: dict[str, Array]) -> list[str]:
    return [name for name in rows if name.startswith("action.")] or ["action"]


def _panels(name: str, rows: Array) -> list[tuple[str, Array]]:
    """Each panel's label and (steps, entries). Entries are split up if one would look flat."""
    label, values = name.replace(INFO, "info: "), rows.reshape(len(rows), -1).astype(float)
    spans = np.ptp(values, axis=0)
    if len(spans) <= _MOST_LINES and any(0 < x < _LEAST_SHARE * np.ptp(values) for x in spans):
        return [(f"{label}[{entry}]", values[:, [entry]]) for entry in range(len(spans))]
    return [(label, values)]


def _episode(path: Path, number: int) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        storage.check_format_version(arrays.pop("format_version").tolist(), path)
        arrays.pop("action_repeat", None)
        own, count = arrays["episode"] == number, arrays["episode"].max() + 1
        rows = {name: x[own] for name, x in arrays.items() if not name.startswith("final_")}
        if missing := {*_action_names(rows), "reward"} - rows.keys():
            raise KeyError(*sorted(missing))
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is not a file from evaluate --record: {error!r}.") from None
    if not own.any():
        raise UsageError(f"--episode is {number}, but {path.name} has 0 to {count - 1}.")
    return rows
