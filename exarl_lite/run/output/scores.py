"""The scores of a set of episodes, as figures and as sentences."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from exarl_lite import intervals
from exarl_lite.envs import info
from exarl_lite.envs.batched import Episode
from exarl_lite.envs.control.measures import ACTION_CHANGE, OFFSET, means_of
from exarl_lite.workflows.coordination.candidates import (
    FinalEpisodes,
    beyond_limits,
    faults_at_limits,
    shutdowns_of,
    violations_of,
)
from exarl_lite.workflows.stepping import crashes_of, returns_of


def info_of(episodes: Sequence[Episode]) -> dict[str, dict[str, float]]:
    return dict(list(info.summed_up(x.info for x in episodes).items())[: info.MOST_KEYS])


def measures_of(episodes: Sequence[Episode], prefix: str = "") -> dict[str, Any]:
    sums = [x.measures for x in episodes]
    return {
        f"{prefix}violations": violations_of(episodes),
        f"{prefix}action_change": means_of(sums).get(ACTION_CHANGE),
        f"{prefix}offset": means_of(sums, OFFSET),
    }


def figures(final: FinalEpisodes) -> dict[str, Any]:
    own, others, horizon = final
    returns = returns_of(own)
    if len(others) < len(own):  # the baseline was stopped before it had played them all
        others = ()
    gain = intervals.paired_difference(returns, returns_of(others)) if others else None
    shut_down = shutdowns_of(own, others[: len(own)]) if others else [None, None]
    return {
        "eval_return": fmean(returns) if own else None,
        "eval_return_std": pstdev(returns) if own else None,
        "eval_episodes": len(own),
        "eval_crashes": crashes_of(own),
        "eval_length": fmean(x.length for x in own) if own else None,
        "eval_terminated": fmean(x.terminated for x in own) if own else None,
        "eval_horizon": horizon or None,
        "eval_each": [
            {"return": x.episode_return, "crashed": x.crash is not None, "terminated": x.terminated}
            for x in own
        ],
        "eval_shutdowns": shut_down[0],
        "eval_info": info_of(own),
        **measures_of(own, "eval_"),
        "baseline_return": fmean(returns_of(others)) if others else None,
        "baseline_crashes": crashes_of(others) if others else None,
        "baseline_shutdowns": shut_down[1],
        "baseline_info": info_of(others),
        **measures_of(others, "baseline_"),
        "baseline_difference": gain and gain.mean,
        "baseline_difference_interval": gain and gain.interval,
    }


def broken_limits(summary: Mapping[str, Any], whose: str = "eval") -> list[str]:
    """The limits that were broken on more than `limit_share` of the steps."""
    return [x for x, y in summary[f"{whose}_violations"].items() if y > summary["limit_share"]]


def _more_violations(summary: Mapping[str, Any]) -> float:
    """How much further the policy is beyond `limit_share` than the baseline.

    It is 0 if the side that keeps the limits better owes that to its shutdowns.
    """
    sides = "eval", "baseline"
    beyond = [beyond_limits(summary[f"{x}_violations"], summary["limit_share"]) for x in sides]
    own, others = faults_at_limits(beyond, [summary.get(f"{x}_shutdowns") or 0 for x in sides])
    more = beyond[0] - beyond[1]
    return more if more * (own - others) > 0 else 0


def loses_to_baseline(summary: Mapping[str, Any]) -> bool:
    if summary["baseline_return"] is None:
        return False
    more_crashes = summary["eval_crashes"] - summary["baseline_crashes"]
    return (more_crashes, _more_violations(summary), -summary["baseline_difference"]) >= (0, 0, 0)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def score_lines(summary: Mapping[str, Any], *, learns: bool) -> Iterator[str]:
    if summary["eval_return"] is None:
        return
    mean, deviation = number(summary["eval_return"]), number(summary["eval_return_std"])
    score = f"{mean} +- {deviation} (standard deviation)"
    if not learns:
        episodes = counted(summary["episodes"], "episode")
        yield f"Random play scores {score} on {episodes}{_crashed(summary['eval_crashes'])}."
        return
    way = ", sampling its actions," * (summary["eval_actions"] == "sample")
    if epsilon := summary["eval_epsilon"]:
        way = f", sampling with an epsilon of {epsilon:g},"
    episodes = counted(summary["eval_episodes"], "fresh episode")
    if horizon := summary["eval_horizon"]:
        episodes = f"the first {counted(horizon, 'step')} of {episodes}"
    yield f"The saved policy{way} scores {score} on {episodes}{_crashed(summary['eval_crashes'])}."
    if summary["eval_violations"] and summary["eval_terminated"]:
        yield (
            f"Those episodes last {number(summary['eval_length'])} steps on average, "
            f"and {summary['eval_terminated']:.0%} of them are terminated."
        )
    if summary["baseline_return"] is not None:
        yield from comparison_lines(summary)
    yield from measure_lines(summary)


def comparison_lines(summary: Mapping[str, Any], player: str = "policy") -> Iterator[str]:
    gain, bounds = summary["baseline_difference"], summary["baseline_difference_interval"]
    line, crashes = number(summary["baseline_return"]), summary["baseline_crashes"]
    yield f"The baseline scores {line} on the same episodes{_crashed(crashes)}."
    shown = intervals.Estimate(gain, bounds[1] - gain if bounds else float("inf"))
    verdict = f"the {player} is better" if gain > 0 else "the baseline is better"
    if abs(gain) <= shown.margin:
        verdict = "neither is clearly better"
    if more := _more_violations(summary):
        verdict = f"but the {player if more > 0 else 'baseline'} breaks the limits more often"
    if more := summary["eval_crashes"] - summary["baseline_crashes"]:
        verdict = f"but the {player if more > 0 else 'baseline'} crashes more often"
    yield f"The paired difference is {shown}{', ' if verdict.startswith('but') else ': '}{verdict}."


def measure_lines(summary: Mapping[str, Any], player: str = "policy") -> Iterator[str]:
    """States the limits, the offsets and the change of action, each beside the baseline's."""

    def beside(value: float | None, form: str) -> str:
        return "" if value is None else f" (the baseline: {value:{form}})"

    for name, share in summary["eval_violations"].items():
        other = beside(summary["baseline_violations"].get(name), ".2%")
        verdict = "It is not kept" if name in broken_limits(summary) else "It is kept"
        yield (
            f"The {player} breaks the limit on {name} in {share:.2%} of its steps{other}. "
            f"{verdict}, as limit_share is {100 * summary['limit_share']:g}%."
        )
    for name, offset in summary["eval_offset"].items():
        other = beside(summary["baseline_offset"].get(name), ".3g")
        yield f"The offset of {name} from its set point is {offset:.3g}{other}."
    if (change := summary["eval_action_change"]) is not None:
        other = beside(summary["baseline_action_change"], ".2%")
        yield f"Its action changes by {change:.2%} of its range in a step{other}."


def _crashed(count: int) -> str:
    return f", of which {count:,} crashed the env" * bool(count)
