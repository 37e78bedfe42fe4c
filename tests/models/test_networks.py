"""The NumPy network that acts and the Keras network that learns are the same function."""

import keras.src
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st

from exarl_lite import UsageError
from exarl_lite.models import layout
from exarl_lite.models.keras.cores import LinearRecurrentCore
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.models.spec import LayerSpec
from tests import toy_envs
from tests.support import SMALL, Rig, tensors

CORES = ["LSTM", "GRU", "Attention"]
WIDTHS = st.sampled_from([[], [2], [6], [6, 4]])
MODELS = st.fixed_dictionaries(
    {
        "agent": st.sampled_from(["DQN", "PPO"]),
        "model_type": st.sampled_from(["MLP", *CORES]),
        "env_kwargs": st.fixed_dictionaries(
            {
                "observations": st.sampled_from(list(toy_envs.SPACES)),
                "actions": st.sampled_from(["discrete", "multi_discrete", "multi_binary"]),
            }
        ),
        "dense": WIDTHS,
        "lstm_layers": WIDTHS.filter(bool),
        "head_dense": WIDTHS,
        "activation": st.sampled_from(["relu", "tanh", "elu", "sigmoid", "linear"]),
        "memory_length": st.integers(1, 5),
        "dropout": st.sampled_from([0, 0.5]),
        **dict.fromkeys(
            ["batch_norm", "layer_norm", "dueling", "use_prev_action", "use_prev_reward"],
            st.booleans(),
        ),
        "normalize_observations": st.booleans(),
    }
)


def step_by_step(rig, steps, state):
    network = NumpyNetwork(rig.blueprint, {})
    network.load(rig.learner.snapshot())
    outputs = []
    for t in range(steps.episode_start.shape[1]):
        output, state = network(steps.select(np.s_[:, t]), state)
        outputs.append(output)
    return {name: np.stack([o[name] for o in outputs], axis=1) for name in outputs[0]}, state


def rollout_of_12(**model):
    sizes = {"envs_per_actor": 3, "update_block": 36, "updates_per_step": 1, "rollout_length": 12}
    rig = Rig(**{"env": toy_envs.AnySpaces, **SMALL, **sizes, **model}).scramble()
    return rig, rig.collect()


def seen(observations, **model):
    return {"env_kwargs": {"observations": observations}, **model}


@settings(max_examples=18)
@given(MODELS)
@example(seen("window", window_layers=[3, 4], model_type="GRU"))
@example(seen("everything", window_layers=[3], model_type="Attention", lstm_layers=[4, 6]))
@example(seen(spaces.Box(0, 255, (2, 20, 17), np.uint8), model_type="LSTM", lstm_layers=[3, 5]))
@example(seen(spaces.Box(0, 255, (2, 6, 7, 3), np.uint8), normalize_observations=False))
@example(seen(spaces.Box(0, 1, (6, 7)), conv_layers=[[2, 3, 2]]))
@example(seen("dict", model_type="History", memory_length=7, use_prev_action=True))
@example(seen("scalar", model_type="History", memory_length=1, use_prev_reward=True))
@example(seen("window", model_type="History", memory_length=20, normalize_observations=False))
@example({"agent": "A3C", "env_kwargs": {"actions": "box"}, "use_prev_action": True})
def test_numpy_step_by_step_equals_keras_on_the_whole_sequence(model):
    rig, rollout = rollout_of_12(**model)
    _, state = step_by_step(
        rig, rollout.steps, np.zeros((3, layout.size(rig.blueprint.state)), "f")
    )
    steps = rig.collect().steps  # entered with a state that is not zero

    expected, expected_state = step_by_step(rig, steps, state)
    passes = rig.passes()
    outputs, end_state = passes.run("online", tensors(steps), passes.state(tensors(state)))

    assert outputs.keys() == expected.keys()
    for name, output in outputs.items():
        assert expected[name].dtype == np.float32
        np.testing.assert_allclose(output, expected[name], rtol=1e-3, atol=1e-4)
    for name, piece in layout.views(rig.blueprint.state, expected_state).items():
        np.testing.assert_allclose(end_state[name], piece, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("core", [*CORES, "History"])
def test_an_episodes_start_zeroes_the_state_of_just_that_env(core):
    rig, rollout = rollout_of_12(model_type=core)
    zero = np.zeros((3, layout.size(rig.blueprint.state)), np.float32)
    _, warm = step_by_step(rig, rollout.steps, zero)
    step = rollout.steps.select(np.s_[:, :1])._replace(
        episode_start=np.array([[1], [0], [0]], bool)
    )

    from_warm, from_zero = (step_by_step(rig, step, s)[0]["q_values"] for s in (warm, zero))
    assert np.array_equal(from_warm[0], from_zero[0])
    assert not np.allclose(from_warm[1], from_zero[1])
    assert not np.allclose(from_warm[2], from_zero[2])


def test_attention_sees_its_memory_in_order_and_no_further():
    rig, rollout = rollout_of_12(model_type="Attention", memory_length=3)
    steps = rollout.steps._replace(episode_start=np.zeros((3, 13), bool))
    zero = np.zeros((3, layout.size(rig.blueprint.state)), np.float32)

    def last_output(order):
        return step_by_step(rig, steps.select(np.s_[:, order]), zero)[0]["q_values"][:, -1]

    usual = last_output([0, 1, 2, 3, 4])
    assert np.array_equal(last_output([9, 1, 2, 3, 4]), usual)
    assert not np.allclose(last_output([0, 9, 2, 3, 4]), usual)
    assert not np.allclose(last_output([0, 2, 1, 3, 4]), usual)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (seen("vector", window_layers=[4]), r"window_layers needs a 2-D Box.*\(4,\)"),
        (seen("vector", conv_layers=[[4, 2, 1]]), "conv_layers needs a Box of 2 to 4 axes"),
        (seen("image", conv_layers=[[4, 5, 2], [4, 3, 1]]), "kernel of 3 in layer 2.*2 x 2"),
        ({"env_kwargs": {"actions": "box"}}, "A3C or PPO.*convert_action_type"),
    ],
)
def test_a_model_that_cannot_fit_the_env_is_refused(model, message):
    with pytest.raises(UsageError, match=message):
        Rig(env=toy_envs.AnySpaces, **model)


@pytest.mark.parametrize(
    ("shape", "channels", "image"),
    [
        ((8, 8, 12), "auto", (8, 8, 12)),
        ((12, 8, 8), "auto", (8, 8, 12)),
        ((3, 16, 96), "auto", (16, 96, 3)),
        ((9, 7, 3), "auto", (9, 7, 3)),
        ((7, 9, 20), "last", (7, 9, 20)),
        ((8, 8, 8), "first", (8, 8, 8)),
    ],
)
def test_convolutions_run_over_the_images_sides(shape, channels, image):
    rig = Rig(env=toy_envs.AnySpaces, **seen(spaces.Box(0, 1, shape)), image_channels=channels)
    assert next(row.input_shape for row in rig.blueprint.rows if row.name == "conv_0") == str(image)


def test_an_lru_keeps_its_memory_exactly_where_products_are_rounded_as_on_a_gpu(monkeypatch):
    def as_tf32(x):
        if isinstance(x, str):
            return x
        bits = np.array(keras.ops.convert_to_numpy(x), np.float32).view(np.uint32)
        return ((bits + 0x1000) & 0xFFFFE000).view(np.float32)  # 10 bits of 23

    def rounding(product):
        return lambda *operands: product(*map(as_tf32, operands))

    core = LinearRecurrentCore(LayerSpec("lru", "lru", {"units": 8}), "float32")
    core(keras.Input((1, 2)), keras.Input((1,)), [keras.Input((8,))] * 2, training=False)
    core.layers["lru/input"].kernel.assign(np.zeros((8, 16)))  # so only the memory is left
    for ops in (keras.ops, keras.src.ops):  # ours, and those of Keras's own layers
        for name in ("matmul", "einsum"):
            monkeypatch.setattr(ops, name, rounding(getattr(ops, name)))
    x, running, *state = tensors([np.ones(x, "f") for x in ((1, 256, 2), (1, 256), (1, 8), (1, 8))])
    _, (real, imaginary) = core(x, running, state, training=True)

    decay, turn = np.exp(core.layers["lru/lambda"].kernel.numpy().astype(float)).reshape(2, 8)
    expected = (1 + 1j) * np.exp(256 * (-decay + 1j * turn))
    np.testing.assert_allclose(np.array(real)[0] + 1j * np.array(imaginary)[0], expected, atol=1e-4)
