"""Computes a log's rewards with the user's `reward_function`."""

from __future__ import annotations

import math
import numbers
import reprlib
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from exarl_lite import references
from exarl_lite.errors import UsageError
from exarl_lite.logs.log import Log, LogError
from exarl_lite.trajectory import Array

_BLOCK = 4096


def rewards_of(log: Log, function: Callable[..., Any]) -> Array:
    """It is 0 on a row that begins no step. A terminated row is given as its own outcome."""
    count = len(log.episode)
    follows = np.append(np.diff(log.episode) == 0, False)
    steps, rewards = np.flatnonzero(follows | log.terminated), np.zeros(count)
    try:
        references.check_call(function, "reward_function", "observation", "action", "next")
    except UsageError as error:
        problem = f"{error} It must take (observation, action, next_observation)"
        raise LogError(log.place(steps[0]), problem) from None
    for rows in np.split(steps, range(_BLOCK, len(steps), _BLOCK)):
        # These are copies, so the function may change them.
        arguments = log.observation[rows], log.action[rows], log.observation[rows + follows[rows]]
        for row, *step in zip(rows.tolist(), *map(np.ascontiguousarray, arguments), strict=True):
            try:
                reward = function(*step)
            except Exception as error:
                raise LogError(log.place(row), _failure(error)) from error
            if not (isinstance(reward, float) and math.isfinite(reward)):
                reward = _as_number(reward, log.place(row))
            rewards[row] = reward
    return rewards


def _failure(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames[1:] if not references.is_installed(x.filename)][-1:]
    where = "".join(f" in {Path(x.filename).name}, line {x.lineno}" for x in own)
    return f"reward_function raised {type(error).__name__}{where}: {str(error).rstrip('.')}"


def _as_number(reward: Any, place: str) -> float:
    is_single = getattr(reward, "size", None) == 1 and hasattr(reward, "item")
    value = reward.item() if is_single else reward
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        shown = reprlib.repr(value)
        raise LogError(place, f"reward_function returned {shown}, but must return a finite number")
    return float(value)
