"""The results of `robustness`, as JSON, as a table and as a picture."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from exarl_lite import intervals
from exarl_lite.envs.batched import Episode
from exarl_lite.run.output.display import title
from exarl_lite.run.output.scores import counted, figures, loses_to_baseline, number
from exarl_lite.tools.robustness.cases import DELAY, Case
from exarl_lite.tools.trained import Trained
from exarl_lite.workflows.coordination.candidates import (
    FinalEpisodes,
    beyond_limits,
    merits_of,
    violations_of,
)
from exarl_lite.workflows.stepping import crashes_of, returns_of

_WIDE_RATIO = 30  # of the largest cost to the least, from which the axis is logarithmic


class Outcome(NamedTuple):
    case: Case
    policy: Sequence[Episode]
    baseline: Sequence[Episode]  # empty if there is none
    unfamiliar: float | None  # the share of the policy's steps; None if it knows no range


def worst_first(outcomes: Sequence[Outcome], limit_share: float) -> list[Outcome]:
    merits = merits_of([x.policy for x in outcomes], limit_share)
    return [outcomes[i] for i in sorted(range(len(outcomes)), key=merits.__getitem__)]


def as_json(outcome: Outcome) -> dict[str, Any]:
    case, own, others, unfamiliar = outcome
    return {
        "name": case.name,
        "value": case.value,
        "return": fmean(returns_of(own)),
        "baseline_return": fmean(returns_of(others)) if others else None,
        "violations": violations_of(own),
        "baseline_violations": violations_of(others),
        "unfamiliar": unfamiliar,
        "terminated": sum(x.terminated for x in own),
        "crashes": crashes_of(own),
        "returns": returns_of(own),
        "baseline_returns": returns_of(others),
    }


def _loses(outcome: Outcome, limit_share: float) -> bool:
    summary = figures(FinalEpisodes(outcome.policy, outcome.baseline))
    return loses_to_baseline(summary | {"limit_share": limit_share})


def _cells(outcome: Outcome) -> dict[str, str]:
    case, own, others, unfamiliar = outcome

    def pair(ours: Any, theirs: Any, form: str = "") -> str:
        return f"{ours:{form}}" + (f" ({theirs:{form}})" if others else "")

    means = (number(fmean(returns_of(x))) if x else "" for x in (own, others))
    cells = {"case": str(case), "return": pair(*means)}
    for name, share in violations_of(own).items():
        cells[f"breaks {name}"] = pair(share, violations_of(others).get(name, 0), ".1%")
    cells["terminated"] = pair(sum(x.terminated for x in own), sum(x.terminated for x in others))
    cells["crashed"] = pair(crashes_of(own), crashes_of(others))
    return cells | {"unfamiliar": "-" if unfamiliar is None else f"{unfamiliar:.1%}"}


def lines(outcomes: Sequence[Outcome], limit_share: float) -> Iterator[str]:
    ordered = worst_first(outcomes, limit_share)
    worst, rows = ordered[0], list(map(_cells, ordered))
    beside = (
        f", and the baseline {number(fmean(returns_of(worst.baseline)))}" if worst.baseline else ""
    )
    score = number(fmean(returns_of(worst.policy)))
    yield f"The worst case is {worst.case}: the policy scores {score}{beside}."
    shown = [
        x
        for x in rows[0]
        if any(row[x] not in ("0", "0 (0)", "-") for row in rows) or x == "return"
    ]
    table = [shown, *([row[x] for x in shown] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        yield "  " + "  ".join(x.ljust(y) for x, y in zip(cells, widths, strict=True)).rstrip()
    if any(x.baseline for x in outcomes):
        yield "The baseline's figures, on the same episodes, are in brackets."
        lost = [str(x.case) for x in ordered if _loses(x, limit_share)]
        yield (
            f"The policy does not beat the baseline with {', '.join(lost)}."
            if lost
            else "The policy has the better figures in every case."
        )
    if broken := [
        str(x.case) for x in ordered if beyond_limits(violations_of(x.policy), limit_share)
    ]:
        yield f"It breaks a limit on more than limit_share of its steps with {', '.join(broken)}."


def _group_label(case: Case) -> str:
    if case.is_argument:
        return case.name
    return (
        "delay, in decisions"
        if case.name == DELAY
        else "noise, as a share of each reading's spread"
    )


def draw(trained: Trained, outcomes: Sequence[Outcome], path: Path) -> Path:
    """A row of panels for each thing that was changed, with the worst first."""
    from exarl_lite.run.output.figures import new_grid, save_figure  # matplotlib is slow to import

    share = trained.source.settings.limit_share
    ordered, has_limits = worst_first(outcomes, share), bool(violations_of(outcomes[0].policy))
    labels = list(dict.fromkeys(_group_label(x.case) for x in ordered))
    figure, grid = new_grid(len(labels), 1 + has_limits)
    for label, panels in zip(labels, grid, strict=True):
        own = [x for x in outcomes if _group_label(x.case) == label]
        are_numbers = all(type(x.case.value) in (int, float) for x in own)
        own = sorted(own, key=lambda x: x.case.value) if are_numbers else own
        places = [x.case.value for x in own] if are_numbers else range(len(own))
        for side, colour, marker in (("baseline", "0.5", "s"), ("policy", "C0", "o")):
            played = [getattr(x, side) for x in own]
            if all(played):
                style = {
                    "color": colour,
                    "marker": marker,
                    "linestyle": "-" * are_numbers,
                    "label": side,
                }
                _draw_returns(panels[0], places, played, style)
                if has_limits:
                    panels[1].plot(
                        places, [100 * max(violations_of(x).values()) for x in played], **style
                    )
        if has_limits:
            panels[1].axhline(100 * share, color="C3", linestyle="--", label="limit_share")
        means = [fmean(returns_of(x)) for y in own for x in (y.policy, y.baseline) if x]
        if max(means) < 0 and min(means) < _WIDE_RATIO * max(means):
            panels[0].set_yscale("symlog", linthresh=-max(means) / 2)
            panels[0].set_ylim(2 * min(means), max(means) / 2)
        for axes, name in zip(
            panels, ("mean return", "% of steps that break a limit"), strict=False
        ):
            axes.set(xlabel=label, ylabel=name)
            axes.set_xticks(places, [x.case.shown_value[:20] for x in own], parse_math=False)
    episodes = counted(len(outcomes[0].policy), "episode")
    heading = f"{title(trained.config)}: " * bool(trained.config)
    heading += f"{episodes} in each case, with 95% intervals. The worst case is {ordered[0].case}."
    return save_figure(figure, heading, path, 3)


def _draw_returns(axes: Any, places: Any, played: Sequence[Sequence[Episode]], style: Any) -> None:
    means, margins = np.array([intervals.estimate(returns_of(x)) for x in played]).T
    axes.errorbar(places, means, np.where(np.isfinite(margins), margins, 0), capsize=3, **style)
