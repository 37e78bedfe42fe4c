"""Recorded episodes: the file of `evaluate --record`, and its plot. It has a row for each step."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exarl_lite import storage
from exarl_lite.envs import info
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.batched import BatchedEnv, Ending, StartOver
from exarl_lite.errors import UsageError
from exarl_lite.run.output.recorder import INFO
from exarl_lite.trajectory import Array, Timesteps

_MOST_LINES, _MOST_INFO_PANELS = 10, 4
_LEAST_SHARE = 0.1  # of a panel's height, for a line that varies
_FLAGS = ("terminated", "truncated", "crashed")
_DURATION = INFO + info.DURATION  # of the row's whole decision, as learning takes it


class RecordingEnvs:
    """Stands in for the `BatchedEnv` of one env object, and keeps the episodes of each row."""

    def __init__(self, envs: BatchedEnv, env: EnvAdapter) -> None:
        self._envs, self._env = envs, env
        self._given: list[Any] | None = None
        self._open: dict[int, list[dict[str, Any]]] = {}  # by row
        self._ended: list[tuple[int, int, list[dict[str, Any]], Timesteps]] = []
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
        seen, playing = (
            envs.current,
            [0] if envs.playing is None else envs.playing.nonzero()[0].tolist(),
        )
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
                self._ended.append((self._first + ending.position, row, self._open.pop(row), after))
        return list(endings.values())

    def save(self, path: Path, episodes: int) -> None:
        """Of the first so many of the env's episodes."""
        kept = sorted((x for x in self._ended if x[0] < episodes), key=lambda x: x[:2])
        steps = [{"episode": number} | step for number, x in enumerate(kept) for step in x[2]]
        names = list(dict.fromkeys(name for step in steps for name in step))
        unwanted = [name for name in names if name.startswith(INFO)][info.MOST_KEYS :]
        unwanted = [name for name in unwanted if name != _DURATION]
        unwanted += ["action_mask"] * (not self._env.gave_mask)
        arrays: dict[str, Any] = {"format_version": np.array(storage.FORMAT_VERSION)}
        if self._env.repeat > 1:
            arrays["action_repeat"] = np.array(self._env.repeat)
        for name in (name for name in names if name not in unwanted):
            arrays[name] = np.array([step.get(name, np.nan) for step in steps])
        for index, part in enumerate(self._env.parts):
            arrays[f"final_{part.name}"] = np.array([x[3].observation[index][0] for x in kept])
        with storage.replacing(path) as draft, draft.open("wb") as file:
            np.savez_compressed(file, **arrays)


def plot_episode(paths: Sequence[Path], output: Path | None, key: str | None, number: int) -> Path:
    """A panel for each part of the observation, the action, the reward and some `info`."""
    from exarl_lite.run.output.figures import (  # matplotlib is slow to import
        new_figure,
        save_figure,
    )

    if len(paths) > 1:
        raise UsageError("plot takes one recording, or the folders of runs.")
    rows = _episode(path := paths[0], number)
    keys = [name for name in rows if name.startswith(INFO)]
    if key is not None and INFO + key not in keys:
        choices = ", ".join(name.removeprefix(INFO) for name in keys) or "none"
        raise UsageError(f"--y cannot be {key!r}. Of info, {path.name} has {choices}.")
    names = [name for name in rows if name.startswith("observation")]
    names += [*_action_names(rows), "reward"]
    names += keys[:_MOST_INFO_PANELS] if key is None else [INFO + key]
    drawn = [panel for name in names for panel in _panels(name, rows[name])]
    figure, *panels = new_figure("step", *(label for label, _ in drawn))
    for axes, (label, values) in zip(panels, drawn, strict=True):
        if (width := values.shape[1]) > _MOST_LINES:
            image = axes.imshow(values.T, aspect="auto", origin="lower", interpolation="nearest")
            figure.colorbar(image, cax=axes.inset_axes((1.01, 0, 0.02, 1)))
            axes.grid(visible=False)
            continue
        for entry, line in enumerate(values.T):
            style = {"drawstyle": "steps-post"} if label.startswith("action") else {}
            marker = "." if len(line) < 3 or np.isnan(line).any() else None
            axes.plot(line, label=f"entry {entry}" * (width > 1), marker=marker, **style)
    ending = next((flag for flag in reversed(_FLAGS) if flag in rows and rows[flag][-1]), "cut off")
    heading = (
        f"{path.name}, episode {number}: return {rows['reward'].sum():.4g}, {ending} after "
        f"{len(rows['reward']):,} steps"
    )
    return save_figure(
        figure, heading, output or path.with_name(f"{path.stem}_episode_{number}.png"), 0
    )


def _action_names(rows: dict[str, Array]) -> list[str]:
    return [name for name in rows if name.startswith("action.")] or ["action"]


def _panels(name: str, rows: Array) -> list[tuple[str, Array]]:
    """Labels and (steps, entries). Entries share a panel unless one would look flat in it."""
    label, values = name.replace(INFO, "info: "), rows.reshape(len(rows), -1).astype(float)
    spans = np.ptp(values, axis=0)
    if len(spans) <= _MOST_LINES and any(0 < x < _LEAST_SHARE * np.ptp(values) for x in spans):
        return [(f"{label}[{entry}]", values[:, [entry]]) for entry in range(len(spans))]
    return [(label, values)]


def _episode(path: Path, number: int) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        storage.check_format_version(arrays.pop("format_version").tolist(), path)
        arrays.pop("action_repeat", None)
        own, count = arrays["episode"] == number, arrays["episode"].max() + 1
        rows = {name: x[own] for name, x in arrays.items() if not name.startswith("final_")}
        rows |= {
            name: rows[name] for name in (*_action_names(rows), "reward")
        }  # which it must have
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is not a file from evaluate --record: {error!r}.") from None
    if not own.any():
        raise UsageError(f"--episode is {number}, but {path.name} has 0 to {count - 1}.")
    return rows
