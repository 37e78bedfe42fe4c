"""The `explain` command: how much of the past a trained policy uses."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from exarl_lite import seeding, storage
from exarl_lite.envs.batched import Ending
from exarl_lite.envs.serial import SerialEnvs
from exarl_lite.errors import UsageError
from exarl_lite.paths import as_typed
from exarl_lite.tools.evaluate import Trained, open_trained
from exarl_lite.tools.explain.ablations import RandomPolicy, TruncatedHistory
from exarl_lite.tools.explain.report import Score, advice, draw, report_lines
from exarl_lite.workflows.stepping import Player, play_episodes, returns_of

KEPT_SHARE = 0.95
_GRID, _ALWAYS_UP_TO = (0, *(2**power for power in range(11))), 8
_Z = 1.96  # standard errors in a 95% interval


def explain(path: Path, episodes: int, overrides: Mapping[str, Any]) -> str:
    """Writes `explain.json` and a plot beside the policy, and returns the report."""
    trained = open_trained(path, overrides, "explain", ("episodes",))
    with trained.envs(min(episodes, trained.config.get("envs_per_actor", 1))) as opened:
        envs, seeds = SerialEnvs(opened), trained.seeds(episodes)

        def play(player: Player) -> list[Ending]:
            seeding.seed_global_generators(seeds[0])
            return play_episodes(player, envs, seeds)

        rng = seeding.generator(seeds[0], seeding.Stream.EXPLORATION)
        full_returns = returns_of(endings := play(trained.network))
        reach = _reach(trained, max(ending.length for ending in endings))
        random_returns = returns_of(play(RandomPolicy(envs.actions, rng)))
        full, random = _score(full_returns), _score(random_returns)
        learned = full.mean - random.mean > math.hypot(full.margin, random.margin)
        curve, surplus = {}, {}
        for k in _GRID:
            ablated = TruncatedHistory(trained.network, k)
            returns = full_returns if k >= reach else returns_of(play(ablated))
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
        "advice": advice(trained, learned, memory_steps, max(curve)),
        "unsure_at": [k for k in unsure if learned and (memory_steps is None or k <= memory_steps)],
        "episodes": episodes,
        "full_memory": full,
        "random": random,
        "last_k_steps": [{"k": k, **kept._asdict()} for k, kept in curve.items()],
    }
    storage.write_report(report := trained.home / "explain.json", storage.as_json(content))
    try:
        picture = draw(trained, curve, full, random, memory_steps)
    except OSError as error:
        raise UsageError(f"Cannot write the plot in {trained.home}: {error.strerror}.") from None
    return "\n".join(
        [*report_lines(content, curve), f"Wrote {as_typed(report)} and {as_typed(picture)}"]
    )


def _score(returns: Sequence[float]) -> Score:
    return Score(statistics.fmean(returns), _Z * statistics.stdev(returns) / len(returns) ** 0.5)


def _reach(trained: Trained, longest: int) -> int:
    """The k from which nothing is hidden from the policy."""
    spec = trained.network.blueprint.spec
    return (
        longest - 1 if trained.network.state_size else spec.use_prev_action or spec.use_prev_reward
    )
