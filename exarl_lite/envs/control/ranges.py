"""`env_ranges`: an env that is built anew, with other arguments, for each training episode."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from exarl_lite import references, seeding
from exarl_lite.envs.fmu.process import reusing_processes
from exarl_lite.envs.solver.copies import handed_over
from exarl_lite.errors import UsageError


def with_values(kwargs: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments that `values` change. A name such as a.b reaches into a nested one."""
    changed: dict[str, Any] = {}
    for name, value in references.copy_arguments(dict(values)).items():
        first, *inner = _keys_to(name, kwargs)
        if inner and first not in changed:
            changed[first] = references.copy_arguments({first: kwargs.get(first)})[first]
        level, key = changed, first
        for deeper in inner:
            if not isinstance(level.get(key), Mapping | None):
                raise UsageError(f"{name} reaches into {key}, which is no object in env_kwargs.")
            level[key] = dict(level.get(key) or {})
            level, key = level[key], deeper
        level[key] = value
    return changed


def _keys_to(name: str, level: Any) -> list[str]:
    """A key that is there may have dots of its own, as in {"parameters": {"tank.area": 2}}."""
    words, known = name.split("."), level if isinstance(level, Mapping) else {}
    count = next((n for n in range(len(words), 1, -1) if ".".join(words[:n]) in known), 1)
    key, rest = ".".join(words[:count]), words[count:]
    return [key, *(_keys_to(".".join(rest), known.get(key)) if rest else ())]


def built_by(make: Callable[..., Any], kwargs: Mapping[str, Any], ranges: Mapping[str, Any]) -> Any:
    """`make` builds the env with its wrappers, from keyword arguments that override `kwargs`."""
    return RedrawnEnv(make, kwargs, ranges) if ranges else make()


class RedrawnEnv:
    """Stands for an env of any kind. It is the usual env until a `reset` with `draw`."""

    def __init__(
        self, make: Callable[..., Any], kwargs: Mapping[str, Any], ranges: Mapping[str, Any]
    ) -> None:
        self._make, self._kwargs, self._ranges = make, kwargs, ranges
        self.env, self._rng = make(), np.random.default_rng()
        self._action_space = self.env.action_space
        if hasattr(self.env, "num_envs"):
            raise UsageError(
                "env_ranges builds the env anew for each episode, which the copies of a vector env "
                "do not allow. Name the single env, and set envs_per_actor."
            )

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, *, draw: bool = False, **arguments: Any) -> Any:
        if (seed := arguments.get("seed")) is not None:
            self._rng = seeding.generator(seed, seeding.Stream.ENV_RANGES)
        if draw:
            values = {name: self._drawn(given) for name, given in sorted(self._ranges.items())}
            # A solver keeps its number, log, folder and cores, and an FMU its process.
            with handed_over(), reusing_processes():
                self.close()
                self.env = None  # a simulator may allow only one instance at a time
                self._build(values)
            arguments["seed"] = int(self._rng.integers(2**31)) if seed is None else seed
        return self.env.reset(**arguments)

    def _drawn(self, given: Any) -> Any:
        if isinstance(given, Mapping):
            return given["choices"][self._rng.integers(len(given["choices"]))]
        return float(self._rng.uniform(*given))

    def _build(self, values: dict[str, Any]) -> None:
        try:
            self.env = self._make(**with_values(self._kwargs, values))
        except UsageError as error:
            raise UsageError(f"env_ranges drew {values}. {error}") from None
        except Exception as error:
            error.add_note(f"env_ranges drew {values}.")
            raise
        if not callable(self._action_space) and self.env.action_space != self._action_space:
            raise UsageError(f"env_ranges drew {values}, which changes the env's action space.")

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()
