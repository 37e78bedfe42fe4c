"""From measured costs: how fast a layout of ranks will run, and which layout to use."""

from __future__ import annotations

import math
from collections.abc import Iterator, Set
from typing import NamedTuple

from exarl_lite.agents.schedule import schedule_of
from exarl_lite.config.settings import Settings
from exarl_lite.tools.check.timing import Costs
from exarl_lite.workflows.links import SLOW_ROLLOUT
from exarl_lite.workflows.ranks import Ranks

# These costs are assumed, as timing them would need the ranks.
_SECONDS_PER_ROLLOUT = 3e-4  # that a learner needs to receive it
_POLL_DELAY = 1e-3  # the mean delay of a rank that has waited long
_SUM_LATENCY, _SUM_BYTES_PER_SECOND = 8e-4, 1e9  # of an update with several learners
_SHARED_PART_OF_UPDATE = 0.8
_LEAST_SPEEDUP = 1.15
_FEWEST_EPISODES, _FEWEST_ROUNDS = 5, 20  # of each env, over a run


class Forecast(NamedTuple):
    workflow: str
    learners: int
    actors: int
    envs_per_actor: int
    steady_steps_per_second: float  # once it has compiled and warmed up
    steps_per_second: float  # over the whole run, as summary.json counts it
    limited_by: str
    most_useful_actors: int
    learner_mb: float
    actor_mb: float


def forecast(s: Settings, costs: Costs, size: int, cores: float) -> Forecast:
    """`cores` is how many all the ranks have between them."""
    ranks = Ranks(size, s.learner_procs, s.process_per_env)
    stepping = costs.env_step / ranks.per_env + costs.acting[s.envs_per_actor]
    learning = costs.learning * _learners_factor(costs, ranks.learners)
    rate, limit = _rate(s, costs, ranks, learning, cores)
    whole = rate
    if steps := s.training_steps:
        warm_up = min(schedule_of(s).warm_up_steps, steps)
        seconds = warm_up / _rate(s, costs, ranks, 0.0, cores)[0]
        if warm_up < steps:
            seconds += costs.compiling + (steps - warm_up) / rate
        whole = steps / seconds
    return Forecast(
        *(s.workflow, ranks.learners, ranks.actors, s.envs_per_actor, rate, whole, limit),
        most_useful_actors=math.ceil(stepping / (learning + _SECONDS_PER_ROLLOUT / _rollout(s))),
        learner_mb=costs.learner_mb + costs.replay_mb / ranks.learners,
        actor_mb=costs.actor_mb,
    )


def propose(s: Settings, costs: Costs, size: int, fixed: Set[str]) -> Settings:
    """Returns the settings of the fastest layout that keeps the `fixed` keys.

    It proposes fewer envs if the run would have too few episodes or rounds to learn from.
    """

    def speed(candidate: Settings) -> float:
        return forecast(candidate, costs, size, size).steady_steps_per_second

    def has_room(candidate: Settings) -> bool:
        actors = Ranks(size, candidate.learner_procs, s.process_per_env).actors
        return actors * candidate.rows_per_actor <= most_envs(candidate, costs)

    best = s
    if "envs_per_actor" not in fixed and not has_room(s):
        fewer = [s.model_copy(update={"envs_per_actor": x}) for x in sorted(costs.acting)]
        best = next(filter(has_room, reversed(fewer)), fewer[0])
    for change in _changes(s, costs, size, fixed) if has_room(best) else ():
        candidate = best.model_copy(update=change)
        if has_room(candidate) and speed(candidate) > speed(best) * _LEAST_SPEEDUP:
            best = candidate
    if schedule_of(s).replays and "envs_per_actor" not in fixed and size > 1:
        single = best.model_copy(update={"envs_per_actor": 1})  # fewer simulators, longer episodes
        best = single if speed(single) > 0.97 * speed(best) else best
    return best


def most_envs(s: Settings, costs: Costs) -> float:
    """With more envs, each has too few episodes, or the policy too few rounds of updates."""
    if not (s.learns and s.training_steps):
        return math.inf
    schedule = schedule_of(s)
    per_env = _FEWEST_ROUNDS * (1 if schedule.replays else schedule.rollout_length)
    per_env = max(per_env, _FEWEST_EPISODES * math.ceil(costs.episode_length))
    return max(1, s.training_steps // per_env)


def _changes(s: Settings, costs: Costs, size: int, fixed: Set[str]) -> Iterator[dict[str, int]]:
    # Without replay, the number of envs is the batch size, so it is not changed for speed.
    if "envs_per_actor" not in fixed and schedule_of(s).replays:
        yield from ({"envs_per_actor": count} for count in sorted(costs.acting))
    if "learner_procs" not in fixed and s.learns:
        for learners in range(2, min(size // (1 + s.process_per_env), s.batch_size) + 1):
            if (size - learners) % s.process_per_env == 0:
                yield {"learner_procs": learners}


def _rate(
    s: Settings, costs: Costs, ranks: Ranks, learning: float, cores: float
) -> tuple[float, str]:
    """Env steps per second, and what limits them. All the times here are per env step."""
    env, acting = costs.env_step / ranks.per_env, costs.acting[s.envs_per_actor]
    slower = "the env" if env > acting else "the actors' model"
    # Steps of evaluation, for each step of training.
    evaluation = s.eval_episodes * min(costs.episode_length, s.evaluation_cap) / s.eval_interval
    evaluation *= max(s.env_layout.rows / min(s.env_layout.copies, s.eval_episodes or 1), 1)
    if s.step_budget:
        evaluation = min(evaluation, s.eval_share / (1 - s.eval_share))
    overlaps = schedule_of(s).replays
    if ranks.size == 1:
        stepping = (env + acting) * (1 + evaluation)
        seconds = stepping + learning
        if overlaps and (env + acting) * _rollout(s) >= SLOW_ROLLOUT:
            beside = env * (1 + evaluation)  # acting holds Python's lock, as the learner often does
            busy = seconds - beside * (1 - costs.env_cpu_share)
            seconds = max(seconds - min(beside, learning), busy / cores)
        return 1 / seconds, slower if stepping > learning else "the learner"

    rollout, evaluators = _rollout(s), max(1, min(len(ranks.actors_of(0)), s.eval_episodes))
    serving = (_SECONDS_PER_ROLLOUT + costs.message / 2) / rollout
    polling = min(_POLL_DELAY, (env + acting) * rollout / 32) / rollout
    cycle = env + acting + serving + polling + costs.message / 2 / rollout
    learner = learning + serving / ranks.learners
    if s.workflow == "async":
        actors = cycle * (1 + evaluation) / ranks.actors
        limits = {slower: actors, "the learner": learner}
    else:
        actors = cycle * (1 / ranks.actors + evaluation / evaluators)
        both = max(actors, learner) if overlaps else actors + learner
        limits = {slower if actors > learner else "the learner": both}
    busy = (costs.env_step * costs.env_cpu_share + acting) * (1 + evaluation)
    limits["the cores"] = (busy + learner * ranks.learners) / cores
    limit = max(limits, key=limits.__getitem__)
    return 1 / limits[limit], limit


def _rollout(s: Settings) -> int:
    return s.rows_per_actor * schedule_of(s).rollout_length


def _learners_factor(costs: Costs, learners: int) -> float:
    """How long an update takes with several learners, as a share of how long it takes one."""
    if learners == 1:
        return 1.0
    summing = _SUM_LATENCY * math.log2(learners) + 2 * costs.weight_bytes / _SUM_BYTES_PER_SECOND
    return 1 - _SHARED_PART_OF_UPDATE * (1 - 1 / learners) + summing / costs.update
