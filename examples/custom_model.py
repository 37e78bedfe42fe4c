"""An encoder of your own: the first layers of the network, before its memory core.

python -m driver --config examples/rllib_style.json
"""

import gymnasium
import keras


def residual(observation_space: gymnasium.Space, width: int = 32) -> keras.Model:
    """Returns a model that maps observations, (batch, ...), to features, (batch, width)."""
    observation = keras.Input(observation_space.shape)
    x = keras.layers.Dense(width, name="embed")(observation)
    hidden = keras.layers.Dense(width, activation="tanh", name="hidden")(x)
    return keras.Model(observation, keras.layers.Add(name="skip")([x, hidden]), name="residual")
