"""Builds the env that the user named, in any of the forms that `env` takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from exarl_lite import references
from exarl_lite.errors import UsageError


def make_env(
    env: references.Reference,
    kwargs: Mapping[str, Any],
    wrappers: Sequence[Mapping[str, Any]] = (),
) -> Any:
    built = _build(env, kwargs)
    for entry in wrappers:
        wrapper = references.load(entry["wrapper"], "env_wrappers")
        references.check_call(wrapper, "env_wrappers", built, **entry.get("kwargs", {}))
        built = wrapper(built, **entry.get("kwargs", {}))
    needs = ("observation_space", "action_space", "reset", "step")
    if missing := [name for name in needs if not hasattr(built, name)]:
        raise UsageError(
            f"env {references.name_of(env)} gave a {type(built).__name__} without "
            f"{', '.join(missing)}. It must follow Gymnasium's Env interface."
        )
    return built


def _build(env: references.Reference, kwargs: Mapping[str, Any]) -> Any:
    if isinstance(env, str):
        source, _, name = env.rpartition(":")
        if not source:
            return _make_registered(name, kwargs)
        if "<" not in name:
            module = references.import_source(source, "env")
            is_python_name = all(word.isidentifier() for word in name.split("."))
            registered = name in gymnasium.registry or not is_python_name
            if registered and not hasattr(module, name):
                return _make_registered(name, kwargs)
    factory = references.load(env, "env")
    references.check_call(factory, "env_kwargs" if callable(factory) else "env", **kwargs)
    return factory(**kwargs)


def _make_registered(name: str, kwargs: Mapping[str, Any]) -> Any:
    try:
        spec = gymnasium.registry.get(name)
        if spec is not None and spec.entry_point is not None:
            entry = spec.entry_point
            creator = load_env_creator(entry) if isinstance(entry, str) else entry
            own = {key: value for key, value in kwargs.items() if key != "max_episode_steps"}
            references.check_call(creator, "env_kwargs", **(spec.kwargs | own))
        # Our own guards check every step; Gymnasium's checker would repeat them.
        return gymnasium.make(name, disable_env_checker=True, **kwargs)
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        raise UsageError(f"env {name} needs a package that is not installed: {error}") from None
    except gymnasium.error.Error as error:
        raise UsageError(
            f"Cannot make env {name!r}: {error} For an id that a package registers, use "
            "module:id; for your own class, path/file.py:Class."
        ) from None
