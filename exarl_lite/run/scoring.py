"""Plays a saved policy on its env, for a score and perhaps a video."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from exarl_lite.agents.catalog import lineage
from exarl_lite.config.files import RUN_FILE, read_config
from exarl_lite.config.resolve import resolve
from exarl_lite.config.settings import Settings
from exarl_lite.envs.group import open_env
from exarl_lite.envs.guard import GuardedEnv
from exarl_lite.errors import CodeNeededError, UsageError
from exarl_lite.models import policy_files
from exarl_lite.models.loading import load_network
from exarl_lite.models.numpy_network import NumpyNetwork
from exarl_lite.run.video import recording
from exarl_lite.seeding import Stream, derive_seed, seed_global_generators
from exarl_lite.workflows.actor import evaluation_cap
from exarl_lite.workflows.evaluation import play_greedily

_ENV_KEYS = (
    *("env", "env_kwargs", "env_wrappers", "convert_action_type", "action_bins"),
    *("n_steps", "eval_max_steps", "seed"),
)
_CODE_KEYS = ("custom_model", "custom_core")


def score_run(
    path: Path, episodes: int, video: Path | None, overrides: Mapping[str, Any]
) -> list[float]:
    """The return of each greedy episode. None of them was played during training."""
    if unknown := [key for key in overrides if key not in _ENV_KEYS + _CODE_KEYS]:
        raise UsageError(
            f"evaluate does not take --{unknown[0]}. It takes --episodes, --video, and "
            f"{', '.join(_ENV_KEYS + _CODE_KEYS)}."
        )
    folder = policy_files.find_policy(path)
    config = folder.resolve().parent / RUN_FILE
    if not config.is_file() and "env" not in overrides:
        raise UsageError(f"There is no {RUN_FILE} beside {folder} to name the env. Give --env.")
    trained = read_config(config) if config.is_file() else {}
    values = {**trained, **overrides}
    settings, _ = resolve(None, {key: values[key] for key in _ENV_KEYS if key in values}, lineage)
    network = _load(folder, trained, overrides)

    seed_global_generators(derive_seed(settings.seed, Stream.GLOBAL_GENERATORS))
    seeds = [derive_seed(settings.seed, Stream.SCORING, number) for number in range(episodes)]
    with _env_for(network, settings, render=video is not None) as env:
        if video is None:
            return play_greedily(network, [env], seeds)
        with recording(video, env) as watch:
            first = play_greedily(network, [env], seeds[:1], watch)
        return first + play_greedily(network, [env], seeds[1:])


def _load(folder: Path, trained: Mapping[str, Any], overrides: Mapping[str, Any]) -> NumpyNetwork:
    given = {key: overrides[key] for key in _CODE_KEYS if key in overrides}
    try:
        return load_network(folder, **given)
    except CodeNeededError:
        # The run's config names the user's model just as it names their env.
        core = str(trained.get("model_type"))
        named = {
            "custom_model": trained.get("custom_model"),
            "custom_core": core if ":" in core else None,
        }
        return load_network(folder, **named | given)


@contextlib.contextmanager
def _env_for(network: NumpyNetwork, settings: Settings, *, render: bool) -> Iterator[GuardedEnv]:
    kwargs = {"render_mode": "rgb_array"} if render else {}
    with contextlib.closing(open_env(settings, "env 0", evaluation_cap(settings), **kwargs)) as env:
        trained = network.blueprint.spec.env
        for what, expected, given in (
            ("observations", trained.parts, tuple(env.parts)),
            ("actions", trained.actions, env.actions.spec),
        ):
            if expected != given:
                raise UsageError(
                    f"The policy expected {what} of {expected}, but the env has {given}."
                )
        yield env
