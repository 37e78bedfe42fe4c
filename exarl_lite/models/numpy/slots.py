"""A slot of memory for each discrete action, in NumPy. The other versions share its constants.

Each step, the features are written to the slot of the action that led to them, and to the slot of
the action before that one. A slot holds the mean of what was written, and how often and how lately
its action was taken. All slots share their weights, so a rule such as "do not try it twice" is
learned once, and not for each action anew.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from exarl_lite.models.combinations import Combinations
from exarl_lite.models.numpy.layers import Weights
from exarl_lite.models.spec import ModelSpec
from exarl_lite.trajectory import Array, Tensor

TRACE_DECAY = 0.9  # in each step
HALF_COUNT = 4.0  # of tries, at which the measure of how often reaches 0.5
TERMS = 4  # in an action's score: the `tallies`, and what is read from its slot


def tallies(count: Tensor, trace: Tensor, xp: Any) -> list[Tensor]:
    """Whether each action was taken, how often, and how lately."""
    return [xp.minimum(count, 1.0), count / (count + HALF_COUNT), xp.minimum(trace, 1.0)]


def shape_of_scores(spec: ModelSpec) -> tuple[int, ...]:
    """Each discount has scores of its own. Other axes of the head, as of quantiles, share them."""
    assert spec.scoring_head is not None
    *axes, actions = spec.head_shape(spec.scoring_head)
    own = axes[:1] if spec.discounts else []
    return (*own, *[1] * (len(axes) - len(own)), actions)


class Slots:
    """A slot's first `joined` numbers go on to the next layer, each slot's by weights of its own.

    Then come `depth` numbers for each of the two steps, which only its action's score reads.
    """

    def __init__(self, w: Weights, spec: ModelSpec) -> None:
        assert spec.slots is not None
        self._w, self._flags = w, Combinations(spec.env.actions, spec.joint).flags
        self._joined, self._depth = (spec.slots.options[x] for x in ("joined", "depth"))
        self._shape = shape_of_scores(spec)

    def step(
        self, x: Array, previous: Sequence[Array], state: Sequence[Array]
    ) -> tuple[Array, tuple[Array, Array]]:
        """Updates `state` in place. Returns the features, and the slots as `scores` takes them."""
        w, (last, count, trace, sums), own = self._w, state, self._joined + self._depth
        taken, given = self._flags(previous[0]), np.concatenate([x, *previous[1:]], axis=1)
        written = np.tanh(given.dot(w["write/kernel"]) + w["write/bias"])[:, :, None]
        sums[:, :own] += written[:, :own] * taken[:, None]
        sums[:, own:] += written[:, own:] * last[:, None]
        last[...], count[...], trace[...] = taken, count + taken, TRACE_DECAY * trace + taken
        means = sums / np.maximum(count, 1)[:, None]
        for i in range(self._joined):
            x = x + means[:, i].dot(w[f"table_{i}/kernel"])
        return x, (np.stack(tallies(count, trace, np), axis=1), means[:, self._joined :])

    def scores(self, x: Array, slots: tuple[Array, Array]) -> Array:
        """What is added to the head that scores the actions."""
        w, (counted, means) = self._w, slots
        query = x.dot(w["query/kernel"]) + w["query/bias"]
        read = query[:, None] @ means * self._depth**-0.5
        gains = (x.dot(w["gains/kernel"]) + w["gains/bias"]).reshape(len(x), TERMS, -1)
        scores = gains.swapaxes(1, 2) @ np.concatenate([counted, read], axis=1) + read
        return scores.reshape(-1, *self._shape)
