"""The scores of a set of episodes, as figures and as sentences."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from exarl_lite import intervals
from exarl_lite.envs import info
from exarl_lite.envs.batched import Episode
from exarl_lite.workflows.coordination.candidates import FinalEpisodes
from exarl_lite.workflows.stepping import crashes_of, returns_of


def info_of(episodes: Sequence[Episode]) -> dict[str, dict[str, float]]:
    return dict(list(info.summed_up(x.info for x in episodes).items())[: info.MOST_KEYS])


def figures(final: FinalEpisodes) -> dict[str, Any]:
    own, others, horizon = final
    returns = returns_of(own)
    if len(others) < len(own):  # the baseline was stopped before it had played them all
        others = ()
    gain = intervals.paired_difference(returns, returns_of(others)) if others else None
    return {
        "eval_return": fmean(returns) if own else None,
        "eval_return_std": pstdev(returns) if own else None,
        "eval_episodes": len(own),
        "eval_crashes": crashes_of(own),
        "eval_length": fmean(x.length for x in own) if own else None,
        "eval_terminated": fmean(x.terminated for x in own) if own else None,
        "eval_horizon": horizon or None,
        "eval_each": [{"return": x.episode_return, "crashed": x.crash is not None} for x in own],
        "eval_info": info_of(own),
        "baseline_return": fmean(returns_of(others)) if others else None,
        "baseline_crashes": crashes_of(others) if others else None,
        "baseline_info": info_of(others),
        "baseline_difference": gain and gain.mean,
        "baseline_difference_interval": gain and gain.interval,
    }


def loses_to_baseline(summary: Mapping[str, Any]) -> bool:
    if summary["baseline_return"] is None:
        return False
    more_crashes = summary["eval_crashes"] - summary["baseline_crashes"]
    return bool(more_crashes > 0 or (not more_crashes and summary["baseline_difference"] <= 0))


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
    if summary["baseline_return"] is not None:
        yield from comparison_lines(summary)


def comparison_lines(summary: Mapping[str, Any], player: str = "policy") -> Iterator[str]:
    gain, bounds = summary["baseline_difference"], summary["baseline_difference_interval"]
    line, crashes = number(summary["baseline_return"]), summary["baseline_crashes"]
    yield f"The baseline scores {line} on the same episodes{_crashed(crashes)}."
    shown = intervals.Estimate(gain, bounds[1] - gain if bounds else float("inf"))
    verdict = f"the {player} is better" if gain > 0 else "the baseline is better"
    if abs(gain) <= shown.margin:
        verdict = "neither is clearly better"
    if more := summary["eval_crashes"] - summary["baseline_crashes"]:
        verdict = f"but the {player if more > 0 else 'baseline'} crashes more often"
    yield f"The paired difference is {shown}{', ' if more else ': '}{verdict}."


def _crashed(count: int) -> str:
    return f", of which {count:,} crashed the env" * bool(count)
