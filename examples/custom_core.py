"""A memory core of your own. It can be any Keras RNN cell; this one is an LSTM with a single gate.

python -m driver --agent PPO --model_type examples/custom_core.py:OneGateCell
"""

from typing import Any

import keras


class OneGateCell(keras.layers.Layer):
    """The run calls `OneGateCell(units)` once for each width in `lstm_layers`."""

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.state_size = units
        self.gate = keras.layers.Dense(units, activation="sigmoid")
        self.candidate = keras.layers.Dense(units, activation="tanh")

    def build(self, input_shape: tuple[int | None, int]) -> None:
        for layer in (self.gate, self.candidate):
            layer.build((None, input_shape[-1] + self.state_size))

    def call(self, x: Any, states: list[Any]) -> tuple[Any, list[Any]]:
        both = keras.ops.concatenate([x, states[0]], axis=-1)
        keep = self.gate(both)
        state = keep * states[0] + (1 - keep) * self.candidate(both)
        return state, [state]
