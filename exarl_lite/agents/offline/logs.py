"""Reads the logs of a run that has no env, and refuses those that cannot serve alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from exarl_lite.agents.offline.excitation import Excitation, excitation_of
from exarl_lite.agents.teaching.demonstrations import read_demonstrations
from exarl_lite.agents.teaching.recorded import Recorded
from exarl_lite.config.settings import Settings
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.names import find_entries, listed, reading_names
from exarl_lite.errors import UsageError

_FEWEST_STEPS = 100


class Logs(NamedTuple):
    recorded: Recorded
    excitation: Sequence[Excitation]  # by action


def read_alone(s: Settings, env: EnvDescription, tell: Callable[[str], object]) -> Logs:
    notices: list[str] = []
    recorded = read_demonstrations(s, env, notices.append)
    assert recorded is not None
    if not recorded.has_rewards:
        raise UsageError(
            "With an env of null, the logs must say what is good. Give a reward_function, or name "
            'a "reward" column in log_columns.'
        )
    for notice in notices:
        tell(notice)
    if len(recorded.action) < _FEWEST_STEPS:
        raise UsageError(
            f"The logs have {len(recorded.action)} steps, too few to learn from without an env. "
            f"{_FEWEST_STEPS} is the least, and a few thousand are usually needed."
        )
    for name in sorted(s.limits.keys() - recorded.measured.keys()):
        if find_entries(name, env.own_parts, env.names) is None:
            raise UsageError(
                f"limits names {name!r}, which is not a column of every log. The observation has "
                f"{listed(reading_names(env.own_parts, env.names))}."
            )
    return Logs(recorded, excitation_of(recorded, env))
