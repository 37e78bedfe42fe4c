"""The `plot` command: the curves of runs, the predictions of a model, or a recorded episode."""

from __future__ import annotations

import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from exarl_lite import storage
from exarl_lite.config.files import RUN_FILE, read_config
from exarl_lite.errors import UsageError
from exarl_lite.run import seeds
from exarl_lite.run.output import folder
from exarl_lite.run.output.curves import comparison_file, plot_run, plot_runs
from exarl_lite.tools.episode_plot import plot_episode
from exarl_lite.tools.surrogate.learned_model import has_model
from exarl_lite.tools.surrogate.plot import plot_predictions

_MODEL = "model"  # as --y
_FORMATS = (".png", ".svg", ".pdf")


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
            if len(paths) > 1:
                raise UsageError("plot takes one recording, or the folders of runs.")
            return [plot_episode(paths[0], output, key, episode or 0)]
        if episode is not None:
            raise UsageError("--episode is for a file from evaluate --record.")
        runs = list(dict.fromkeys(x for path in paths for x in _runs_in(path)))
        key = key or "return"
        if not runs:
            raise UsageError(f"No run of {paths[0]} has begun, so there is nothing to plot.")
        if len(runs) > 1:
            return [plot_runs(runs, output or comparison_file(runs[0], key), key)]
        has_curve = read_config(runs[0] / RUN_FILE).get("env") is not None
        if (key == _MODEL or not has_curve) and has_model(runs[0]):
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
