"""The learning table and its curves, from the outcomes of the runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from benchmarks.learning_tasks import Row
from benchmarks.reporting import DOCS, publish, spread, table, verdict

_COLUMNS = 3
_HEADER = (
    *("#", "task", "agent", "config", "mark", "budget", "median steps"),
    *("steps, from seed 0 up", "fresh scores", "median seconds"),
)
_MEMORY_HEADER = (
    *("#", "task", "agent", "random play", "published", "median"),
    *("fresh scores, from seed 0 up", "their steps", "seconds"),
)


class Outcome(NamedTuple):
    steps: int  # when the saved policy was taken
    seconds: float  # that the whole run took of one core
    score: float  # of the saved policy, on fresh episodes
    baseline: float | None  # on the same episodes
    curve: Sequence[tuple[int, float]]  # the run's own evaluations
    decile: float | None  # of a taught run: nine training episodes in ten earn at least this
    processor: str
    teacher: float | None = None  # on the fresh episodes, if the baseline is a task's rival


Outcomes = Mapping[Row, Mapping[int, Outcome]]  # and then by seed


def write(name: str, outcomes: Outcomes) -> None:
    lines = [(row, list(runs.values())) for row, runs in outcomes.items()]
    for row, runs in lines:
        print(f"{row.name}: {_verdict(row, runs)}")
    if name == "memory_tasks":
        text = table(_MEMORY_HEADER, itertools.starmap(_memory_line, lines))
    else:
        text = table(_HEADER, itertools.starmap(_line, lines))
    if ranks := [
        median(_to_mark(x, list(outcomes[x].values()))) for x in outcomes if x.number == 12
    ]:
        text += f"\n\nRow 12: 8 actors take {ranks[1] / ranks[0]:.2f} times the steps of 1."
    text += "".join(f"\n\n{sentence}" for sentence in _on_teaching(outcomes))
    publish("learning.md", name, text, (run.processor for _, runs in lines for run in runs))
    _plot(name, outcomes)


def _on_teaching(outcomes: Outcomes) -> Iterator[str]:
    costs = []
    for row, runs in outcomes.items():
        if row.start and (alone := outcomes.get(row._replace(start=None))):
            steps = [median(_to_mark(row, list(x.values()))) for x in (runs, alone)]
            ratio = steps[0] / steps[1]
            yield f"Row {row.number}: with the teacher it takes {ratio:.2f} times the steps."
        elif row.start and row.task.mark is None:
            ratios = [run.decile / (run.teacher or run.baseline) for run in runs.values()]
            costs.append((row.number, row.label, spread(ratios, ".1f")))
    if costs:
        title = "nine training episodes in ten cost at most, as a multiple of the teacher's mean"
        yield table(("#", "agent", title), costs)


def _mark(row: Row, run: Outcome) -> float | None:
    if row.task.mark is None:
        return run.baseline and run.baseline * row.task.times_baseline
    return row.task.mark


def _to_mark(row: Row, runs: Sequence[Outcome]) -> list[float]:
    """Infinite for a seed that did not reach the mark within the budget."""

    def reached(run: Outcome) -> bool:
        mark = _mark(row, run)
        return (mark is None or run.score >= mark) and (
            row.counts_evaluation or run.steps <= row.budget
        )

    return [run.steps if reached(run) else math.inf for run in runs]


def _verdict(row: Row, runs: Sequence[Outcome]) -> str:
    if _mark(row, runs[0]) is None:
        return "no mark"
    reached, needs = sum(map(math.isfinite, _to_mark(row, runs))), row.needs or row.seeds // 2 + 1
    if reached < needs <= reached + row.seeds - len(runs):
        return f"undecided after {len(runs)} of {row.seeds} seeds"
    text = verdict((reached >= needs) != row.must_fail)
    if (chance := row.task.at_random) is not None:
        above = median(run.score for run in runs) >= chance - 0.05
        text += f"; at most 0.05 below random play: {verdict(above)}"
    return text


def _memory_line(row: Row, runs: Sequence[Outcome]) -> tuple[object, ...]:
    known = ("-" if x is None else f"{x:g}" for x in (row.task.at_random, row.task.published))
    scores = [run.score for run in runs]
    return (
        *(row.number, row.task.title.removeprefix("POPGym "), row.label, *known),
        f"**{median(scores):.3f}**" if len(runs) == row.seeds else "-",
        ", ".join(f"{score:.3f}" for score in scores),
        ", ".join(_thousands(run.steps) for run in runs),
        ", ".join(str(run.seconds) for run in runs),
    )


def _line(row: Row, runs: Sequence[Outcome]) -> tuple[object, ...]:
    steps = _to_mark(row, runs)
    mark = "the baseline" if row.task.mark is None else f"{row.task.mark:g}"
    if row.task.times_baseline != 1:
        mark = f"{row.task.times_baseline:g} times {mark}"
    if _mark(row, runs[0]) is None:
        mark = "-"
    config = [f"`{row.config}`"] * bool(row.config) + [f"`{x}` {value}" for x, value in row.flags]
    scores = (
        f"{_figure(run.score)}{'' if run.baseline is None else f' ({_figure(run.baseline)})'}"
        for run in runs
    )
    return (
        *(row.number, row.task.title, row.label, ", ".join(config) or "defaults", mark),
        *(_thousands(row.budget), _thousands(median(steps))),
        *(", ".join(map(_thousands, steps)), ", ".join(scores)),
        round(median(run.seconds for run in runs)),
    )


def _figure(score: float) -> str:
    return f"{score:.3g}" if abs(score) < 999 else f"{score:,.0f}"


def _thousands(steps: float) -> str:
    return f"{steps / 1000:,.{int(steps < 9950)}f}k" if math.isfinite(steps) else "-"


def _plot(name: str, outcomes: Outcomes) -> None:
    panels = [list(rows) for _, rows in itertools.groupby(outcomes, lambda row: row.number)]
    height = math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(4.2 * _COLUMNS, 2.8 * height), layout="constrained")
    for index, rows in enumerate(panels):
        axes = figure.add_subplot(height, _COLUMNS, index + 1)
        for colour, row in enumerate(rows):
            for run in outcomes[row].values():
                steps, returns = zip(*run.curve or [(run.steps, run.score)], strict=True)
                style = {"color": f"C{colour}", "linewidth": 1, "alpha": 0.7, "markersize": 4}
                axes.plot(steps, returns, "o-", markevery=[-1], **style)
        marks = [_mark(rows[0], run) for run in outcomes[rows[0]].values()]
        if known := [mark for mark in marks if mark is not None]:
            axes.axhline(median(known), color="grey", linestyle="--", linewidth=1)
        axes.set_title(f"{rows[0].number}. {rows[0].task.title}", fontsize=10)
        axes.set_xlim(0, 1.05 * axes.dataLim.xmax)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        keys = [Line2D([], [], color=f"C{colour}") for colour in range(len(rows))]
        axes.legend(keys, [row.label for row in rows], fontsize=8, loc="best")
    figure.supxlabel("env steps")
    figure.supylabel("mean return of evaluation")
    figure.savefig(DOCS / f"{name}.png", dpi=80)
