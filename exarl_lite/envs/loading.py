"""Builds the env that the user named, in any of the forms that `env` takes."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from exarl_lite import references
from exarl_lite.config.default_env import naming_default_env
from exarl_lite.config.foreign.exarl import ENV_IDS
from exarl_lite.config.sections import EnvSettings
from exarl_lite.config.settings import Settings
from exarl_lite.envs import interface
from exarl_lite.envs.control.ranges import built_by
from exarl_lite.envs.fmu.env import RunDefaults, fmu_defaults, refuse_without_reward
from exarl_lite.envs.solver.env import defaults_of_a_run
from exarl_lite.errors import UsageError

_LACKS_PACKAGE = gymnasium.error.DependencyNotInstalled, ModuleNotFoundError
_NOT_A_GYMNASIUM_ENV = ("must inherit from the gymnasium.Env", "Gym is incompatible")
_FAMILIES = {  # only for the message, when such an id is unknown
    "ALE/": "Atari needs pip install ale-py, and the id as ale_py:ALE/...",
    "popgym-": "POPGym needs pip install popgym, and the id as popgym:popgym-...",
    "MiniGrid-": "MiniGrid needs pip install minigrid, and the id as minigrid:MiniGrid-...",
}


def build_env(settings: Settings, **kwargs: Any) -> Any:
    """Build the env without its wrappers. `kwargs` override `env_kwargs`."""
    env = named_env(settings)
    if settings.load_env_path is not None:
        references.add_search_folder(settings.load_env_path, "load_env_path")
    if settings.load_env_module is not None:
        references.import_source(settings.load_env_module, "load_env_module")
    usual = f"{settings.output_dir}/solvers", settings.actor_timeout, settings.load_env_path
    of_fmus = fmu_defaults(RunDefaults(*usual, settings.reward_function))
    with naming_default_env(settings), defaults_of_a_run(*usual), of_fmus:
        return _build(env, references.copy_arguments(settings.env_kwargs) | kwargs)


def named_env(settings: EnvSettings) -> references.Reference:
    if settings.env is None:
        raise UsageError("This run has no env, as it learns from logs alone. Name one with --env.")
    return settings.env


def whole_env(settings: Settings, build: Callable[..., Any], **kwargs: Any) -> Any:
    """The env with its wrappers and its `env_ranges`. `build` is like `build_env`."""

    def make(**drawn: Any) -> Any:
        return wrap_env(build(**kwargs | drawn), settings)

    return built_by(make, settings.env_kwargs, settings.env_ranges)


def wrap_env(built: Any, settings: EnvSettings) -> Any:
    for entry in settings.env_wrappers:
        wrapper = references.load(entry["wrapper"], "env_wrappers")
        references.check_call(wrapper, "env_wrappers", built, **entry.get("kwargs", {}))
        try:
            built = wrapper(built, **references.copy_arguments(entry.get("kwargs", {})))
        except _LACKS_PACKAGE as error:
            raise _needs_package(f"env_wrappers {references.name_of(wrapper)}", error) from None
    needs = ("observation_space", "action_space", "reset", "step")
    if missing := [name for name in needs if not hasattr(built, name)]:
        raise UsageError(
            f"env {references.name_of(named_env(settings))} gave a {type(built).__name__} without "
            f"{', '.join(missing)}. It must follow Gymnasium's Env interface."
        )
    refuse_without_reward(built)
    return built


def _build(env: references.Reference, kwargs: dict[str, Any]) -> Any:
    if isinstance(env, str):
        source, _, name = env.rpartition(":")
        if not source:
            return _make_registered(name, kwargs)
        if "<" not in name:
            module = references.import_source(source, "env")
            is_python_name = all(word.isidentifier() for word in name.split("."))
            registered = _registered_id(name) is not None or not is_python_name
            if registered and not hasattr(module, name):
                return _make_registered(name, kwargs)
    factory = references.load(env, "env")
    if callable(factory):
        _check_arguments(factory, kwargs)
    else:
        references.check_call(factory, "env")
    try:
        return factory(**kwargs)
    except _LACKS_PACKAGE as error:
        raise _needs_package(f"env {references.name_of(env)}", error) from None


def _check_arguments(factory: Any, kwargs: dict[str, Any]) -> None:
    if "comm" in kwargs and not references.takes_keyword(factory, "comm"):
        raise UsageError(
            "With process_per_env above 1 the env is built with comm=, the communicator of "
            "its ranks, but it takes no such argument. Add one, or set process_per_env to 1."
        )
    unknown = next((x for x in kwargs if not references.takes_keyword(factory, x)), None)
    if unknown is not None and references.takes_keyword(factory, "parameters"):
        name, value = unknown, kwargs[unknown]
        while isinstance(value, dict) and value:  # tank.area arrives as {"tank": {"area": ...}}
            key, value = next(iter(value.items()))
            name += f".{key}"
        raise UsageError(
            f"The env takes no argument {unknown}, only "
            f"{', '.join(inspect.signature(factory).parameters)}. If {name} is one of its "
            f"parameters, then in env_ranges and --vary write parameters.{name}."
        )
    references.check_call(factory, "env_kwargs", **kwargs)


def _make_registered(name: str, kwargs: dict[str, Any]) -> Any:
    name = _registered_id(name) or name
    wanted: str | EnvSpec = name
    if name in ENV_IDS and name not in gymnasium.registry:
        wanted = gymnasium.registry[ENV_IDS[name]]
        name = wanted.id
        kwargs.pop("comm", None)
    try:
        spec = gymnasium.registry.get(name)
        if spec is not None and spec.entry_point is not None:
            entry = spec.entry_point
            creator: Any = load_env_creator(entry) if isinstance(entry, str) else entry
            own = {key: value for key, value in kwargs.items() if key != "max_episode_steps"}
            _check_arguments(creator, spec.kwargs | own)
            if "comm" in kwargs:  # Gymnasium copies its arguments, and that fails for an MPI comm
                comm = kwargs.pop("comm")
                wanted = dataclasses.replace(spec, entry_point=lambda **x: creator(comm=comm, **x))
        # The adapter checks every step, so Gymnasium's checker would only repeat that.
        return gymnasium.make(wanted, disable_env_checker=True, **kwargs)
    except _LACKS_PACKAGE as error:
        raise _needs_package(f"env {name}", error) from None
    except TypeError as error:
        if not any(sign in str(error) for sign in _NOT_A_GYMNASIUM_ENV):
            raise
        raise interface.old_interface("class does not derive from gymnasium.Env") from None
    except gymnasium.error.Error as error:
        family = next((hint for start, hint in _FAMILIES.items() if name.startswith(start)), None)
        way_out = family or "For an id that a package registers, use module:id"
        raise UsageError(
            f"Cannot make env {name!r}: {error} {way_out}; for your own class, use "
            "path/file.py:Class."
        ) from None


def _registered_id(name: str) -> str | None:
    """Without a version, an id means its latest."""
    if name in gymnasium.registry:
        return name
    specs = [x for x in gymnasium.registry.values() if x.id.rpartition("-v")[0] == name]
    return max(specs, key=lambda spec: spec.version or 0).id if specs else None


def _needs_package(what: str, error: Exception) -> UsageError:
    cause = " ".join(str(error).split()).rstrip(".")
    if isinstance(error, ModuleNotFoundError):
        cause += references.install_hint(error.name)
    return UsageError(f"{what} needs a package that is not installed: {cause}.")
