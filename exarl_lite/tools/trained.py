"""Opens a saved policy and its env, for the commands that play episodes outside a run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any, NamedTuple

from exarl_lite import paths
from exarl_lite.agents.configure import configure, settings_class
from exarl_lite.config import origin
from exarl_lite.config.files import RUN_FILE, find_config, read_config, read_object
from exarl_lite.config.resolve import check_alone
from exarl_lite.config.settings import Settings
from exarl_lite.console import tell
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.batched import BatchedEnv
from exarl_lite.envs.control.batched import controlled
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.meter import Meter
from exarl_lite.envs.opening import adapt
from exarl_lite.envs.restarts import Restarts
from exarl_lite.envs.sharing.factory import EnvFactory
from exarl_lite.errors import CodeNeededError, UsageError
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.policy import policy_files
from exarl_lite.policy.policy_files import load_network
from exarl_lite.run.assembly import single_rank_env_kwargs
from exarl_lite.seeding import Stream, derive_seed, seed_global_generators
from exarl_lite.workflows.controller import base_action_of
from exarl_lite.workflows.stepping import ActingPolicy, SamplingPolicy, deployed

_ENV_KEYS = (
    *("env", "env_kwargs", "env_wrappers", "convert_action_type", "action_bins"),
    *("n_steps", "eval_max_steps", "seed", "load_env_module", "load_env_path", "process_per_env"),
    *("env_restarts", "crash_penalty", "action_repeat", "actor_timeout", "reward_function"),
    *("limits", "limit_share", "action_rate_limit", "set_points", "log_columns"),
)
_POLICYS_KEYS = ("action_rate_limit", "set_points")  # which are part of a saved policy
_PLAY_KEYS = ("step_budget", "eval_actions", "teacher")  # `_env_source` takes these only from flags
_CODE_KEYS = ("custom_model", "custom_core")


class EnvSource(NamedTuple):
    """Opens a command's envs, which share one meter."""

    settings: Settings  # only the env's settings come from the run
    meter: Meter
    are_the_runs_limits: bool = False  # on the run's env, so training has checked their names

    def seeds(self, episodes: int) -> list[int]:
        """Seeds that training never used."""
        seed_global_generators(derive_seed(self.settings.seed, Stream.GLOBAL_GENERATORS))
        return [derive_seed(self.settings.seed, Stream.SCORING, i) for i in range(episodes)]

    @contextlib.contextmanager
    def envs(
        self, count: int, network: NumpyNetwork | None, /, **kwargs: Any
    ) -> Iterator[list[EnvAdapter]]:
        """A step that fails ends its episode as a crash, whatever `env_restarts` is."""
        s = self.settings
        kwargs |= single_rank_env_kwargs(s)
        instances = EnvFactory(s, tell, several=count > 1, kwargs=kwargs)

        def opened(label: str) -> EnvAdapter:
            restarts = Restarts(
                instances.build, s.env_restarts, label, tell, penalty=s.crash_penalty, scores=True
            )
            env = adapt(restarts.build(), s, label, s.evaluation_cap, restarts)
            env.meter = self.meter
            return instances.watch(env)

        with contextlib.ExitStack() as stack:
            stack.callback(instances.close)
            envs = [
                stack.enter_context(contextlib.closing(opened(f"env {i}"))) for i in range(count)
            ]
            if network is not None:
                _check_spaces(network.blueprint.spec.env, envs[0])
                for env in envs:
                    env.match_model(network.blueprint.spec.env)
            for env in envs:
                env.measure()
                if env.measures is not None and self.are_the_runs_limits:
                    env.measures.accept_names()
            yield envs


def _check_spaces(trained: EnvDescription, env: EnvAdapter) -> None:
    for what, fits, expected, given in (
        ("observations", trained.has_parts(env.parts), trained.own_parts, tuple(env.parts)),
        ("actions", trained.has_actions(env.actions.spec), trained.actions, env.actions.spec),
    ):
        if not fits:
            raise UsageError(f"The policy expected {what} of {expected}, but the env has {given}.")


class Trained(NamedTuple):
    """A saved policy, with what is known of its env."""

    network: NumpyNetwork
    source: EnvSource
    config: dict[str, Any]  # the run's, if the policy is still in its folder
    report_dir: Path  # the run's folder, or else the policy's

    def acting(self, policy: ActingPolicy, seed: int) -> ActingPolicy:
        """Makes `policy` sample its actions if the saved policy does."""
        if not self.network.samples:
            return policy
        return SamplingPolicy(policy, self.network, seed)

    def as_deployed(self, seed: int) -> ActingPolicy:
        return deployed(self.network, seed, samples=self.network.samples)

    def under_control(self, envs: BatchedEnv) -> BatchedEnv:
        """`envs` as the policy sees them, with its rate limit, set points and teacher."""
        control, base_action = self.network.blueprint.spec.env.control, None
        if control.residual:
            if (code := self.source.settings.teacher or self.config.get("teacher")) is None:
                raise UsageError("This policy corrects a controller. Name that one with --teacher.")
            base_action = base_action_of(code, envs)
        return controlled(envs, control, base_action)


def check_flags(command: str, overrides: Mapping[str, Any], *own_flags: str) -> None:
    known = (*_ENV_KEYS, *_PLAY_KEYS, *_CODE_KEYS)
    if unknown := [key for key in overrides if key not in known]:
        raise UsageError(
            f"{command} does not take --{unknown[0]}. It takes {', '.join((*own_flags, *known))}."
        )


def _env_source(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> EnvSource:
    values = {key: x for key, x in config.items() if key in _ENV_KEYS}
    values |= {key: x for key, x in overrides.items() if key not in _CODE_KEYS}
    if values.get("env", "") is None:
        raise UsageError(
            "This run has learned from logs alone, so it has no env. Name one with --env."
        )
    settings = configure(None, values | {"envs_per_actor": 1}).settings
    if settings.eval_actions == "auto":
        raise UsageError("Give --eval_actions greedy or sample. auto is for training.")
    return EnvSource(settings, Meter(settings.step_budget))


def _changes(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> set[str]:
    """Which of env and n_steps the flags give another value than the config has."""

    def value_in(values: Mapping[str, Any], key: str) -> Any:
        return check_alone(settings_class(), key, values[key], Path(RUN_FILE))

    typed = overrides.keys() & {"env", "n_steps"}
    return {x for x in typed if x not in config or value_in(config, x) != value_in(overrides, x)}


def _horizon(folder: Path, changes: Set[str]) -> dict[str, int]:
    """Limits episodes to the length that the policy was scored on, if its env never ends."""
    notes = policy_files.load_notes(folder) if policy_files.is_whole(folder) else {}
    is_known = notes.get("horizon") and not changes
    return {"eval_max_steps": int(notes["horizon"])} if is_known else {}


def open_trained(path: Path, overrides: Mapping[str, Any]) -> Trained:
    folder = policy_files.find_policy(path).resolve()
    has_config = (folder.parent / RUN_FILE).is_file()
    config = read_config(folder.parent / RUN_FILE) if has_config else {}
    network = _load(folder, config, overrides)
    for key in overrides.keys() & _POLICYS_KEYS:
        raise UsageError(f"{key} is part of the saved policy, so only a new run can change it.")
    held = {"action_repeat": network.blueprint.spec.env.action_repeat}
    changes = _changes(config, overrides)
    source = _env_source(config | held | _horizon(folder, changes), overrides)
    if not has_config and "env" not in overrides:
        raise UsageError(f"There is no {RUN_FILE} beside {folder} to name the env. Give --env.")
    for changed in origin.changed_files(folder.parent) if "env" not in changes else ():
        tell(origin.change_notice(changed))
    if "eval_actions" in overrides:
        network.samples = source.settings.eval_actions == "sample"
    source = source._replace(are_the_runs_limits=not overrides.keys() & {"limits", "env"})
    return Trained(network, source, config, folder.parent if config else folder)


def open_envs(path: Path | None, overrides: Mapping[str, Any]) -> EnvSource:
    """The env for a controller. It comes from a run, from a config, or from the flags alone."""
    config: dict[str, Any] = {}
    if path is not None:
        if "format_version" in read_object(file := find_config(path)):
            config = read_config(file)  # a run's config; its agent need not be installed
        else:
            resolved = configure(path, {})
            config = {key: value for key, value in resolved.settings if key in resolved.chosen}
        config |= _horizon(paths.absolute(path) / policy_files.FOLDER, _changes(config, overrides))
    if "env" not in config and "env" not in overrides:
        raise UsageError("evaluate --controller needs --env, or a run or config that names one.")
    return _env_source(config, overrides)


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
