"""The learning table and its curves, from the outcomes of the runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from benchmarks.learning_tasks import Row
from benchmarks.reporting import DOCS, publish, table

_COLUMNS = 3


class Outcome(NamedTuple):
    steps: int  # when the saved policy was taken
    seconds: float
    score: float  # of the saved policy, on fresh episodes
    curve: Sequence[tuple[int, float]]  # the run's own evaluations


Outcomes = Mapping[Row, Sequence[Outcome]]


def write(outcomes: Outcomes, seeds: Sequence[int]) -> None:
    header = (
        *("#", "task", "agent", "config", "mark", "budget", "met", "median steps"),
        f"steps, seeds {', '.join(map(str, seeds))}",
        "fresh scores",
    )
    text = table(header, (_line(row, runs) for row, runs in outcomes.items()))
    one, eight = (median(_to_mark(row, runs)) for row, runs in outcomes.items() if row.number == 12)
    text += f"\n\nRow 12: 8 actors take {eight / one:.2f} times the steps of 1."
    publish("learning.md", "table", text)
    _plot(outcomes)


def _to_mark(row: Row, runs: Sequence[Outcome]) -> list[float]:
    """Infinite for a seed that did not reach the mark within the budget."""
    return [
        run.steps if run.score >= row.task.mark and run.steps <= row.budget else math.inf
        for run in runs
    ]


def _line(row: Row, runs: Sequence[Outcome]) -> tuple[object, ...]:
    steps = _to_mark(row, runs)
    reached = math.isfinite(median(steps))
    verdict = "yes" if reached else "**no**"
    if row.must_fail:
        verdict = "**did not fail**" if reached else "fails, as it must"
    return (
        *(row.number, row.task.title, row.label, f"`{row.config}`" if row.config else "defaults"),
        *(f"{row.task.mark:g}", _thousands(row.budget), verdict, _thousands(median(steps))),
        ", ".join(map(_thousands, steps)),
        ", ".join(f"{run.score:.3g}" for run in runs),
    )


def _thousands(steps: float) -> str:
    return f"{steps / 1000:,.0f}k" if math.isfinite(steps) else "-"


def _plot(outcomes: Outcomes) -> None:
    panels = [list(rows) for _, rows in itertools.groupby(outcomes, lambda row: row.number)]
    height = math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(4.2 * _COLUMNS, 2.8 * height), layout="constrained")
    for index, rows in enumerate(panels):
        axes = figure.add_subplot(height, _COLUMNS, index + 1)
        for colour, row in enumerate(rows):
            for run in outcomes[row]:
                steps, returns = zip(*run.curve, strict=True)
                style = {"color": f"C{colour}", "linewidth": 1, "alpha": 0.7, "markersize": 4}
                axes.plot(steps, returns, "o-", markevery=[-1], **style)
        axes.axhline(rows[0].task.mark, color="grey", linestyle="--", linewidth=1)
        axes.set_title(f"{rows[0].number}. {rows[0].task.title}", fontsize=10)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        keys = [Line2D([], [], color=f"C{colour}") for colour in range(len(rows))]
        axes.legend(keys, [row.label for row in rows], fontsize=8, loc="lower right")
    figure.supxlabel("env steps")
    figure.supylabel("mean return of greedy evaluation")
    figure.savefig(DOCS / "learning.png", dpi=80)
