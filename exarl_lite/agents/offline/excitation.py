"""Finds out whether a log shows what each action does.

A controller's action follows from the readings. In its log, the effect of the action cannot be told
from the effect of those readings, however well a model fits. Only the part of an action that its
past does not predict, such as a dither or a step test, shows what it does (Ljung, 1999, ch. 13).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from exarl_lite.agents.offline.control_laws import FITS, least_squares
from exarl_lite.agents.teaching.recorded import Recorded
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.control.arithmetic import Control
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.names import numbered
from exarl_lite.trajectory import Array

FEWEST_STEPS = 200  # in which an action was moved freely
_LAGS, LATER = 8, (1, 2, 4, 8, 16)  # steps back to predict an action, and on to see its effect
_WINDOW = 64  # steps that are judged together, so that a step test counts as well as a dither
# A free move counts from the smaller of these shares of the action's deviation and of its range.
_SHARE_OF_DEVIATION, _SHARE_OF_RANGE = 0.1, 0.01
_CLEAR_EFFECT = 4.0  # in standard errors
_SMALL_MOVES, _EXACT = 0.025, 2.0  # a share of the range; a ratio of an effect to the noise
_STRAIGHT = 0.2  # the share of its steps from which a reading counts as compressed
_MOST_ROWS, _ROWS_PER_INPUT, _FEWEST_LEVELS, _MANY_EPISODES = 10_000, 4, 20, 10
_KEPT = (0.8, 0.9, 0.95)  # by slow averages of an action, in each step


class Excitation(NamedTuple):
    """Of one action."""

    name: str
    size: float  # the root mean square of its free moves, as a share of its range
    steps: int  # in which those are large enough to count
    effect: float  # their clearest effect on a reading, in standard errors
    are_answers: bool  # to changes that the log shows too late, so they only seem free
    moves: Array  # for each step, where the bounds are -1 and 1; 0 in those that do not count

    @property
    def is_enough(self) -> bool:
        return self.steps >= FEWEST_STEPS and self.effect >= _CLEAR_EFFECT and not self.are_answers


def excitation_of(recorded: Recorded, env: EnvDescription) -> list[Excitation]:
    actions, count = Actions(env.actions), len(recorded.action)
    control, applied = Control(env.control, actions), recorded.action
    if env.control.moves_actions:
        applied = control.applied(applied, control.split(recorded.observation[-1]))
    own = recorded.observation[: len(env.own_parts)]
    log = _Signals(np.hstack([x.reshape(count, -1) for x in own]), applied, recorded.ended)
    names = env.names.action or numbered("action", actions.dimensions)
    return [Excitation(name, *log.judge(index)) for index, name in enumerate(names)]


def as_figures(found: Sequence[Excitation]) -> dict[str, dict[str, float]]:
    return {x.name: {"size": x.size, "steps": x.steps, "is_enough": x.is_enough} for x in found}


def shortcomings(found: Sequence[Excitation]) -> Iterator[str]:
    """What the log cannot show, and the test that would show it. Nothing if the log is enough."""
    if not (lacking := [x for x in found if not x.is_enough]):
        return
    for name, size, steps, _, are_answers, _ in lacking:
        cause = "it only ever follows from the readings and the other signals, or stands still"
        if are_answers:
            cause = "it seems to answer the readings of the next row, as if those were logged late"
        elif steps >= FEWEST_STEPS:
            cause = f"its free moves, of {size:.1%} of its range, do not show in any reading"
        elif steps:
            cause = f"it moves freely in only {steps} steps, and {FEWEST_STEPS} are needed"
        yield f"The log cannot show what {name} does (too little excitation): {cause}."
    size = max(
        0.05, *(2 * x.size for x in lacking if x.steps >= FEWEST_STEPS and not x.are_answers), 0
    )
    yield (
        f"Run this test on the plant. Leave the controller on, and add a dither to "
        f"{' and to '.join(x.name for x in lacking)}: a random signal of about "
        f"{min(size, 0.5):.0%} of the range, drawn anew for each action every one to five steps. "
        "Log about 3,000 steps without compression, with the action as it was applied, and add "
        "that log to demonstrations."
    )


class _Signals:
    """A log's readings, standardised, and its actions, whose bounds are -1 and 1."""

    def __init__(self, readings: Array, actions: Array, ended: Array) -> None:
        deviation = readings.std(axis=0, dtype=float)
        scale = np.divide(1, deviation, where=deviation > 0, out=np.zeros(len(deviation)))
        self._readings = ((readings - readings.mean(axis=0, dtype=float)) * scale).astype("f4")
        self._resolution, self._actions = scale * [*map(_resolution, readings.T)], actions
        time, self._episode = np.arange(len(ended)), np.cumsum(ended) - ended
        self._age = time - np.maximum.accumulate(time * np.append(True, ended[:-1]))
        self._averages = _averages(actions, ended)
        room = len(ended) // (_ROWS_PER_INPUT * (readings.shape[1] + actions.shape[1])) - 1
        self._lags = int(np.clip(min(room, np.median(self._age)), 0, _LAGS))

    def judge(self, index: int) -> tuple[float, int, float, bool, Array]:
        """The fields of an `Excitation` after its name."""
        rows, action = self._usable_rows(index), self._actions[:, index].astype(float)
        moves = np.zeros(len(action), np.float32)
        if len(rows) < _WINDOW:
            return 0.0, 0, 0.0, False, moves
        gains = least_squares(self._past(index, _thinned(rows)), action[_thinned(rows)])
        # The controller saw the readings before they were rounded, so it seems to move this much.
        count = (self._lags + 1) * len(self._resolution)
        rounding = np.linalg.norm(gains[:count] * np.resize(self._resolution, count)) / 12**0.5
        free = self._free_moves(index, rows)
        least = min(_SHARE_OF_DEVIATION * action.std(), 2 * _SHARE_OF_RANGE)
        windows = np.arange(len(rows)) // _WINDOW
        sizes = np.sqrt(np.bincount(windows, free**2) / np.bincount(windows))
        counts = (sizes > max(least, 2 * rounding, 1e-6))[windows]
        if not counts.any():
            return _size(free) / 2, 0, 0.0, False, moves
        moves[rows[counts]], size = free[counts], _size(free[counts]) / 2
        rows, free = _thinned(rows[counts]), _thinned(free[counts])
        effects = [t_statistic(*self._unexplained(index, rows, free, x)) for x in LATER]
        # On a real plant, noise hides much of a small move. If the next readings give it exactly,
        # then the controller has seen them, and they were logged late.
        are_answers = size < _SMALL_MOVES and effects[0] > _EXACT * len(rows) ** 0.5
        return size, int(counts.sum()), max(effects), are_answers, moves

    def _usable_rows(self, index: int) -> Array:
        """A controller that has just met a bound or a rate limit is not linear, yet not free."""
        (rows,) = (self._age >= self._lags).nonzero()
        action = self._actions[:, index]
        clipped = _is_clipped(action) | _is_clipped(np.diff(action, prepend=0) * (self._age > 0))
        return rows[np.convolve(clipped, np.ones(self._lags + 1))[rows] == 0]

    def _past(self, index: int, rows: Array) -> Array:
        """All that is known when the action is chosen. The readings come first, latest first."""
        back = rows[:, None] - np.arange(self._lags + 1)
        actions = np.delete(self._actions[back].reshape(len(rows), -1), index, axis=1)
        readings = self._readings[back].reshape(len(rows), -1)
        slow = self._averages[rows, index]
        return np.column_stack([readings, actions, slow, np.ones(len(rows))])

    def _free_moves(self, index: int, rows: Array) -> Array:
        """What the best fit fails to predict of the action."""
        action, sample = self._actions[:, index].astype(float), _thinned(rows)
        free, ends = np.empty((len(FITS), len(rows))), (action.min(), action.max())
        for half in (0, 1):  # each is predicted by fits to the other
            fitted = sample[sample // _WINDOW % 2 != half]
            given = self._past(index, fitted), action[fitted], len(self._resolution)
            laws = [fit(*given) for fit in FITS]
            (places,) = (rows // _WINDOW % 2 == half).nonzero()
            for piece in np.array_split(places, 1 + len(places) // _MOST_ROWS):
                past = self._past(index, rows[piece])
                free[:, piece] = [action[rows[piece]] - law(past).clip(*ends) for law in laws]
        return min(free, key=_size)

    def _unexplained(
        self, index: int, rows: Array, free: Array, steps: int
    ) -> tuple[Array, Array, int]:
        """What the past leaves of the moves and of later readings, and its degrees of freedom."""
        later = np.minimum(rows + steps, len(self._episode) - 1)
        kept = (self._episode[later] == self._episode[rows]) & (later == rows + steps)
        both = np.column_stack([free[kept], self._readings[later[kept]]])
        if np.count_nonzero(kept) < _WINDOW:
            return both[:0, 0], both[:0, 1:], 0
        past = self._past(index, rows[kept])
        both -= past @ least_squares(past, both)
        return both[:, 0], both[:, 1:], len(past) - past.shape[1]


def t_statistic(moves: Array, responses: Array, freedom: int) -> float:
    """Of the clearest correlation of the moves with a column of `responses`, which are scaled."""
    if freedom < _WINDOW:
        return 0.0
    sizes = np.linalg.norm(moves) * (np.linalg.norm(responses, axis=0) + 1e-3)
    correlation = np.abs(moves @ responses / (sizes + 1e-30)).max().clip(max=0.9999)
    return float(correlation * (freedom / (1 - correlation**2)) ** 0.5)


def _resolution(values: Array) -> float:
    """The step to which a reading was rounded. A set point, which seldom changes, is exact.

    A historian that compresses a reading holds it, or draws straight lines, until it has moved by
    some deadband. The kinks between those lines show how large that is.
    """
    levels = np.unique(values := values[:_MOST_ROWS].astype(float))
    if len(levels) <= 4 or np.mean(values[1:] != values[:-1]) <= 0.1:
        return 0.0
    step, bends = float(np.diff(levels).min()), np.abs(np.diff(values, 2))
    is_straight = bends <= max(1.5 * step, 4e-7 * np.abs(levels).max(), 1e-3 * bends.mean())
    if is_straight.mean() < _STRAIGHT or is_straight.all():
        return step
    kink = float(np.median(bends[~is_straight]))
    return 2 * kink if kink > 10 * step else step


def _is_clipped(values: Array) -> Array:
    """Where values rest at an extreme. A test that switches among a few levels is not clipped."""
    slack = 1e-4 * np.ptp(values)
    if len(np.unique((values / (slack or 1)).round())) < _FEWEST_LEVELS:
        return np.zeros(len(values), bool)
    sides = values <= values.min() + slack, values >= values.max() - slack
    return np.any([x * (np.count_nonzero(x) > 2) for x in sides], axis=0)


def _averages(actions: Array, ended: Array) -> Array:
    """(rows, actions, averages) of each episode's earlier actions, as an integrator keeps them."""
    from scipy.signal import lfilter  # slow to import

    pieces, episodes = [], np.split(actions, np.flatnonzero(ended[:-1]) + 1)
    starts = _KEPT * (len(episodes) >= _MANY_EPISODES)  # only many show where an integral begins
    for episode in episodes:
        found = [lfilter([0, 1 - x], [1, -x], episode, axis=0) for x in _KEPT]
        first = [np.outer(x ** np.arange(len(episode)), np.ones(episode.shape[1])) for x in starts]
        pieces.append(np.stack([*found, *first], axis=-1).astype("f4"))
    return np.concatenate(pieces)


def _thinned(values: Array) -> Array:
    return values[:: -(-len(values) // _MOST_ROWS)]


def _size(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))
