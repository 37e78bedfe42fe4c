"""Fits the columns of a plant's log to the env's spaces."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite.agents.teaching.table import INFO, BadDataError, Origin, Table
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.description import EnvDescription
from exarl_lite.logs.log import Log
from exarl_lite.trajectory import Array


def table_of_log(
    log: Log, columns: Mapping[str, Any], env: EnvDescription, given: Sequence[Array]
) -> Table:
    """The columns fill the entries of a Dict or Tuple part by part, in the space's order."""
    arrays = {"episode": log.episode, "terminated": log.terminated}
    arrays |= {INFO + name: values for name, values in log.measured.items()}
    if log.reward is not None:
        arrays["reward"] = log.reward
    spaces = {
        "observation": (log.observation, {x.name: x.shape for x in env.parts}),
        "action": (log.action, {x.name: x.shape for x in Actions(env.actions).leaves}),
    }
    names = {"reward": [columns.get("reward", "reward_function")], "action": columns["action"]}
    for key, (values, shapes) in spaces.items():
        _check_columns(key, columns[key], shapes, getattr(env.names, key))
        start = 0
        for name, shape in shapes.items():
            own = slice(start, start := start + math.prod(shape))
            arrays[name], names[name] = np.reshape(values[:, own], (-1, *shape)), columns[key][own]
    return Table(arrays, env, (), given, Origin(log.place, names))


def _check_columns(
    key: str, columns: Sequence[str], shapes: Mapping[str, tuple[int, ...]], names: Sequence[str]
) -> None:
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    if len(columns) != (entries := sum(sizes.values())):
        by_part = [f"{size} for {name}" for name, size in sizes.items()] if len(sizes) > 1 else []
        order = ", ".join(names or by_part)
        raise BadDataError(
            f"log_columns names {len(columns)} column{'s' * (len(columns) > 1)} for the {key}, but "
            f"the env's {key} needs {entries}" + f". In order, they are {order}" * bool(order)
        )
    if set(columns) == set(names) and list(columns) != list(names):
        raise BadDataError(
            f"log_columns lists the {key} as {', '.join(columns)}, but the env's order is "
            f"{', '.join(names)}. List the columns in that order"
        )
