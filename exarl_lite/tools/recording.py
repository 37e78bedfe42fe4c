"""Records episodes for `evaluate --record`. The file has a row for each step."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from exarl_lite import storage
from exarl_lite.agents.teaching.demonstrations import FOR_PLOTS
from exarl_lite.config.settings import Settings
from exarl_lite.envs import info
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.batched import BatchedEnv, Ending, StartOver
from exarl_lite.envs.control.spec import SetPoint
from exarl_lite.envs.names import Entries, Names, find_entries
from exarl_lite.run.output.recorder import INFO
from exarl_lite.trajectory import Array, Timesteps

_DURATION = INFO + info.DURATION  # of a whole decision, as learning counts it
LEGEND, BASELINE = FOR_PLOTS + "legend", FOR_PLOTS + "baseline/"  # an array, and a prefix


class Limit(NamedTuple):
    name: str
    value: float
    entries: Entries | None  # None for a key of `info`


class Legend(NamedTuple):
    """What `plot` needs besides the steps."""

    parts: list[str]  # the names of the observation's arrays
    names: Names = Names()
    set_points: Sequence[SetPoint] = ()
    limits: Sequence[Limit] = ()


class _Episode(NamedTuple):
    position: int  # of the env's episode, in which a row's agent may have several
    row: int
    steps: list[dict[str, Any]]
    final: Timesteps


class RecordingEnvs:
    """Wraps the `BatchedEnv` of one env object, and keeps the episodes of each row."""

    def __init__(self, envs: BatchedEnv, env: EnvAdapter) -> None:
        self._envs, self._env = envs, env
        self._given: list[Any] | None = None
        self._open: dict[int, list[dict[str, Any]]] = {}  # by row
        self._ended: list[_Episode] = []
        self._first = self._started = 0  # the positions of the episodes under way

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def reset(self, seeds: Sequence[int | None], *, once: bool = False) -> None:
        self._first, self._started = self._started, self._started + len(seeds)
        self._envs.reset(seeds, once=once)

    def act_as_given(self, actions: list[Any]) -> None:
        self._given = actions
        self._envs.act_as_given(actions)

    def step(self, actions: Array, start_over: StartOver) -> list[Ending]:
        envs = self._envs
        taken, self._given = np.array(self._given or envs.actions.to_env(actions)), None
        seen = envs.current
        playing = [0] if envs.playing is None else envs.playing.nonzero()[0].tolist()
        endings = {ending.row: ending for ending in envs.step(actions, start_over)}
        for row in playing:
            ending = endings.get(row)
            after = ending.final_step if ending else envs.current.select([row])
            parts = zip(self._env.parts, seen.observation, strict=True)
            self._open.setdefault(row, []).append(
                {part.name: x[row] for part, x in parts}
                | envs.actions.by_name(taken[row])
                | {"reward": float(after.previous_reward[0])}
                | {"terminated": bool(ending and ending.terminated)}
                | {"truncated": bool(ending and not ending.terminated)}
                | {"crashed": self._env.crash is not None, "action_mask": seen.action_mask[row]}
                | {INFO + key: value for key, value in envs.info_of(row).items()}
                | ({} if envs.duration is None else {_DURATION: float(envs.duration[row])})
            )
            if ending:
                position = self._first + ending.position
                self._ended.append(_Episode(position, row, self._open.pop(row), after))
        return list(endings.values())

    def arrays(self, episodes: int) -> dict[str, Array]:
        """Of this many of the env's first episodes."""
        kept = sorted((x for x in self._ended if x.position < episodes), key=lambda x: x[:2])
        steps = [{"episode": number} | step for number, x in enumerate(kept) for step in x.steps]
        names = list(dict.fromkeys(name for step in steps for name in step))
        unwanted = [name for name in names if name.startswith(INFO)][info.MOST_KEYS :]
        unwanted = [name for name in unwanted if name != _DURATION]
        unwanted += ["action_mask"] * (not self._env.gave_mask)
        arrays: dict[str, Array] = {}
        for name in (name for name in names if name not in unwanted):
            arrays[name] = np.array([step.get(name, np.nan) for step in steps])
        for index, part in enumerate(self._env.parts):
            arrays[f"final_{part.name}"] = np.array([x.final.observation[index][0] for x in kept])
        return arrays if kept else {}


def save_recording(
    path: Path, env: EnvAdapter, s: Settings, own: Mapping[str, Array], others: Mapping[str, Array]
) -> None:
    """`others` are the baseline's arrays."""
    limits = [
        Limit(bound.name, bound.value, find_entries(bound.name, env.parts, env.names))
        for bound in s.bounds
    ]
    legend = Legend([part.name for part in env.parts], env.names, env.control.set_points, limits)
    arrays: dict[str, Any] = {"format_version": np.array(storage.FORMAT_VERSION), **own}
    if env.repeat > 1:
        arrays["action_repeat"] = np.array(env.repeat)
    arrays[LEGEND] = np.array(json.dumps(storage.as_json(legend)))
    arrays |= {BASELINE + name: x for name, x in others.items()}
    with storage.replacing(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, **arrays)
