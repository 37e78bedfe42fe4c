"""Shows what a run has or would have: its model, and its settings."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exarl_lite.agents.configure import FITTED_TO_ENV, configure
from exarl_lite.agents.descriptions import schema_text
from exarl_lite.agents.offline.no_simulator import describe_logs
from exarl_lite.backend.startup import choose_backend, start_keras
from exarl_lite.config.files import plain
from exarl_lite.config.settings import Settings
from exarl_lite.console import tell
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.opening import batch_envs, open_env
from exarl_lite.errors import UsageError
from exarl_lite.models.summary import summarize
from exarl_lite.policy import policy_files
from exarl_lite.run.assembly import make_network, single_rank_env_kwargs
from exarl_lite.run.warm_start import plan_new_models


def summary_of_run(path: Path) -> str:
    blueprint, _ = policy_files.load_policy(policy_files.find_policy(path))
    return summarize(blueprint)


def summary_of_settings(config: Path | None, overrides: Mapping[str, Any]) -> str:
    """Builds one env and the real model, so that it shows just what training would get."""
    settings, notices, *_ = configure(config, overrides)
    if not settings.learns:
        raise UsageError("Playing at random needs no model, so there is none to summarise.")
    choose_backend(settings.backend, verbose=settings.verbose)
    specs = plan_new_models(settings, _describe(settings))
    for notice in notices:
        tell(notice)
    start_keras()
    blueprints = {name: make_network(settings, spec).blueprint for name, spec in specs.items()}
    return summarize(blueprints.pop(next(iter(specs))), blueprints)


def _describe(settings: Settings) -> EnvDescription:
    if settings.env is None:
        return describe_logs(settings)
    env = open_env(settings, "env 0", None, **single_rank_env_kwargs(settings))
    with contextlib.closing(env):
        batch_envs([env]).reset([settings.seed])
        return env.describe()


def schema(agent: str | None = None) -> str:
    """The JSON Schema of the built-in keys, and of any that `agent` adds."""
    return schema_text(type(configure(None, {"agent": agent} if agent else {}).settings))


def settings_with_origins(config: Path | None, overrides: Mapping[str, Any]) -> str:
    settings, notices, origins, chosen, _ = configure(config, overrides)
    for key in FITTED_TO_ENV - chosen:  # these are final only once the env is built
        origins[key] += " (a Solver, vector or PettingZoo env may change it)"
    for notice in notices:
        tell(notice)
    values = {key: json.dumps(value) for key, value in plain(dict(settings)).items()}
    return "\n".join(f"{key:23} {value:26}  {origins[key]}" for key, value in values.items())
