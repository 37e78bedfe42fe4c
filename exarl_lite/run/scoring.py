"""Plays a saved policy on its env, for a score and perhaps a video."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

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
from exarl_lite.run.assembly import lone_env_arguments
from exarl_lite.run.video import recording
from exarl_lite.seeding import Stream, derive_seed, seed_global_generators
from exarl_lite.workflows.actor import evaluation_cap
from exarl_lite.workflows.evaluation import play_greedily

_ENV_KEYS = (
    *("env", "env_kwargs", "env_wrappers", "convert_action_type", "action_bins"),
    *("n_steps", "eval_max_steps", "seed", "load_env_module", "load_env_path", "process_per_env"),
)
_CODE_KEYS = ("custom_model", "custom_core")


class Trained(NamedTuple):
    """A saved policy, with what is known of its env."""

    network: NumpyNetwork
    settings: Settings  # only those of the env are the run's
    config: dict[str, Any]  # the run's, if the policy is still in its folder
    home: Path  # the run's folder, or else the policy's

    def seeds(self, episodes: int) -> list[int]:
        """None of these episodes was played during training."""
        seed_global_generators(derive_seed(self.settings.seed, Stream.GLOBAL_GENERATORS))
        return [derive_seed(self.settings.seed, Stream.SCORING, i) for i in range(episodes)]

    @contextlib.contextmanager
    def envs(self, count: int, **kwargs: Any) -> Iterator[list[GuardedEnv]]:
        s, trained = self.settings, self.network.blueprint.spec.env
        kwargs |= lone_env_arguments(s)
        with contextlib.ExitStack() as stack:
            opened = (open_env(s, f"env {i}", evaluation_cap(s), **kwargs) for i in range(count))
            envs = [stack.enter_context(contextlib.closing(env)) for env in opened]
            for what, expected, given in (
                ("observations", trained.parts, tuple(envs[0].parts)),
                ("actions", trained.actions, envs[0].actions.spec),
            ):
                if expected != given:
                    raise UsageError(
                        f"The policy expected {what} of {expected}, but the env has {given}."
                    )
            yield envs


def open_trained(
    path: Path, overrides: Mapping[str, Any], command: str, own_flags: Sequence[str]
) -> Trained:
    if unknown := [key for key in overrides if key not in _ENV_KEYS + _CODE_KEYS]:
        raise UsageError(
            f"{command} does not take --{unknown[0]}. It takes "
            f"{', '.join((*own_flags, *_ENV_KEYS, *_CODE_KEYS))}."
        )
    folder = policy_files.find_policy(path).resolve()
    config = folder.parent / RUN_FILE
    if not config.is_file() and "env" not in overrides:
        raise UsageError(f"There is no {RUN_FILE} beside {folder} to name the env. Give --env.")
    trained = read_config(config) if config.is_file() else {}
    values = {**trained, **overrides}
    settings = resolve(None, {k: values[k] for k in _ENV_KEYS if k in values}, lineage).settings
    home = folder.parent if trained else folder
    return Trained(_load(folder, trained, overrides), settings, trained, home)


def score_run(
    path: Path, episodes: int, video: Path | None, overrides: Mapping[str, Any]
) -> list[float]:
    """The return of each greedy episode."""
    trained = open_trained(path, overrides, "evaluate", ("episodes", "video"))
    seeds = trained.seeds(episodes)
    with trained.envs(1, **({} if video is None else {"render_mode": "rgb_array"})) as envs:
        if video is None:
            return play_greedily(trained.network, envs, seeds)
        with recording(video, envs[0]) as watch:
            first = play_greedily(trained.network, envs, seeds[:1], watch)
        return first + play_greedily(trained.network, envs, seeds[1:])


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
