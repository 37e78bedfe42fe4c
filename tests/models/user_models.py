"""Custom models, as a user would write them."""

import keras
import numpy as np


def plain(observation_space, width=6):
    return keras.Sequential(
        [
            keras.layers.Dense(width, name="first", kernel_regularizer=keras.regularizers.L2(0.1)),
            keras.layers.BatchNormalization(name="norm"),
            keras.layers.Dropout(0.2, name="drop"),
        ],
        name="plain",
    )


def for_dict(observation_space):
    inputs = {
        "a": keras.Input(observation_space["a"].shape, name="a"),
        "b": {"c": keras.Input((), dtype="int32")},
    }
    embedded = keras.layers.Embedding(int(observation_space["b"]["c"].n), 3)(inputs["b"]["c"])
    return keras.Model(inputs, keras.layers.Concatenate()([inputs["a"], embedded]))


class FlagAsFeature(keras.layers.Layer):
    """Its output tells which `training` flag it got."""

    def call(self, x, training=None):
        return keras.ops.zeros_like(x) + {True: 1.0, False: 0.0, None: np.nan}[training]


def flag_as_feature(observation_space):
    return FlagAsFeature()


class Doubled(keras.layers.Layer):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(width)

    def call(self, x):
        return 2 * self.dense(x)


def own_class(observation_space, width=5):
    return Doubled(width)


def with_lambda(observation_space):
    return keras.Sequential([keras.layers.Lambda(lambda x: x * 2), keras.layers.Dense(5)])


class Projection(keras.layers.Layer):
    """Its matrix is a constant, not a weight."""

    def __init__(self, matrix):
        super().__init__()
        self.matrix = matrix.astype(np.float32)

    def call(self, x):
        return keras.ops.sin(keras.ops.matmul(x, self.matrix))


def random_features(observation_space):
    return Projection(np.random.randn(4, 6) + observation_space.sample()[0])  # noqa: NPY002


def unseeded_features(observation_space):
    return Projection(np.random.default_rng().normal(size=(4, 6)))


def noisy_cell(units):
    return keras.layers.GRUCell(units, dropout=0.2)
