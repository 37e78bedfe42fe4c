"""Checks the arguments of `tune`, and makes a plan of them."""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from exarl_lite import paths
from exarl_lite.agents.configure import FITTED_TO_ENV, configure
from exarl_lite.backend.startup import choose_backend
from exarl_lite.config.files import plain
from exarl_lite.config.resolve import Resolved
from exarl_lite.config.settings import Settings
from exarl_lite.console import tell
from exarl_lite.envs.opening import open_env
from exarl_lite.errors import UsageError
from exarl_lite.seeding import Stream, derive_seed
from exarl_lite.tools.tune.space import points_of, read_space, values_of
from exarl_lite.tools.tune.study import DRAWS

_DEFAULT_STEPS, _EXAMPLES = 50_000, 30
_LENGTH_KEYS = ("n_steps", "eval_max_steps", "action_repeat")
_ENV_KEYS = ("env", "env_kwargs", "env_wrappers", "crash_penalty")


class Search(NamedTuple):
    config: Path | dict[str, Any] | None
    overrides: Mapping[str, Any]
    space: Path
    trials: int
    seeds: int  # per trial
    fresh_seeds: int

    @property
    def runs(self) -> int:
        return self.trials * self.seeds + 2 * self.fresh_seeds

    def resolve(self, tuned: Mapping[str, Any]) -> Resolved:
        return configure(self.config, {**self.overrides, **tuned})

    def settings_with(self, tuned: Mapping[str, Any]) -> dict[str, Any]:
        """Returns only the keys that are set, so that defaults follow the tuned values."""
        resolved = self.resolve(tuned)
        keys = resolved.chosen - {"seed", "run_id", "quiet", "step_budget"}
        return {key: plain(value) for key, value in resolved.settings if key in keys}

    def identity(self, tuned: Mapping[str, Any], step_budget: int | None) -> str:
        """A text that is equal for values that give the same run."""
        given = {"step_budget": step_budget}
        try:
            resolved = self.resolve(given | dict(tuned))
            if tuned.keys() & resolved.unused:
                used = {key: x for key, x in tuned.items() if key not in resolved.unused}
                resolved = self.resolve(given | used)
        except UsageError:  # such a trial will fail, and say why
            return json.dumps(tuned, sort_keys=True)
        pinned = sorted(resolved.chosen & FITTED_TO_ENV)  # the env may change the others
        return json.dumps([plain(dict(resolved.settings)), pinned], sort_keys=True)


class SearchPlan(NamedTuple):
    search: Search
    start: dict[str, Any]
    space: dict[str, Any]
    folder: Path
    seed: int
    show: Callable[[str], None]
    step_budget: int | None  # of the whole search

    def seeds(self, first: int, count: int) -> list[int]:
        return [derive_seed(self.seed, Stream.TUNING, first + i) for i in range(count)]


def plan_search(search: Search, *, is_leader: bool) -> SearchPlan:
    s, notices, *_ = search.resolve({})
    if s.learner_procs * s.process_per_env > 1:
        raise UsageError("A trial has one rank, so learner_procs and process_per_env must be 1.")
    if s.env is None:
        raise UsageError("tune needs an env. It would overfit an estimate from logs alone.")
    if not s.eval_episodes:
        raise UsageError("tune goes by evaluation, so it needs eval_episodes and a learning agent.")
    if s.seeds > 1:
        raise UsageError("tune chooses its own seeds. Remove seeds from the config; see --seeds.")
    if not (s.total_steps or s.n_episodes or s.time_limit or s.step_budget):
        search = search._replace(overrides={**search.overrides, "total_steps": _DEFAULT_STEPS})
        notices.append(f"No stop rule gives a trial its budget, so it is {_DEFAULT_STEPS:,} steps.")
    space, start = read_space(search.space, type(s)), search.settings_with({})
    if "step_budget" in space:
        raise UsageError(
            "step_budget caps the whole search, so it cannot be searched. Use total_steps."
        )
    examples = list(_examples(search, space))
    notices += _unused_key_notices(space, examples)
    for key in _varying([x.settings for x in examples], _ENV_KEYS):
        notices.append(
            f"{key} is searched, so each trial is scored on its own env and rewards. The best may "
            "be the easiest env, and not the best way to learn."
        )
    if (count := _different_trials(search, space, s.step_budget)) < search.trials:
        notices.append(f"The space holds only {count} different trials, and none is run twice.")
        search = search._replace(trials=count)
    choose_backend(s.backend, verbose=s.verbose)
    if is_leader:
        # A mistake in the env would fail all trials.
        with contextlib.closing(open_env(s, "env 0", None)) as env:
            own_limit = (env.max_episode_steps or math.inf) * env.repeat
            limit = _longest_episode(s, own_limit) * env.layout.copies
        _refuse_other_lengths([s, *(x.settings for x in examples)], own_limit)
        runs = search.runs
        share = int(s.eval_share * ((s.step_budget or 0) // runs))
        if s.step_budget and share < limit < math.inf:
            notices.append(
                f"Each of the {runs} runs has {share:,} steps for "
                f"evaluation, and an episode may take {limit:,}. If none fits, the search ends."
            )
        for notice in notices:
            tell(notice)
    folder = (paths.absolute(s.output_dir) / s.experiment_id / (s.run_id or "TUNE")).resolve()
    show = (lambda _: None) if s.quiet else functools.partial(print, flush=True)
    search = search._replace(config=start, overrides={})  # the file may be edited meanwhile
    return SearchPlan(search, start, space, folder, s.seed, show, s.step_budget)


def _examples(search: Search, space: Mapping[str, Any]) -> Iterator[Resolved]:
    for point in points_of(space, _EXAMPLES):
        with contextlib.suppress(UsageError):  # such a trial will fail, and say why
            yield search.resolve(values_of(point))


def _unused_key_notices(space: Mapping[str, Any], examples: Sequence[Resolved]) -> Iterator[str]:
    for key in space:
        if count := sum(key in example.unused for example in examples):
            where = "any trial" if count == len(examples) else "some trials"
            yield f"{key} is searched, but has no effect in {where}."


def _varying(settings: Sequence[Settings], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if len({repr(plain(getattr(s, key))) for s in settings}) > 1]


def _different_trials(search: Search, space: Mapping[str, Any], step_budget: int | None) -> int:
    """Counts the different trials in the space, up to the number that was asked for."""
    found = set()
    for point in points_of(space, DRAWS + 10 * search.trials):
        found.add(search.identity(values_of(point), step_budget))
        if len(found) == search.trials:
            break
    return len(found)


def _longest_episode(s: Settings, own_limit: float) -> float:
    """The most simulator steps of a scored episode. `own_limit` is the env's time limit."""
    cap = min(s.n_steps or math.inf, s.eval_max_steps or math.inf)
    return min(own_limit, cap * s.action_repeat)


def _refuse_other_lengths(settings: Sequence[Settings], own_limit: float) -> None:
    if len(lengths := {_longest_episode(s, own_limit) for s in settings}) > 1:
        keys = _varying(settings, _LENGTH_KEYS)
        raise UsageError(
            f"With {' and '.join(keys)} in the space, some runs would be scored on "
            f"{min(lengths):,} simulator steps of an episode and others on more, which cannot be "
            "compared. Take that out of the space, or give all scored episodes one length, by "
            "eval_max_steps or the env's own time limit."
            + " For Stable-Baselines3's n_steps, search rollout_length or return_steps."
            * ("n_steps" in keys)
        )


def format_values(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {json.dumps(value)}"
        for key, value in values.items()
    )
