"""The summary of a model: of a finished run's, or of the one that some settings would build."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from exarl_lite.agents.catalog import family_of, lineage
from exarl_lite.config.resolve import resolve
from exarl_lite.envs.group import describe, open_env
from exarl_lite.models import policy_files
from exarl_lite.models.startup import start_keras
from exarl_lite.models.summary import summarize
from exarl_lite.run.assembly import make_network
from exarl_lite.run.progress import tell


def summary_of_run(path: Path) -> str:
    blueprint, _ = policy_files.load_policy(policy_files.find_policy(path))
    return summarize(blueprint)


def summary_of_settings(config: Path | None, overrides: Mapping[str, Any]) -> str:
    """Builds one env and the real model, so that it shows just what training would get."""
    settings, notices = resolve(config, overrides, lineage)
    with contextlib.closing(open_env(settings, "env 0", None)) as env:
        env.reset(settings.seed)
        spec = family_of(settings.agent).plan_model(settings, describe(env))
    for notice in notices:
        tell(notice)
    start_keras()
    return summarize(make_network(settings, spec).blueprint)
