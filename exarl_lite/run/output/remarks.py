"""The closing lines that say what a run's result means, and what to try next."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from exarl_lite import intervals
from exarl_lite.agents.settings import agent_settings, target_notices
from exarl_lite.config.settings import STOP_RULES, Settings
from exarl_lite.errors import UsageError
from exarl_lite.run.output import folder
from exarl_lite.run.output.logs import read_columns
from exarl_lite.run.output.scores import number
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.coordination.selection import Final
from exarl_lite.workflows.stepping import returns_of

_FEWEST_FOR_A_TREND, _MOST_RECENT = 10, 50  # episodes
_MUCH_SHORTER = 0.75


def on_the_ending(
    s: Settings, counters: Counters, reason: str, *, resumed_in_vain: bool, replays: bool
) -> Iterator[str]:
    if resumed_in_vain and reason in STOP_RULES:
        yield f"The run had reached its {reason} already. To go on, give resume a higher one."
    elif not counters.updates and s.learns:
        yield (
            f"The run ended after {counters.env_steps:,} env steps, before learning began, so its "
            f"policy is {'unchanged' if s.warm_start else 'untrained'}. Run for longer."
        )
    elif replays and s.training_steps is None:  # with total_steps, it was said at the start
        yield from target_notices(agent_settings(s), counters.updates)


def on_the_score(
    s: Settings, counters: Counters, summary: Mapping[str, Any], final: Final | None
) -> Iterator[str]:
    if final is None or not s.learns:
        return
    if s.step_budget and s.eval_episodes and summary["eval_return"] is None:
        yield (
            f"There is no score: no whole episode fits in what eval_share ({s.eval_share:g}) "
            "leaves for evaluation. Raise that or step_budget, or set eval_max_steps."
        )
    elif final.policy and s.baseline is not None and not final.baseline:
        yield "The baseline has no score: eval_share leaves no room for an episode of it."
    elif final.policy and s.has_teacher_as_baseline:
        yield from on_the_teacher(summary)
    with contextlib.suppress(UsageError):
        log = read_columns(Path(summary["run_dir"], folder.EPISODES), "return", "length")
        returns, lengths = log.tolist()
        yield from on_shorter_episodes(returns, lengths)
        are_alike = max(lengths, default=0) <= s.evaluation_cap and not counters.horizon
        if s.eval_actions == "greedy" and final.policy and are_alike:
            yield from on_sampling(returns, returns_of(final.policy))


def on_the_teacher(summary: Mapping[str, Any]) -> Iterator[str]:
    bounds = summary["baseline_difference_interval"]
    if (more_crashes := summary["eval_crashes"] - summary["baseline_crashes"]) < 0:
        return
    if summary["baseline_difference"] <= 0 or more_crashes:
        yield "The saved policy does not beat the teacher. Keep the teacher, or train for longer."
    elif not bounds or bounds[0] <= 0:
        yield "The saved policy does not clearly beat the teacher. Its lead may be chance."


def on_sampling(training: Sequence[float], greedy: Sequence[float]) -> Iterator[str]:
    """`training` has the returns of all its episodes."""
    recent = training[-max(_FEWEST_FOR_A_TREND, min(_MOST_RECENT, len(training) // 4)) :]
    if len(recent) >= _FEWEST_FOR_A_TREND and intervals.is_clearly_above(recent, greedy):
        yield (
            f"Greedy play scores clearly less than the last {len(recent)} episodes of training, "
            f"which sample their actions and average {number(fmean(recent))}. Try --eval_actions "
            "auto or sample; resume takes it too."
        )


def on_shorter_episodes(returns: Sequence[float], lengths: Sequence[float]) -> Iterator[str]:
    """The first episodes of training beside the last: how much of the rise length explains."""
    if len(returns) < _FEWEST_FOR_A_TREND:
        return
    count = max(_FEWEST_FOR_A_TREND // 2, min(_MOST_RECENT, len(returns) // 10))
    (before, after), (long, short) = (
        (fmean(x[:count]), fmean(x[-count:])) for x in (returns, lengths)
    )
    by_length = (short - long) * before / long
    if short < _MUCH_SHORTER * long and 0 < after - before < 2 * by_length:
        yield (
            f"Returns rose from {number(before)} to {number(after)} mainly because episodes got "
            f"shorter, from {number(long)} steps to {number(short)}. If an early end is a failure, "
            "the agent is learning to fail: make that cost more than going on."
        )
