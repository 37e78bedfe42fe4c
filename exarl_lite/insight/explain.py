"""The `explain` command: how much of the past a trained policy uses."""

from __future__ import annotations

import math
import statistics
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from exarl_lite import seeding, storage
from exarl_lite.envs.guard import GuardedEnv
from exarl_lite.errors import UsageError
from exarl_lite.insight.handicaps import Clueless, Forgetful
from exarl_lite.run import folder
from exarl_lite.run.curves import new_figure, save_figure
from exarl_lite.run.progress import as_typed, title
from exarl_lite.run.scoring import Trained, open_trained
from exarl_lite.workflows.evaluation import Player, play_greedily

KEPT_SHARE = 0.95
_GRID, _ALWAYS_UP_TO = (0, *(2**power for power in range(11))), 8
_Z = 1.96  # standard errors in a 95% interval


class Score(NamedTuple):
    mean: float
    margin: float  # half the width of the mean's 95% interval


def explain(path: Path, episodes: int, overrides: Mapping[str, Any]) -> str:
    """Writes `explain.json` and a plot beside the policy, and returns the report."""
    trained = open_trained(path, overrides, "explain", ("episodes",))
    with trained.envs(min(episodes, trained.config.get("envs_per_actor", 1))) as envs:
        seeds, longest = trained.seeds(episodes), 0

        def note_length(env: GuardedEnv) -> None:
            nonlocal longest
            longest = max(longest, env.episode_steps)

        def play(player: Player) -> list[float]:
            seeding.seed_global_generators(seeds[0])
            return play_greedily(player, envs, seeds, note_length)

        rng = seeding.generator(seeds[0], seeding.Stream.EXPLORATION)
        full_returns = play(trained.network)
        reach = _reach(trained, longest)
        random_returns = play(Clueless(envs[0].actions, rng))
        full, random = _score(full_returns), _score(random_returns)
        learned = full.mean - random.mean > math.hypot(full.margin, random.margin)
        curve, surplus = {}, {}
        for k in _GRID:
            returns = full_returns if k >= reach else play(Forgetful(trained.network, k))
            # The three have played the same seeds, so much of their luck cancels out.
            triples = zip(returns, full_returns, random_returns, strict=True)
            surplus[k] = _score([x - r - KEPT_SHARE * (f - r) for x, f, r in triples])
            curve[k] = _score(returns)
            passed = not learned or any(surplus[less].mean >= 0 for less in surplus if less < k)
            if k >= _ALWAYS_UP_TO and (passed or k >= reach):
                break

    memory_steps = next((k for k in curve if surplus[k].mean >= 0), None) if learned else None
    unsure = [k for k in curve if abs(surplus[k].mean) < surplus[k].margin]
    content = {
        "memory_steps": memory_steps,
        "better_than_random": learned,
        "advice": _advice(trained, learned, memory_steps, max(curve)),
        "unsure_at": [k for k in unsure if learned and (memory_steps is None or k <= memory_steps)],
        "episodes": episodes,
        "full_memory": full,
        "random": random,
        "last_k_steps": [{"k": k, **kept._asdict()} for k, kept in curve.items()],
    }
    storage.write_report(report := trained.home / "explain.json", storage.as_json(content))
    try:
        picture = _plot(trained, curve, full, random, memory_steps)
    except OSError as error:
        raise UsageError(f"Cannot write the plot in {trained.home}: {error.strerror}.") from None
    return "\n".join([*_lines(content, curve), f"Wrote {as_typed(report)} and {as_typed(picture)}"])


def _score(returns: Sequence[float]) -> Score:
    return Score(statistics.fmean(returns), _Z * statistics.stdev(returns) / len(returns) ** 0.5)


def _reach(trained: Trained, longest: int) -> int:
    """The k from which nothing is hidden from the policy."""
    spec = trained.network.blueprint.spec
    return (
        longest - 1 if trained.network.state_size else spec.use_prev_action or spec.use_prev_reward
    )


def _advice(trained: Trained, learned: bool, steps: int | None, largest: int) -> str:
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
    length = trained.config.get("trajectory_length")
    if length is None or (steps or least) < length:
        covered = f", and trajectory_length ({length}) covers that" if length else ""
        return f"The policy uses {used}. So it needs its memory{covered}."
    verdict = "is too short" if least >= length else "may be too short"
    return (
        f"The policy uses {used}, but learns from sequences of {length}, so trajectory_length "
        f"{verdict}. Try {2 * (steps or largest)}."
    )


def _lines(content: Mapping[str, Any], curve: Mapping[int, Score]) -> Iterator[str]:
    full, random = content["full_memory"], content["random"]
    yield f"Mean return of {content['episodes']} episodes, with its 95% interval:"
    rows = {
        "random play": random,
        **{f"last {k} steps": x for k, x in curve.items()},
        "all steps": full,
    }
    for name, (mean, margin) in rows.items():
        lead = (mean - random.mean) / (full.mean - random.mean or 1)
        share = f"{lead:5.0%} of the lead" if content["better_than_random"] else ""
        yield f"  {name:16}{mean:9.4g} +- {margin:<8.2g}{share}".rstrip()
    if content["memory_steps"] is not None:
        yield f"memory_steps: {content['memory_steps']}"
    yield textwrap.fill(content["advice"], 96)
    if content["unsure_at"]:
        close = ", ".join(map(str, content["unsure_at"]))
        yield f"It is a close call at k = {close}. More --episodes would settle it."


def _plot(
    trained: Trained, curve: Mapping[int, Score], full: Score, random: Score, steps: int | None
) -> Path:
    figure, axes = new_figure("past steps that the policy sees (k)", "mean return, 95% interval")
    means, margins = zip(*curve.values(), strict=True)
    axes.errorbar(range(len(curve)), means, margins, fmt="o-", capsize=3, label="last k steps")
    for (mean, margin), colour, name in (
        (full, "C2", "all steps"),
        (random, "grey", "random play"),
    ):
        axes.axhline(mean, color=colour, linestyle="--", label=name)
        axes.axhspan(mean - margin, mean + margin, color=colour, alpha=0.15, linewidth=0)
    if steps is not None:
        axes.axvline(
            list(curve).index(steps), color="C1", linestyle=":", label=f"memory_steps: {steps}"
        )
    axes.set_xticks(range(len(curve)), map(str, curve))
    heading = title(trained.config) if trained.config else ""
    return save_figure(figure, heading, trained.home / folder.PLOTS / "Memory_plot.png", 4)
