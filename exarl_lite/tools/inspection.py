"""Shows what a run has or would have: its model, and its settings."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exarl_lite.agents.catalog import family_of, lineage
from exarl_lite.backend.startup import choose_backend, start_keras
from exarl_lite.config.files import plain
from exarl_lite.config.resolve import resolve
from exarl_lite.envs.serial import describe, open_env
from exarl_lite.errors import UsageError
from exarl_lite.models.summary import summarize
from exarl_lite.policy import policy_files
from exarl_lite.run.assembly import lone_env_arguments, make_network
from exarl_lite.run.output.display import tell


def summary_of_run(path: Path) -> str:
    blueprint, _ = policy_files.load_policy(policy_files.find_policy(path))
    return summarize(blueprint)


def summary_of_settings(config: Path | None, overrides: Mapping[str, Any]) -> str:
    """Builds one env and the real model, so that it shows just what training would get."""
    settings, notices, *_ = resolve(config, overrides, lineage)
    if settings.workflow == "random":
        raise UsageError("The random workflow has no model to summarise.")
    choose_backend(settings.backend, verbose=settings.verbose)
    env = open_env(settings, "env 0", None, **lone_env_arguments(settings))
    with contextlib.closing(env):
        env.reset(settings.seed)
        spec = family_of(settings).plan_model(settings, describe(env))
    for notice in notices:
        tell(notice)
    start_keras()
    return summarize(make_network(settings, spec).blueprint)


def settings_with_origins(config: Path | None, overrides: Mapping[str, Any]) -> str:
    settings, notices, origins, *_ = resolve(config, overrides, lineage)
    for notice in notices:
        tell(notice)
    values = {key: json.dumps(value) for key, value in plain(dict(settings)).items()}
    return "\n".join(f"{key:24}{value:26}  {origins[key]}" for key, value in values.items())
