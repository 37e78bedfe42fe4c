"""Recorded episodes: the file of `evaluate --record`, and its plot. It has a row for each step."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from exarl_lite import storage
from exarl_lite.envs import info
from exarl_lite.envs.guard import GuardedEnv, Outcome
from exarl_lite.errors import UsageError
from exarl_lite.run.output.recorder import INFO
from exarl_lite.trajectory import Array

_MOST_LINES, _MOST_INFO_PANELS = 10, 4
_FLAGS = ("terminated", "truncated", "crashed")


class RecordingEnv:
    """Stands in for a guarded env. It keeps the episodes that have ended."""

    def __init__(self, env: GuardedEnv) -> None:
        self._env = env
        self._steps: list[dict[str, Any]] = []
        self._finals: list[list[Array]] = []
        self._whole = 0  # steps of the episodes that have ended

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, seed: int | None = None) -> Outcome:
        self._seen = self._env.reset(seed)
        return self._seen

    def step(self, action: Any) -> Outcome:
        env, seen, taken = self._env, self._seen, np.array(action)
        self._seen = outcome = env.step(action)
        self._steps.append(
            {part.name: x for part, x in zip(env.parts, seen.observation, strict=True)}
            | {"episode": len(self._finals), "action": taken, "reward": outcome.reward}
            | {"terminated": outcome.terminated, "truncated": outcome.truncated}
            | {"crashed": env.crash is not None, "action_mask": seen.action_mask}
            | {INFO + key: value for key, value in info.numbers_in(env.info)}
        )
        if outcome.terminated or outcome.truncated:
            self._finals.append(outcome.observation)
            self._whole = len(self._steps)
        return outcome

    def save(self, path: Path) -> None:
        steps = self._steps[: self._whole]
        names = list(dict.fromkeys(name for step in steps for name in step))
        unwanted = [name for name in names if name.startswith(INFO)][info.MOST_KEYS :]
        unwanted += ["action_mask"] * (not self._env.gave_mask)
        arrays: dict[str, Any] = {"format_version": np.array(storage.FORMAT_VERSION)}
        for name in (name for name in names if name not in unwanted):
            arrays[name] = np.array([step.get(name, np.nan) for step in steps])
        for index, part in enumerate(self._env.parts):
            arrays[f"final_{part.name}"] = np.array([final[index] for final in self._finals])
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
    names = [name for name in rows if name.startswith("observation")] + ["action", "reward"]
    names += keys[:_MOST_INFO_PANELS] if key is None else [INFO + key]
    figure, *panels = new_figure("step", *(name.replace(INFO, "info: ") for name in names))
    for axes, name in zip(panels, names, strict=True):
        values = rows[name].reshape(len(rows[name]), -1).astype(float)
        if (width := values.shape[1]) > _MOST_LINES:
            image = axes.imshow(values.T, aspect="auto", origin="lower", interpolation="nearest")
            figure.colorbar(image, cax=axes.inset_axes((1.01, 0, 0.02, 1)))
            axes.grid(visible=False)
            continue
        for entry, line in enumerate(values.T):
            style = {"drawstyle": "steps-post"} if name == "action" else {}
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


def _episode(path: Path, number: int) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        storage.check_format_version(arrays.pop("format_version").tolist(), path)
        own, count = arrays["episode"] == number, arrays["episode"].max() + 1
        rows = {name: x[own] for name, x in arrays.items() if not name.startswith("final_")}
        rows |= {name: rows[name] for name in ("action", "reward")}  # which it must have
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is not a file from evaluate --record: {error!r}.") from None
    if not own.any():
        raise UsageError(f"--episode is {number}, but {path.name} has 0 to {count - 1}.")
    return rows
