import keras
import numpy as np

from exarl_lite.learning.optimizers import Adam


def test_the_steps_are_those_of_keras():
    gradients = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32)
    variable = keras.Variable(np.zeros(5, np.float32))
    theirs = keras.optimizers.Adam(0.1, epsilon=1e-3, global_clipnorm=2.0)
    weights = mean = square = np.zeros(5, np.float32)
    for count, gradient in enumerate(map(keras.ops.convert_to_tensor, gradients), 1):
        theirs.apply([gradient], [variable])
        change, mean, square, _ = Adam(1e-3, 2.0).step(gradient, mean, square, count, 0.1)
        weights = weights + change
    np.testing.assert_allclose(weights, variable.numpy(), rtol=1e-4, atol=1e-5)
