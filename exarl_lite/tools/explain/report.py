"""The output of `explain`: advice, a table and a plot."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from exarl_lite.config.values import AUTO
from exarl_lite.intervals import estimate
from exarl_lite.run.output import folder
from exarl_lite.run.output.display import title
from exarl_lite.run.output.figures import new_figure, save_figure
from exarl_lite.run.output.scores import counted
from exarl_lite.tools.trained import Trained


def advice(trained: Trained, learned: bool, steps: int | None, largest: int) -> str:
    if not learned:
        return (
            "This policy is no better than random play, so its use of memory says nothing. Train "
            "for longer, or give more --episodes."
        )
    if not trained.network.state_size and not steps:
        return "This policy has no memory. To see whether the task needs one, train an LSTM too."
    if steps == 0:
        return "The policy does as well without its memory, so an MLP may do."
    if steps is None:
        used, least = f"more than its last {largest} steps", largest + 1
    else:
        used, least = f"its last {steps} steps" if steps > 1 else "the step before", steps // 2 + 1
    if core := trained.network.blueprint.spec.history:  # which learns alike from any sequences
        return f"The policy uses {used}, of the {core.options['memory']} that memory_length shows."
    length = trained.config.get("trajectory_length")
    if length == AUTO:
        return f"The policy uses {used}. So it needs its memory, and learns from whole episodes."
    if length is None or (steps or least) < length:
        covered = f", and trajectory_length ({length}) covers that" if length else ""
        return f"The policy uses {used}. So it needs its memory{covered}."
    verdict = "is too short" if least >= length else "may be too short"
    return (
        f"The policy uses {used}, but learns from sequences of {length}, so trajectory_length "
        f"{verdict}. Try {2 * (steps or largest)}."
    )


def report_lines(content: Mapping[str, Any]) -> Iterator[str]:
    if "last_k_steps" in content:
        yield from _table(content)
    for name, returns in content["returns"].items():
        if 0 < len(returns) < content.get("episodes", math.inf):
            yield f"With {name}, {counted(len(returns), 'episode')} ended: {estimate(returns)}."
    yield textwrap.fill(content["advice"], 96)
    if content.get("unsure_at"):
        close = ", ".join(map(str, content["unsure_at"]))
        yield f"It is a close call at k = {close}. More --episodes would settle it."
    yield f"Spent {content['simulator_steps']:,} simulator steps."


def _table(content: Mapping[str, Any]) -> Iterator[str]:
    full, random, crashes = content["full_memory"], content["random"], content["crashes"]
    yield f"Mean return of {content['episodes']} episodes, with its 95% interval:"
    rows = [("random play", *random, crashes["random"])]
    for x in content["last_k_steps"]:
        rows.append((f"last {x['k']} steps", x["mean"], x["margin"], x["crashes"]))
    for name, mean, margin, crashed in [*rows, ("all steps", *full, crashes["full_memory"])]:
        lead = (mean - random.mean) / (full.mean - random.mean or 1)
        share = f"{lead:5.0%} of the lead" if content["better_than_random"] else ""
        yield (
            f"  {name:16}{mean:9.4g} +- {margin:<8.2g}{share}".rstrip()
            + f", {crashed} crashed" * bool(crashed)
        )
    if content["memory_steps"] is not None:
        yield f"memory_steps: {content['memory_steps']}, the least k that keeps 95% of the lead"
    if (enough := content["full_memory_steps"]) is not None:
        yield f"full_memory_steps: {enough}, the least k that cannot be told from all steps"


def draw(trained: Trained, content: Mapping[str, Any]) -> Path:
    curve = {x["k"]: (x["mean"], x["margin"]) for x in content["last_k_steps"]}
    figure, axes = new_figure("past steps that the policy sees (k)", "mean return, 95% interval")
    means, margins = zip(*curve.values(), strict=True)
    axes.errorbar(range(len(curve)), means, margins, fmt="o-", capsize=3, label="last k steps")
    for key, colour, name in ("full_memory", "C2", "all steps"), ("random", "grey", "random play"):
        mean, margin = content[key]
        axes.axhline(mean, color=colour, linestyle="--", label=name)
        axes.axhspan(mean - margin, mean + margin, color=colour, alpha=0.15, linewidth=0)
    for key, colour, style in ("memory_steps", "C1", ":"), ("full_memory_steps", "C3", (0, (6, 6))):
        if (k := content[key]) is not None:
            axes.axvline(list(curve).index(k), color=colour, linestyle=style, label=f"{key}: {k}")
    axes.set_xticks(range(len(curve)), map(str, curve))
    heading = title(trained.config) if trained.config else ""
    return save_figure(figure, heading, trained.report_dir / folder.PLOTS / "Memory_plot.png", 3)
