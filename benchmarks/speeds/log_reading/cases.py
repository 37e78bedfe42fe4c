"""Writes a large log in one of the ways in which plants save theirs, and reads it."""

from __future__ import annotations

import datetime as dt
import resource
import time
from pathlib import Path
from typing import Any, NamedTuple

ROWS, READINGS, ACTIONS = 1_000_000, 26, 3  # with the time, 30 columns
COLUMNS: dict[str, Any] = {
    "time": "Timestamp",
    "observation": [f"TI{100 + i}" for i in range(READINGS)],
    "action": [f"TV{100 + i}" for i in range(ACTIONS)],
}
_BLOCK = 1000  # rows, of which one is bad in a log that has bad cells


class Case(NamedTuple):
    is_european: bool = False  # semicolons, decimal commas and dates with the day first
    is_hard: bool = False  # bad cells, and rewards from a function
    is_parquet: bool = False


CASES = {
    "CSV with commas and ISO dates": Case(),
    "CSV with semicolons, decimal commas and the day first": Case(is_european=True),
    "the same, with 1,000 bad cells and a `reward_function`": Case(is_european=True, is_hard=True),
    "Parquet": Case(is_parquet=True),
}


def reward(observation: Any, action: Any, next_observation: Any) -> float:
    return -((next_observation[0] - 350) ** 2) - 0.01 * (action[0] - 50) ** 2


def write(folder: Path, case: Case) -> Path:
    import duckdb
    import numpy as np

    path, random, start = folder / "log.csv", np.random.default_rng(0), dt.datetime(2024, 1, 1)
    clock = "%d/%m/%Y %H:%M:%S" if case.is_european else "%Y-%m-%d %H:%M:%S"
    line = "{:" + clock + "}" + ",{:.3f}" * (READINGS + ACTIONS) + "\n"
    spelling = str.maketrans(",.", ";,") if case.is_european else {}
    names = [COLUMNS["time"], *COLUMNS["observation"], *COLUMNS["action"]]
    with path.open("w") as file:
        file.write(",".join(names).translate(spelling) + "\n")
        for first in range(0, ROWS, _BLOCK):
            values = random.uniform(0, 100, (_BLOCK, READINGS + ACTIONS))
            values[:, :READINGS] += 300
            if case.is_hard:
                values[_BLOCK // 2, random.integers(READINGS)] = np.nan
            times = (start + dt.timedelta(seconds=10 * x) for x in range(first, first + _BLOCK))
            text = "".join(line.format(x, *y) for x, y in zip(times, values.tolist(), strict=True))
            file.write(text.replace("nan", "I/O Timeout").translate(spelling))
    if case.is_parquet:
        duckdb.execute("SET enable_progress_bar = false")
        duckdb.read_csv(str(path)).write_parquet(str(path := folder / "log.parquet"))
    return path


def measure(path: Path, case: Case) -> tuple[float, float, float]:
    """Seconds on the clock and on the processor, and the most bytes that the process has held."""
    import gymnasium
    import numpy as np

    from exarl_lite.agents.configure import configure
    from exarl_lite.agents.teaching.demonstrations import read_demonstrations
    from exarl_lite.envs.opening import adapt, batch_envs

    class Plant(gymnasium.Env[Any, Any]):
        observation_space = gymnasium.spaces.Box(200, 500, (READINGS,))
        action_space = gymnasium.spaces.Box(0, 100, (ACTIONS,))

        def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
            return np.full(READINGS, 350, np.float32), {}

    given = {"agent": "PPO", "demonstrations": str(path), "log_columns": COLUMNS}
    settings = configure(
        None, given | {"reward_function": reward if case.is_hard else None}
    ).settings
    batch_envs([env := adapt(Plant(), settings, "the plant", None)]).reset([0])
    wall, processor = time.perf_counter(), time.process_time()
    recorded = read_demonstrations(settings, env.describe())
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    # A bad row takes away the step into it and the step out of it.
    assert recorded and len(recorded.action) == ROWS - 1 - 2 * case.is_hard * ROWS // _BLOCK
    return wall, processor, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
