"""The `explain` command: how much of the past a trained policy uses."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from exarl_lite import seeding, storage
from exarl_lite.config.sections import LONGEST_EVALUATION
from exarl_lite.console import tell
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.batched import BatchedEnv, Episode
from exarl_lite.envs.opening import batch_envs
from exarl_lite.errors import UsageError
from exarl_lite.intervals import Estimate, estimate, is_clearly_above, paired_difference
from exarl_lite.paths import for_display
from exarl_lite.run.output import folder
from exarl_lite.tools.explain.ablations import RandomPolicy, TruncatedHistory
from exarl_lite.tools.explain.report import advice, draw, report_lines
from exarl_lite.tools.stopping import StopHandler, stoppable
from exarl_lite.tools.trained import Trained, check_flags, open_trained
from exarl_lite.workflows.stepping import ActingPolicy, Episodes, crashes_of, returns_of

KEPT_SHARE, _SLIGHT_LOSS = 0.95, 0.01
_GRID, _ALWAYS_UP_TO = (0, *(2**power for power in range(11))), 8
_WHOLE, _RANDOM = "all steps", "random play"


class _EpisodeSets:
    """A set of episodes for full memory, for random play and for each k, all on the same seeds."""

    def __init__(self, trained: Trained, stop: StopHandler) -> None:
        self._trained, self._stop = trained, stop
        self.begun: dict[str, Episodes] = {}  # by name
        self.by_k: dict[int, list[Episode]] = {}  # the sets that are complete
        self.is_settled = False  # no more are needed

    def of(self, name: str) -> list[Episode]:
        return self.begun[name].in_order()

    def play(self, envs: BatchedEnv, seeds: Sequence[int]) -> None:
        """Plays sets until the answer is clear, or step_budget is spent."""
        trained = self._trained

        def completes(name: str, policy: ActingPolicy) -> bool:
            self.begun[name] = self._stop.episodes(policy, envs, seeds)
            return self.begun[name].play().done

        rng = seeding.generator(seeds[0], seeding.Stream.EXPLORATION)
        if not (
            completes(_WHOLE, trained.acting(trained.network, seeds[0]))
            and completes(_RANDOM, RandomPolicy(envs.actions, rng))
        ):
            return
        reach = _reach(trained, max(episode.length for episode in self.of(_WHOLE)))
        for k in _GRID:
            name = _WHOLE if k >= reach else f"last {k} steps"
            ablated = trained.acting(TruncatedHistory(trained.network, k), seeds[0])
            if k < reach and not completes(name, ablated):
                return
            self.by_k[k] = self.of(name)
            passed = any(self.surplus(less).mean >= 0 for less in self.by_k if less < k)
            settled = not self.learned or (passed and self.enough is not None)
            if k >= _ALWAYS_UP_TO and (settled or k >= reach):
                break
        self.is_settled = True

    @property
    def learned(self) -> bool:
        return is_clearly_above(returns_of(self.of(_WHOLE)), returns_of(self.of(_RANDOM)))

    @property
    def enough(self) -> int | None:
        """The least k that cannot be told from full memory."""
        return next((k for k, x in self.by_k.items() if _is_as_good(x, self.of(_WHOLE))), None)

    def surplus(self, k: int) -> Estimate:
        """By how much the return at `k` exceeds `KEPT_SHARE` of the lead over random play."""
        sets = map(returns_of, (self.by_k[k], self.of(_WHOLE), self.of(_RANDOM)))
        return estimate([x - r - KEPT_SHARE * (f - r) for x, f, r in zip(*sets, strict=True)])


def explain(
    path: Path, episodes: int, overrides: Mapping[str, Any]
) -> tuple[str, BaseException | None]:
    """Writes `explain.json` and a plot beside the policy.

    Returns the report, and any failure that the caller must raise after printing it.
    """
    check_flags("explain", overrides, "episodes")
    trained = open_trained(path, overrides)
    meter = trained.source.meter
    copies = (
        1 if math.isfinite(meter.limit) else min(episodes, trained.config.get("envs_per_actor", 1))
    )
    with stoppable() as (stop, stack):
        sets = _EpisodeSets(trained, stop)
        with stop.caught(lambda: _write(trained, sets, "It was stopped")):
            opened = stack.enter_context(trained.source.envs(copies, trained.network))
            seeds = trained.source.seeds(_within_budget(trained, opened[0], episodes))
            sets.play(trained.under_control(batch_envs(opened)), seeds)
        if stop.failure is not None and not meter.steps:
            raise stop.failure
        report = _write(trained, sets, "It was stopped" if stop.failure else "step_budget ran out")
    if sets.by_k:
        return report, stop.failure
    too_few = f"All {meter.steps:,} steps of step_budget went before any k had been tried."
    return report, stop.failure or UsageError(f"{too_few} Raise it, or give fewer --episodes.")


def _write(trained: Trained, sets: _EpisodeSets, cause: str) -> str:
    """Returns the report. `cause` is the reason to give if sets are missing."""
    returns = {name: returns_of(sets.of(name)) for name in sets.begun}
    spent = trained.source.meter.steps
    content: dict[str, Any] = {"memory_steps": None, "full_memory_steps": None}
    files = [trained.report_dir / "explain.json"]
    if sets.by_k:
        content = _findings(trained, sets, cause)
    else:
        content["advice"] = f"{cause} before any k had been tried, so there is no advice."
    content |= {"returns": returns, "simulator_steps": spent}
    if not any(returns.values()):  # so an earlier explain.json stays
        return "\n".join(report_lines(content))
    storage.write_report(files[0], storage.as_json(content))
    try:
        files += [draw(trained, content)] if sets.by_k else []
    except OSError as error:
        tell(f"Cannot write the plot in {trained.report_dir}: {error.strerror}.")
    written = " and ".join(str(for_display(file)) for file in files)
    return "\n".join([*report_lines(content), f"Wrote {written}"])


def _findings(trained: Trained, sets: _EpisodeSets, cause: str) -> dict[str, Any]:
    whole, by_chance, learned = sets.of(_WHOLE), sets.of(_RANDOM), sets.learned
    surplus, largest = {k: sets.surplus(k) for k in sets.by_k}, max(sets.by_k)
    memory_steps = next((k for k, x in surplus.items() if x.mean >= 0), None) if learned else None
    enough = sets.enough if learned else None
    if enough is not None and memory_steps is not None:  # with few episodes, any k looks enough
        enough = max(enough, memory_steps)
    unsure = [k for k, x in surplus.items() if abs(x.mean) < x.margin]
    return {
        "memory_steps": memory_steps,
        "full_memory_steps": enough,
        "better_than_random": learned,
        "advice": f"{cause} after k = {largest}, so there is no advice."
        if not sets.is_settled and learned and enough is None
        else advice(trained, learned, enough, largest),
        "unsure_at": [k for k in unsure if learned and (memory_steps is None or k <= memory_steps)],
        "episodes": len(whole),
        "full_memory": estimate(returns_of(whole)),
        "random": estimate(returns_of(by_chance)),
        "last_k_steps": [
            {"k": k, **estimate(returns_of(x))._asdict(), "crashes": crashes_of(x)}
            for k, x in sets.by_k.items()
        ],
        "crashes": {"full_memory": crashes_of(whole), "random": crashes_of(by_chance)},
    }


def _within_budget(trained: Trained, env: EnvAdapter, episodes: int) -> int:
    """Prints what the command will cost, and returns the number of episodes per set."""
    length = cap = env.max_episode_steps or 1
    copies = env.layout.copies
    with contextlib.suppress(UsageError):
        scored = storage.read_json(trained.report_dir / folder.SUMMARY)["eval_length"]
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
    """Whether the loss against full memory is within its 95% interval, or under 1%."""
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
