import keras
import pytest
from gymnasium import spaces

from exarl_lite.learning.optimizers import decay_mask
from exarl_lite.models import layout
from tests import toy_envs
from tests.support import SMALL, Rig

IMAGES = {"env": toy_envs.AnySpaces, "env_kwargs": {"observations": spaces.Box(0, 1, (12, 12, 3))}}


def decaying(variables):
    shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
    masks = layout.views(shapes, decay_mask(variables))
    assert all(mask.min() == mask.max() for mask in masks.values())
    return {name for name, mask in masks.items() if mask.any()}


@pytest.mark.parametrize(
    ("given", "shrunk", "spared"),
    [
        ({"model_type": "GRU"}, {"gru_0/recurrent_kernel", "state_value/kernel"}, {"gru_0/bias"}),
        (IMAGES, {"conv_0/kernel"}, {"conv_0/bias"}),
        (
            {"model_type": "Memory", "lstm_layers": [8]},
            {"lru_0/input/kernel", "attention_0/query/kernel"},
            {"lru_0/lambda/kernel", "attention_0/position/bias", "attention_0/position/kernel"},
        ),
    ],
    ids=["GRU", "convolutions", "Memory"],
)
def test_kernels_decay_and_biases_do_not_whatever_their_shapes(given, shrunk, spared):
    variables = Rig(**SMALL | given).network.trainable
    found = decaying(variables)
    assert shrunk <= found and spared <= variables.keys() - found
    assert all(name.endswith("kernel") for name in found)


def test_the_users_weights_decay_by_their_own_names():
    named = {"kernel": (3, 1), "bias": (2, 6), "gamma": (4, 4), "mixing": (4, 4), "offset": (4,)}
    variables = {
        f"custom_model/{index}": keras.Variable("zeros", shape, "float32", name=name)
        for index, (name, shape) in enumerate(named.items())
    }
    assert decaying(variables) == {"custom_model/0", "custom_model/3"}
