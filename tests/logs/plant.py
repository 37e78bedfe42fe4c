"""A small log whose values follow from their row, and ways to save and read it."""

import datetime as dt

import numpy as np
import pytest

from exarl_lite import UsageError
from exarl_lite.logs.reading import read_logs
from tests.support import settings_of

COLUMNS = {"time": "Time", "observation": ["TI101", "FI102"], "action": ["TV101"]}
HEADER = ["Time", "TI101", "FI102", "TV101"]
START = dt.datetime(2024, 3, 14, 23, 59, 30)
COUNT = 8


def values(index):
    return [350.25 + index, 1200.5 - index, index - 3.5]


def table(indices=range(COUNT), start=START, step=10, time=str):
    return [[time(start + dt.timedelta(seconds=step * i)), *values(i)] for i in indices]


def text_of(rows, delimiter=",", number=str):
    spelled = ([number(x) if isinstance(x, float) else str(x) for x in row] for row in rows)
    return "".join(delimiter.join(row) + "\n" for row in spelled)


def save(rows, name="log.csv", header=HEADER, **spelling):
    with open(name, "w", encoding="utf-8") as file:  # noqa: PTH123
        file.write(text_of([header, *rows], **spelling))
    return name


def without(key):
    return {name: x for name, x in COLUMNS.items() if name != key}


def read(files, columns=COLUMNS, measured=(), **given):
    settings = settings_of(agent="PPO", demonstrations=files, log_columns=columns, **given)
    return read_logs(settings, measured)


def refusal(*arguments, **given):
    with pytest.raises(UsageError) as caught:
        read(*arguments, **given)
    return str(caught.value)


def assert_has(log, *episodes):
    """Each episode is given as the indices of its rows."""
    episodes = episodes or [range(COUNT)]
    assert np.c_[log.observation, log.action].tolist() == [values(i) for x in episodes for i in x]
    assert log.episode.tolist() == [number for number, x in enumerate(episodes) for _ in x]
