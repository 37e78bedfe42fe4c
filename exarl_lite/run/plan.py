"""Turns a request into the settings and the checkpoint to run. Every rank does this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

from exarl_lite.agents.configure import configure
from exarl_lite.config import origin
from exarl_lite.config.files import RUN_FILE, Config, plain, stored
from exarl_lite.config.resolve import Request
from exarl_lite.config.settings import DEFAULT_TOTAL_STEPS, Settings
from exarl_lite.envs.description import EnvDescription
from exarl_lite.errors import UsageError
from exarl_lite.run import checkpoints
from exarl_lite.run.checkpoints import Manifest
from exarl_lite.run.output import folder
from exarl_lite.seeding import Stream, derive_seed
from exarl_lite.workflows.journal import files as journal_files
from exarl_lite.workflows.ranks import Ranks

_WORK = ("policy*", "*.csv", folder.SUMMARY)  # files that appear only after the first checkpoint
_WITHOUT_ENV: dict[str, Any] = {
    **dict.fromkeys(("step_budget", "target_return", "baseline")),
    "eval_episodes": 0,
    "envs_per_actor": 1,
    "env_kwargs": {},
    "env_ranges": {},
}
_MAY_MOVE = ("agent", "model_type", "custom_model", "teacher")  # their files may move


class Plan(NamedTuple):
    settings: Settings
    notices: list[str]
    ranks: Ranks
    run_dir: Path | None = None  # of a resumed run
    manifest: Manifest | None = None  # of a resumed run, unless it has no checkpoint yet
    changed_files: Sequence[Path] = ()  # the env's files that changed since the last start
    chosen: Set[str] = frozenset()  # the keys that the user set
    killed_start: int = 0  # the number of the start whose steps are in the journal, if any are

    @property
    def as_run(self) -> Settings:
        """The settings that this start works by, which are not all those that it stores.

        A resumed run has a new seed, so that it does not repeat its episodes. A run without an env
        leaves the settings of envs as they are, for a later start that has one.
        """
        if self.settings.env is None:
            return self.settings.model_copy(update=_WITHOUT_ENV)
        if self.manifest is None or not (self.manifest.counters.env_steps or self.killed_start):
            return self.settings
        seed = derive_seed(self.settings.seed, Stream.RESUME, self.manifest.number)
        if self.killed_start:  # which may have begun from the same checkpoint
            seed = derive_seed(seed, Stream.RESUME, self.killed_start)
        return self.settings.model_copy(update={"seed": seed})

    def has_changed(self, *keys: str) -> bool:
        return not self.changes().keys().isdisjoint(keys)

    def changes(self) -> dict[str, tuple[Any, Any]]:
        """For each setting that has changed: its value in the checkpoint, and now."""
        before = {} if self.manifest is None else self.manifest.settings
        now = stored(self.settings)
        return {key: (before[key], x) for key, x in now.items() if before.get(key, x) != x}


def read_manifest(run_dir: Path) -> Manifest | None:
    manifest = checkpoints.read_manifest(run_dir)
    return manifest and manifest._replace(settings=origin.relocated(manifest.settings, run_dir))


def make_plan(request: Request, world_size: int) -> Plan:
    run_dir, manifest, changed = None, None, []
    config: Path | Config | None = request.config
    if request.resume is not None:
        run_dir = folder.find_run(request.resume)
        manifest, changed = read_manifest(run_dir), origin.changed_files(run_dir)
        config = run_dir / RUN_FILE
        if manifest is not None and not config.is_file():
            config = Config(manifest.settings, is_stored=True)
    settings, notices, _, chosen, _ = configure(config, request.overrides, world_size)
    ranks = Ranks(world_size, settings.learner_procs, settings.process_per_env)
    ranks.check()
    plan = Plan(settings, notices, ranks, run_dir, manifest, changed, chosen)
    if run_dir is not None and manifest is not None:
        if (start := journal_files.read_start(run_dir)) and journal_files.has_steps(run_dir):
            plan = plan._replace(killed_start=start.number)
        _refuse_changes(plan, manifest, request.overrides)
        for key in set(manifest.lossy) - request.overrides.keys():
            raise UsageError(f"{key} held Python objects, which are not stored. Give it again.")
    elif run_dir is not None and any(any(run_dir.glob(name)) for name in _WORK):
        raise UsageError(
            f"{request.resume} has no checkpoint, so it cannot be resumed. Start a new run from "
            f"its policy: --config {request.resume} --warm_start {request.resume}"
        )
    return plan


def _refuse_changes(plan: Plan, manifest: Manifest, given: Mapping[str, Any]) -> None:
    changes, fields = plan.changes(), type(plan.settings).model_fields
    changed = [key for key in changes if fields[key].frozen]
    if "warm_start" in changed and "warm_start" not in given:  # only the first start reads it
        changed.remove("warm_start")
    if bool(manifest.blueprint.weights) != plan.settings.learns:
        changed.append("workflow")
    for key in changed:
        before, now = manifest.settings[key], plain(getattr(plan.settings, key))
        has_moved = key in _MAY_MOVE and ":" in str(before) and ":" in str(now)
        if not (has_moved or (key == "demonstrations" and before and now)):
            raise UsageError(
                f"{key} is {now!r}, but the checkpoint was made with {before!r}, and resume cannot "
                "change it. Start a new run"
                + "; warm_start can give it this one's policy" * (plan.settings.env is not None)
                + "."
            )


def with_stop_rule(settings: Settings, env: EnvDescription) -> Settings:
    if settings.has_stop_rule or settings.env is None:
        return settings
    target = env.reward_threshold if settings.eval_episodes else None
    return settings.model_copy(update={"total_steps": DEFAULT_TOTAL_STEPS, "target_return": target})
