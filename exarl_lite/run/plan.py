"""What was asked for, worked out into what to run. Every rank does this for itself."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from exarl_lite.agents.configure import configure
from exarl_lite.config.files import RUN_FILE, plain
from exarl_lite.config.resolve import Request
from exarl_lite.config.settings import STOP_RULES, Settings
from exarl_lite.envs.description import EnvDescription
from exarl_lite.errors import UsageError
from exarl_lite.run import checkpoints
from exarl_lite.run.checkpoints import Manifest
from exarl_lite.run.output import folder
from exarl_lite.seeding import Stream, derive_seed
from exarl_lite.workflows.ranks import Ranks

_DEFAULT_TOTAL_STEPS = 500_000
_MAY_MOVE = ("agent", "model_type", "custom_model")  # as code; the model itself is checked


class Plan(NamedTuple):
    settings: Settings
    notices: list[str]
    ranks: Ranks
    run_dir: Path | None = None  # of a run that is resumed
    manifest: Manifest | None = None  # of its checkpoint, unless it was killed before the first

    @property
    def reseeded(self) -> Settings:
        """For envs, exploration and sampling, which must not repeat what they did before."""
        if self.manifest is None or not self.manifest.counters.env_steps:
            return self.settings
        seed = derive_seed(self.settings.seed, Stream.RESUME, self.manifest.number)
        return self.settings.model_copy(update={"seed": seed})

    def has_changed(self, *keys: str) -> bool:
        """Since the checkpoint."""
        stored = {} if self.manifest is None else self.manifest.settings
        return any(key in stored and stored[key] != self._plain(key) for key in keys)

    def _plain(self, key: str) -> Any:
        return plain(getattr(self.settings, key))


def make_plan(request: Request, world_size: int) -> Plan:
    run_dir, manifest = None, None
    config: Path | dict[str, Any] | None = request.config
    if request.resume is not None:
        run_dir = folder.find_run(request.resume)
        manifest = checkpoints.read_manifest(run_dir)
        config = run_dir / RUN_FILE
        if manifest is not None and not config.is_file():
            config = manifest.settings
    settings, notices, *_ = configure(config, request.overrides, world_size)
    ranks = Ranks(world_size, settings.learner_procs, settings.process_per_env)
    ranks.check()
    plan = Plan(settings, notices, ranks, run_dir, manifest)
    if manifest is not None:
        _refuse_changes(plan, manifest)
        for key in set(manifest.lossy) - request.overrides.keys():
            raise UsageError(f"{key} held Python objects, which are not stored. Give it again.")
    elif run_dir is not None and (run_dir / folder.EPISODES).exists():
        raise UsageError(
            f"{request.resume} has no checkpoint, so it cannot be resumed. Start a new run from "
            f"its policy: --config {request.resume} --warm_start {request.resume}"
        )
    return plan


def _refuse_changes(plan: Plan, manifest: Manifest) -> None:
    stored, fields = manifest.settings, type(plan.settings).model_fields
    changed = [key for key, field in fields.items() if field.frozen and plan.has_changed(key)]
    if bool(manifest.blueprint.weights) != plan.settings.learns:
        changed.append("workflow")
    for key in changed:
        before, now = stored[key], plain(getattr(plan.settings, key))
        if not (key in _MAY_MOVE and ":" in str(before) and ":" in str(now)):
            raise UsageError(
                f"{key} is {now!r}, but the checkpoint was made with {before!r}, and resume cannot "
                "change it. Start a new run; warm_start can give it this one's policy."
            )


def with_stop_rule(settings: Settings, env: EnvDescription) -> Settings:
    if any(getattr(settings, rule) is not None for rule in STOP_RULES):
        return settings
    target = env.reward_threshold if settings.eval_episodes else None
    return settings.model_copy(
        update={"total_steps": _DEFAULT_TOTAL_STEPS, "target_return": target}
    )
