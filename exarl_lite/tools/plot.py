"""The `plot` command: finds the runs, and a place for the picture."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from exarl_lite import storage
from exarl_lite.config.files import RUN_FILE
from exarl_lite.errors import UsageError
from exarl_lite.paths import for_display
from exarl_lite.run import seeds
from exarl_lite.run.output import folder
from exarl_lite.run.output.curves import comparison_file, plot_run, plot_runs
from exarl_lite.tools.recording import plot_episode

_FORMATS = (".png", ".svg", ".pdf")


def draw(
    paths: Sequence[Path], output: Path | None, key: str | None = None, episode: int | None = None
) -> Path:
    """Without `output`, the picture goes in the first run's `Plots`, or beside a recording."""
    if output is not None and output.suffix.lower() not in _FORMATS:
        raise UsageError(f"--output is {output}, but must end in {', '.join(_FORMATS)}.")
    if output is not None:
        storage.prepare_output_path(output)
    try:
        if any(path.is_file() and zipfile.is_zipfile(path) for path in paths):
            return for_display(plot_episode(paths, output, key, episode or 0))
        if episode is not None:
            raise UsageError("--episode is for a file from evaluate --record.")
        runs, key = (
            list(dict.fromkeys(x for path in paths for x in _runs_in(path))),
            key or "return",
        )
        if not runs:
            raise UsageError(f"No run of {paths[0]} has begun, so there is nothing to plot.")
        if len(runs) == 1:
            return for_display(plot_run(runs[0], output, key))
        return for_display(plot_runs(runs, output or comparison_file(runs[0], key), key))
    except OSError as error:
        raise UsageError(f"Cannot write the plot: {error}. Give another --output.") from None


def _runs_in(path: Path) -> Iterator[Path]:
    """The folder of an experiment, or of several seeds, stands for all its runs."""
    if (path / seeds.FILE).exists():
        return iter(seeds.run_dirs(path))
    inside = [] if (path / RUN_FILE).exists() else sorted(path.glob(f"*/{RUN_FILE}"))
    return map(folder.find_run, [config.parent for config in inside] or [path])
