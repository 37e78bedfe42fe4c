"""`steps.csv`: a row for every env step. With several learners, each logs its own actors'."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from exarl_lite.envs.actions import Actions
from exarl_lite.envs.control.arithmetic import Control
from exarl_lite.envs.description import EnvDescription
from exarl_lite.run.output.logs import Table
from exarl_lite.trajectory import Array, Timesteps, Trajectory

_COLUMNS = (
    *("actor", "env", "step", "observation", "action", "reward", "next_observation"),
    *("terminated", "truncated"),
)


class StepLog(Table):
    def __init__(self, run_dir: Path, learner: int, env: EnvDescription) -> None:
        super().__init__(run_dir, f"steps-{learner}.csv" if learner else "steps.csv", _COLUMNS)
        self._parts, self._actions = env.own_parts, Actions(env.actions)
        self._control = Control(env.control, self._actions)

    def add(self, actor: int, rollout: Trajectory) -> None:
        finals = {(env, t): row for row, (env, t) in enumerate(np.argwhere(rollout.ended).tolist())}
        applied = self._control.applied_in(rollout)
        for t in range(rollout.reward.shape[1]):
            for env, action in enumerate(self._actions.to_env(applied[:, t])):
                if rollout.valid is not None and not rollout.valid[env, t]:
                    continue
                row = finals.get((env, t))
                after = (rollout.steps, (env, t + 1)) if row is None else (rollout.final_steps, row)
                self.write(
                    (
                        *(actor, env, rollout.episode_step[env, t] + 1),
                        self._observation(rollout.steps, (env, t)),
                        _parts_as_json(self._actions.by_name(action)),
                        rollout.reward[env, t],
                        self._observation(*after),
                        *(rollout.terminated[env, t], rollout.truncated[env, t]),
                    )
                )
        self.flush()

    def _observation(self, steps: Timesteps, index: int | tuple[int, int]) -> str:
        named = zip(self._parts, steps.observation, strict=False)
        return _parts_as_json({part.name: x[index] for part, x in named})


def _parts_as_json(parts: Mapping[str, Array]) -> str:
    """The parts of a Dict or Tuple, with names such as "action.feed", become a JSON object."""
    if "." not in (first := next(iter(parts))):
        return _as_json(parts[first])
    items = (f"{json.dumps(name.partition('.')[2])}: {_as_json(x)}" for name, x in parts.items())
    return "{" + ", ".join(items) + "}"


def _as_json(value: object) -> str:
    array = np.asarray(value)
    # Going through text keeps a float32 from printing with the digits of a float64.
    short = array.astype(str).astype(float) if array.dtype.kind == "f" else array
    return json.dumps(short.tolist())
