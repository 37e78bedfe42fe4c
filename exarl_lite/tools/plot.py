"""The `plot` command: finds the runs, and a place for the picture."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from exarl_lite import storage
from exarl_lite.config.files import RUN_FILE
from exarl_lite.errors import UsageError
from exarl_lite.paths import as_typed
from exarl_lite.run.output import folder
from exarl_lite.run.output.curves import plot_run, plot_runs

_FORMATS = (".png", ".svg", ".pdf")


def draw(paths: Sequence[Path], output: Path | None) -> Path:
    """Without `output`, the picture goes in the first run's `Plots`."""
    runs = list(dict.fromkeys(run for path in paths for run in _runs_in(path)))
    if output is not None and output.suffix.lower() not in _FORMATS:
        raise UsageError(f"--output is {output}, but must end in {', '.join(_FORMATS)}.")
    if output is not None:
        storage.prepare_new(output)
    try:
        if len(runs) == 1:
            return as_typed(plot_run(runs[0], output))
        return as_typed(plot_runs(runs, output or runs[0] / folder.PLOTS / "Comparison.png"))
    except OSError as error:
        raise UsageError(f"Cannot write the plot: {error}. Give another --output.") from None


def _runs_in(path: Path) -> Iterator[Path]:
    """An experiment's folder stands for all its runs."""
    inside = [] if (path / RUN_FILE).exists() else sorted(path.glob(f"*/{RUN_FILE}"))
    return map(folder.find_run, [config.parent for config in inside] or [path])
