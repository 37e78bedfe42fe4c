"""What `tune` was asked for, worked out and checked."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from exarl_lite import paths
from exarl_lite.agents.configure import configure
from exarl_lite.backend.startup import choose_backend
from exarl_lite.config.files import plain
from exarl_lite.console import tell
from exarl_lite.envs.opening import open_env
from exarl_lite.errors import UsageError
from exarl_lite.seeding import Stream, derive_seed
from exarl_lite.tools.tune.space import examples_of, read_space

_DEFAULT_STEPS, _EXAMPLES = 50_000, 20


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

    def settings_with(self, tuned: Mapping[str, Any]) -> dict[str, Any]:
        """Only what is set, in our own spelling, so that defaults follow what is tuned."""
        resolved = configure(self.config, {**self.overrides, **tuned})
        keys = resolved.chosen - {"seed", "run_id", "quiet", "step_budget"}
        return {key: plain(value) for key, value in resolved.settings if key in keys}


class SearchPlan(NamedTuple):
    """The search, worked out."""

    search: Search
    start: dict[str, Any]
    space: dict[str, Any]
    folder: Path
    seed: int
    say: Callable[[str], None]
    step_budget: int | None  # of the whole search

    def seeds(self, first: int, count: int) -> list[int]:
        return [derive_seed(self.seed, Stream.TUNING, first + i) for i in range(count)]


def plan_search(search: Search, *, speaks: bool) -> SearchPlan:
    s, notices, *_ = configure(search.config, search.overrides)
    if s.learner_procs * s.process_per_env > 1:
        raise UsageError("A trial has one rank, so learner_procs and process_per_env must be 1.")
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
    notices += _idle_keys(search, space)
    choose_backend(s.backend, verbose=s.verbose)
    if speaks:
        # A mistake in the env would fail all trials.
        with contextlib.closing(open_env(s, "env 0", s.n_steps)) as env:
            limit = min(filter(None, (env.max_episode_steps, s.eval_max_steps)), default=0)
            limit *= env.layout.copies * env.repeat
        runs = search.runs
        if s.step_budget and (share := int(s.eval_share * (s.step_budget // runs))) < limit:
            notices.append(
                f"Each of the {runs} runs has {share:,} steps for "
                f"evaluation, and an episode may take {limit:,}. If none fits, the search ends."
            )
        for notice in notices:
            tell(notice)
    folder = (paths.absolute(s.output_dir) / s.experiment_id / (s.run_id or "TUNE")).resolve()
    say = (lambda _: None) if s.quiet else functools.partial(print, flush=True)
    search = search._replace(config=start, overrides={})  # the file may be edited meanwhile
    return SearchPlan(search, start, space, folder, s.seed, say, s.step_budget)


def _idle_keys(search: Search, space: Mapping[str, Any]) -> Iterator[str]:
    unused = []
    for values in examples_of(space, _EXAMPLES):
        with contextlib.suppress(UsageError):  # such a trial will fail, and say why
            unused.append(configure(search.config, {**search.overrides, **values}).unused)
    for key in space:
        if count := sum(key in keys for keys in unused):
            where = "any trial" if count == len(unused) else "some trials"
            yield f"{key} is searched, but has no effect in {where}."


def shown(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {json.dumps(value)}"
        for key, value in values.items()
    )
