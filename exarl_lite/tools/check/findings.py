"""What is wrong with an env, going by its random play."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import gymnasium
from gymnasium.utils.env_checker import check_env

from exarl_lite.config.settings import Settings
from exarl_lite.envs import interface
from exarl_lite.envs.fmu.env import FMU
from exarl_lite.envs.meter import Meter, OutOfSteps
from exarl_lite.envs.single import SingleEnvAdapter
from exarl_lite.envs.solver.env import Solver
from exarl_lite.envs.spaces import about_bounds
from exarl_lite.errors import EnvOutputError, OldInterfaceError, RunError, UsageError
from exarl_lite.run.output.scores import counted
from exarl_lite.tools.check.probing import ENOUGH_EPISODES, RandomPlay, fingerprint
from exarl_lite.tools.check.scales import about_scales
from exarl_lite.workflows.coordination import early_ends
from exarl_lite.workflows.watchdog import Stuck

ERROR, WARNING = "error", "warning"  # an error would make training fail
STOPPED = "stopped"  # the name of the finding that a signal leaves
_LONG_EPISODE = 20_000
_FAULTS = {
    OldInterfaceError: "old_gym_interface",
    Stuck: "stuck",
    RunError: "refused",
    UsageError: "refused",
}
# Warnings that matter only to other libraries, or that have a finding of their own here.
_IGNORED_WARNINGS = re.compile(
    "infinity|symmetric and normalized|unconventional shape|render|is an image|is different from"
    "|not within the observation space|not in the observation space|share an object"
    "|[Dd]eterministic|random number generator|same seed|expecting numpy array dtype"
)


class Finding(NamedTuple):
    severity: str
    name: str
    message: str


def warning(name: str, message: str) -> Finding:
    return Finding(WARNING, name, message)


def from_failure(error: BaseException) -> Finding:
    if isinstance(error, EnvOutputError):
        return Finding(ERROR, error.kind, str(error))
    for kind, name in _FAULTS.items():
        if isinstance(error, kind):
            return Finding(ERROR, name, str(error))
    where = " ".join(getattr(error, "__notes__", ()))
    return Finding(ERROR, "exception", f"{type(error).__name__}: {error}. {where}".strip())


def survivable(error: BaseException, play: RandomPlay) -> Finding:
    _, name, message = from_failure(error)
    note = f"That came after {play.steps:,} steps. It would use one of the env_restarts."
    return warning(name, f"{message} {note}")


def from_play(play: RandomPlay, env: SingleEnvAdapter, settings: Settings) -> Iterator[Finding]:
    if play.outside_space:
        text = f"An observation is outside its space: {play.outside_space}."
        yield warning("outside_space", text)
    if play.reuses_arrays:
        text = (
            "The env reuses one array for its observations. Training copies them, but wrappers "
            "that keep observations, such as frame stacking, will see them change. Return a copy."
        )
        yield warning("reused_array", text)
    if play.odd_mask:
        text = "An action_mask holds entries other than 0 and 1. Only those above 0 count as legal."
        yield warning("bad_mask", text)
    if play.masks_given and play.masks_missing:
        text = "Some steps or resets give an action_mask and others none. There, all is legal."
        yield warning("bad_mask", text)
    if play.masks_given and env.actions.continuous:
        yield warning("bad_mask", "Box actions are not masked, so action_mask is ignored.")
    for text in interface.pitfalls(env.env):
        yield warning("normalizing_wrapper", text)
    yield from _about_endings(play, env, settings)
    if advice := early_ends.from_rewards(play.rewards_by_episode(), max(settings.discounts)):
        yield warning("early_end_pays", advice)
    for name, text in about_scales(play, env, settings):
        yield warning(name, text)
    for text in about_bounds(env.actions.spec):
        yield warning("huge_bounds", text)


def _about_endings(play: RandomPlay, env: SingleEnvAdapter, s: Settings) -> Iterator[Finding]:
    limit = env.max_episode_steps
    if not limit and env.episode_steps >= max(_LONG_EPISODE, play.steps // 2):
        only_rule = s.n_episodes is not None and not (s.training_steps or s.time_limit)
        yield Finding(
            ERROR if only_rule and not play.episodes else WARNING,
            "never_ends",
            f"An episode did not end in {env.episode_steps:,} random steps. If it never does, no "
            "return is logged and n_episodes is never reached. Set n_steps.",
        )
    elif not limit and len(play.episodes) < ENOUGH_EPISODES:
        cause, fix = "there was time for", "more --seconds"
        if play.ran_out_of_steps:
            cause, fix = "check's share of step_budget allowed", "a larger step_budget"
        yield warning(
            "few_episodes" if play.episodes else "never_ends",
            f"{counted(len(play.episodes), 'episode')} ended in the {counted(play.steps, 'step')} "
            f"that {cause}, too few to judge how they end. Give {fix}.",
        )
    longest = max((episode.length for episode in play.episodes), default=0)
    at_longest = sum(episode == (longest, True) for episode in play.episodes)
    if longest > 1 and at_longest >= max(ENOUGH_EPISODES, len(play.episodes) / 10):
        yield warning(
            "time_limit_as_termination",
            f"{at_longest} of {len(play.episodes)} episodes were terminated at step {longest}, and "
            "none lasted longer. If that is a time limit and not the task's own end, return "
            "truncated and not terminated, or the agent learns wrong values.",
        )


def too_many_envs(s: Settings, actors: int, most: int, length: float) -> Finding:
    envs, steps = actors * s.rows_per_actor, s.training_steps or 0
    ranks = s.learner_procs + max(1, most // s.env_layout.rows) * s.process_per_env
    return warning(
        "too_many_envs",
        f"{envs:,} envs get {steps // envs:,} steps each, and an episode has about {length:,.0f}. "
        "That leaves too few episodes or rounds of updates to learn from. Use at most "
        f"{most:,} envs in all, as with {ranks:,} ranks and envs_per_actor 1, or more steps.",
    )


def from_seeds(env: SingleEnvAdapter, steps: int) -> Iterator[Finding]:
    first = fingerprint(env, 1, 1, steps)
    if fingerprint(env, 1, 1, steps) != first:
        text = "The same seed does not repeat an episode, so no run can be repeated."
        yield warning("seed_does_not_repeat", f"{text} Draw from self.np_random.")
    elif fingerprint(env, 1, 2, steps) != first:
        yield warning(
            "seed_does_not_repeat",
            "The seed alone does not repeat an episode: the env draws from a global generator. "
            "Training seeds those once per rank. Draw from self.np_random.",
        )
    elif all(fingerprint(env, seed, 1, steps) == first for seed in (2, 3, 4)):
        cure = "Call super().reset(seed=seed), and use self.np_random."
        if isinstance(interface.unwrapped(env.env), FMU):
            cure = "In parameters, give a start value, a load or the model's seed as [low, high]."
        yield warning(
            "seed_changes_nothing",
            "The seed changes nothing. Unless the env has no chance in it, every env of a run "
            f"draws the same numbers. {cure}",
        )


def from_gymnasium(env: object, meter: Meter) -> Iterator[Finding]:
    """Runs Gymnasium's checker. That ignores action masks, so the env must have none."""
    if not isinstance(env, gymnasium.Env) or isinstance(env.unwrapped, Solver | FMU):
        return
    errors, step = [], env.unwrapped.step

    def counted_step(action: Any) -> Any:
        if meter.left < 1:
            raise OutOfSteps
        meter.steps += 1
        return step(action)

    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(env.unwrapped, "step", counted_step),
    ):
        warnings.simplefilter("always")
        try:
            check_env(env.unwrapped, skip_render_check=True, skip_close_check=True)
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
    for text in dict.fromkeys([*(str(warning.message) for warning in caught), *errors]):
        if not _IGNORED_WARNINGS.search(text):
            plain = " ".join(re.sub(r"\x1b\[\d+m|WARN: ", "", text).split())
            yield warning("gymnasium", f"Gymnasium's checker says: {plain[:300]}")
