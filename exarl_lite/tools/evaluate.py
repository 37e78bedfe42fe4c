"""The `evaluate` command: a saved policy on its env, for a score and perhaps a video."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from exarl_lite import paths, storage
from exarl_lite.agents.configure import configure
from exarl_lite.config import origin
from exarl_lite.config.files import RUN_FILE, read_config
from exarl_lite.config.settings import Settings
from exarl_lite.console import tell
from exarl_lite.envs.guard import GuardedEnv
from exarl_lite.envs.serial import SerialEnvs, open_env
from exarl_lite.errors import CodeNeededError, UsageError
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.policy import policy_files
from exarl_lite.policy.policy_files import load_network
from exarl_lite.run.assembly import lone_env_arguments
from exarl_lite.seeding import Stream, derive_seed, seed_global_generators
from exarl_lite.workflows.actor import evaluation_cap
from exarl_lite.workflows.stepping import play_episodes, returns_of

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
    for changed in origin.changed_files(folder.parent) if "env" not in overrides else ():
        tell(origin.change_notice(changed))
    values = {**trained, **overrides}
    settings = configure(None, {k: values[k] for k in _ENV_KEYS if k in values}).settings
    home = folder.parent if trained else folder
    return Trained(_load(folder, trained, overrides), settings, trained, home)


def score_run(
    path: Path, episodes: int, video: Path | None, overrides: Mapping[str, Any]
) -> list[float]:
    """The return of each greedy episode."""
    trained = open_trained(path, overrides, "evaluate", ("episodes", "video"))
    seeds, video = trained.seeds(episodes), video and paths.absolute(video)
    with trained.envs(1, **({} if video is None else {"render_mode": "rgb_array"})) as opened:
        envs = SerialEnvs(opened)
        if video is None:
            return returns_of(play_episodes(trained.network, envs, seeds))
        with recording(video, opened[0]) as watch:
            first = play_episodes(trained.network, envs, seeds[:1], watch)
        return returns_of(first + play_episodes(trained.network, envs, seeds[1:]))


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


_DEFAULT_FPS = 30


@contextmanager
def recording(path: Path, env: GuardedEnv) -> Iterator[Callable[[], None]]:
    """Yield a function that adds the env's current frame to the video."""
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise UsageError(f"--video is {path}. Name a .mp4 or .gif file.")
    storage.prepare_new(path)
    try:
        import imageio.v2 as imageio
    except ImportError:
        raise UsageError('--video needs the video extra: pip install ".[video]".') from None
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # frames need no screen, and no sound
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    fps = (getattr(env.env, "metadata", None) or {}).get("render_fps")
    if not (isinstance(fps, numbers.Real) and 0 < float(fps) < math.inf):
        fps = _DEFAULT_FPS
    options: dict[str, Any] = {"fps": fps, "macro_block_size": 2}
    if path.suffix.lower() == ".gif":
        options = {"duration": 1000 / float(fps), "loop": 0}

    with storage.replacing(path) as draft, imageio.get_writer(draft, **options) as writer:

        def add_frame() -> None:
            try:
                frame = env.env.render()
            except (gymnasium.error.DependencyNotInstalled, NotImplementedError) as error:
                raise UsageError(f"--video needs an env that renders: {error!r}.") from None
            if np.ndim(frame) != 3:
                raise UsageError("--video needs render() to return an RGB array, but it does not.")
            writer.append_data(np.asarray(frame, np.uint8))

        yield add_frame
