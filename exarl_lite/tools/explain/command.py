"""The `explain` command: how much of the past a trained policy uses."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from exarl_lite import seeding, storage
from exarl_lite.config.settings import LONGEST_EVALUATION
from exarl_lite.envs.batched import Episode
from exarl_lite.envs.guard import Guard
from exarl_lite.envs.opening import together
from exarl_lite.errors import UsageError
from exarl_lite.intervals import estimate, is_clearly_above, paired_difference
from exarl_lite.paths import as_typed
from exarl_lite.run.output import folder
from exarl_lite.tools.explain.ablations import RandomPolicy, TruncatedHistory
from exarl_lite.tools.explain.report import advice, draw, report_lines
from exarl_lite.tools.trained import Trained, open_trained
from exarl_lite.workflows.stepping import Episodes, Player, crashes_of, returns_of

KEPT_SHARE, _SLIGHT_LOSS = 0.95, 0.01
_GRID, _ALWAYS_UP_TO = (0, *(2**power for power in range(11))), 8


def explain(path: Path, episodes: int, overrides: Mapping[str, Any]) -> str:
    """Writes `explain.json` and a plot beside the policy, and returns the report."""
    trained = open_trained(path, overrides, "explain", ("episodes",))
    meter = trained.source.meter
    copies = (
        1 if math.isfinite(meter.limit) else min(episodes, trained.config.get("envs_per_actor", 1))
    )
    with trained.source.envs(copies, trained.network) as opened:
        episodes = _within_budget(trained, opened[0], episodes)
        envs, seeds = together(opened), trained.source.seeds(episodes)

        def play(player: Player) -> list[Episode] | None:
            seeding.seed_global_generators(seeds[0])
            played = Episodes(player, envs, seeds).play()
            return played.in_order() if played.done else None

        rng = seeding.generator(seeds[0], seeding.Stream.EXPLORATION)
        whole = play(trained.playing(trained.network, seeds[0]))
        by_chance = play(RandomPolicy(envs.actions, rng))
        if whole is None or by_chance is None:
            raise UsageError(
                f"All {meter.steps:,} steps of step_budget went before the policy and random play "
                "had finished their episodes. Raise it, or give fewer --episodes."
            )
        reach = _reach(trained, max(episode.length for episode in whole))
        full_returns, random_returns = returns_of(whole), returns_of(by_chance)
        learned = is_clearly_above(full_returns, random_returns)
        curve, surplus, crashes, enough, ran_out = {}, {}, {}, None, False
        for k in _GRID:
            ablated = trained.playing(TruncatedHistory(trained.network, k), seeds[0])
            if (played := whole if k >= reach else play(ablated)) is None:
                ran_out = True
                break
            returns = returns_of(played)
            # The three have played the same seeds, so much of their luck cancels out.
            triples = zip(returns, full_returns, random_returns, strict=True)
            surplus[k] = estimate([x - r - KEPT_SHARE * (f - r) for x, f, r in triples])
            curve[k], crashes[k] = estimate(returns), crashes_of(played)
            if enough is None and _is_as_good(played, whole):
                enough = k
            passed = any(surplus[less].mean >= 0 for less in surplus if less < k)
            settled = not learned or (passed and enough is not None)
            if k >= _ALWAYS_UP_TO and (settled or k >= reach):
                break
    if not curve:
        raise UsageError(
            f"All {meter.steps:,} steps of step_budget went before any k had been tried. Raise it."
        )

    memory_steps = next((k for k in curve if surplus[k].mean >= 0), None) if learned else None
    enough = enough if learned else None
    if enough is not None and memory_steps is not None:  # few episodes can tell nothing apart
        enough = max(enough, memory_steps)
    unsure = [k for k in curve if abs(surplus[k].mean) < surplus[k].margin]
    full, random = estimate(full_returns), estimate(random_returns)
    content = {
        "memory_steps": memory_steps,
        "full_memory_steps": enough,
        "better_than_random": learned,
        "advice": f"step_budget ran out after k = {max(curve)}, so there is no advice. Raise it."
        if ran_out and learned and enough is None
        else advice(trained, learned, enough, max(curve)),
        "unsure_at": [k for k in unsure if learned and (memory_steps is None or k <= memory_steps)],
        "episodes": episodes,
        "full_memory": full,
        "random": random,
        "last_k_steps": [{"k": k, **x._asdict(), "crashes": crashes[k]} for k, x in curve.items()],
        "crashes": {"full_memory": crashes_of(whole), "random": crashes_of(by_chance)},
        "simulator_steps": meter.steps,
    }
    storage.write_report(report := trained.home / "explain.json", storage.as_json(content))
    try:
        picture = draw(trained, curve, full, random, memory_steps, enough)
    except OSError as error:
        raise UsageError(f"Cannot write the plot in {trained.home}: {error.strerror}.") from None
    return "\n".join(
        [*report_lines(content, curve), f"Wrote {as_typed(report)} and {as_typed(picture)}"]
    )


def _within_budget(trained: Trained, env: Guard, episodes: int) -> int:
    """Says what it will cost, and returns the episodes for each player."""
    length = cap = env.max_episode_steps or 1
    copies = env.layout.copies
    with contextlib.suppress(UsageError):
        scored = storage.read_json(trained.home / folder.SUMMARY).get("eval_length")
        length = min(cap, math.ceil(scored or cap))
    grid = [k for k in _GRID if k < _reach(trained, length)]
    least, most = (2 + sum(k <= top for k in grid) for top in (_ALWAYS_UP_TO, math.inf))

    def cost(sets: int, episodes: int) -> int:
        return sets * math.ceil(episodes / copies) * copies * env.repeat * length

    if math.isfinite(budget := trained.source.meter.limit):
        episodes = min(episodes, max(2, int(budget) // cost(most, 1) * copies))
        if cost(least, episodes) > budget and length < LONGEST_EVALUATION:
            raise UsageError(
                f"step_budget is {budget:,}, but explain needs {cost(least, episodes):,} steps "
                f"at least: {least} sets of {episodes} episodes of about {length:,} steps."
            )
    costs = (f"{min(budget, cost(sets, episodes)):,}" for sets in (least, most))
    print(
        f"This will take about {' to '.join(dict.fromkeys(costs))} simulator steps, in sets of "
        f"{episodes} episodes, if each lasts about {length:,} steps."
        + f" Worse play may last up to {cap:,}." * (length < cap < LONGEST_EVALUATION)
        + " --step_budget caps it." * math.isinf(budget),
        flush=True,
    )
    return episodes


def _is_as_good(played: Sequence[Episode], whole: Sequence[Episode]) -> bool:
    """Whether it cannot be told from full memory. A loss of under 1% is not worth telling."""
    full = returns_of(whole)
    loss = paired_difference(full, returns_of(played))
    slight = max(loss.margin, _SLIGHT_LOSS * abs(statistics.fmean(full)))
    return loss.mean <= slight and crashes_of(played) <= crashes_of(whole)


def _reach(trained: Trained, longest: int) -> int:
    """The k from which nothing is hidden from the policy."""
    spec = trained.network.blueprint.spec
    return (
        longest - 1 if trained.network.state_size else spec.use_prev_action or spec.use_prev_reward
    )
