"""A run's folder: `<output_dir>/EXP000/RUNnnn`, never one that exists already."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from exarl_lite import storage
from exarl_lite.config.files import RUN_FILE, write_config
from exarl_lite.config.settings import Settings
from exarl_lite.errors import UsageError
from exarl_lite.models.spec import Blueprint
from exarl_lite.models.summary import summarize

EPISODES = "episodes.csv"
EVALUATIONS = "evaluations.csv"
METRICS = "metrics.csv"
_EXPERIMENT = "EXP000"


def check_writable(output_dir: Path) -> None:
    try:
        wanted = (output_dir.expanduser() / _EXPERIMENT).resolve()
        nearest = next(path for path in (wanted, *wanted.parents) if path.exists())
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"output_dir {str(output_dir)!r} cannot be used: {error}.") from None
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"output_dir is {output_dir}, but {nearest} is not a writable folder.")


def create(settings: Settings, blueprint: Blueprint) -> Path:
    try:
        run_dir = _claim((Path(settings.output_dir).expanduser() / _EXPERIMENT).resolve())
    except OSError as error:
        raise UsageError(f"Cannot write to output_dir {settings.output_dir}: {error}.") from None
    write_config(run_dir / RUN_FILE, settings)
    (run_dir / "model.txt").write_text(summarize(blueprint) + "\n", encoding="utf-8")
    return run_dir


def _claim(experiment: Path) -> Path:
    experiment.mkdir(parents=True, exist_ok=True)
    taken = (re.fullmatch(r"RUN(\d+)", path.name) for path in experiment.iterdir())
    number = max((int(match[1]) for match in taken if match), default=-1)
    while True:
        number += 1
        run_dir = experiment / f"RUN{number:03d}"
        try:
            run_dir.mkdir()
        except FileExistsError:  # another run has just taken it
            continue
        return run_dir


def finish(run_dir: Path, settings: Settings, summary: dict[str, Any]) -> None:
    storage.write_json(run_dir / "summary.json", summary)
    from exarl_lite.run.plot import plot_returns  # matplotlib is slow to import

    (run_dir / "Plots").mkdir(exist_ok=True)
    plot_returns(
        run_dir / EPISODES, run_dir / EVALUATIONS, settings, run_dir / "Plots" / "Reward_plot.png"
    )
