"""Each export, run by its own runtime, acts as `Policy` does over whole episodes."""

import json
import zipfile

import gymnasium
import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

from exarl_lite import Policy, UsageError
from exarl_lite.tools.export.command import export_run
from tests import toy_envs
from tests.models import user_models
from tests.support import BRIEF, Rig

REMINDED = {"use_prev_action": True, "use_prev_reward": True}
MODELS = {
    "MLP": {"agent": "DQN", "env": toy_envs.Masked, "layer_norm": True, **REMINDED},
    "LSTM": {"agent": "R2D2", "lstm_layers": [6, 7], "batch_norm": True, "dropout": 0.3},
    "GRU": {
        "agent": "PPO",
        "model_type": "GRU",
        "env_kwargs": {"observations": "everything", "actions": "multi_discrete"},
        "window_layers": [4, 3],
        **REMINDED,
    },
    "Attention": {
        "agent": "A3C",
        "model_type": "Attention",
        "lstm_layers": [4, 6],
        "env_kwargs": {"actions": "box"},
        **REMINDED,
    },
    "Memory": {"agent": "R2D2", "model_type": "Memory", "gamma": "auto"},
    "slots": {"agent": "R2D2", "model_type": "Memory", "env_kwargs": {"actions": "multi_discrete"}},
    "SAC": {"agent": "SAC", "model_type": "LSTM", "env_kwargs": {"actions": "bounded"}},
    "TD3": {"agent": "TD3", "env_kwargs": {"actions": "bounded"}},
    "History": {"agent": "ModelBased", "conv_layers": [], "env_kwargs": {"actions": "bounded"}},
    "custom": {"model_type": "keras.layers:GRUCell", "custom_model": user_models.plain},
}


def onnx_runner(path):
    session = onnxruntime.InferenceSession(path)
    types = {"tensor(float)": "float32", "tensor(double)": "float64"}
    inputs = {x.name: (x.shape[1:], types.get(x.type, x.type[7:-1])) for x in session.get_inputs()}
    names = [x.name for x in session.get_outputs()]
    return inputs, lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def saved_model_runner(path):
    loaded = tf.saved_model.load(str(path))
    specs = loaded.signatures["serving_default"].structured_input_signature[1]
    inputs = {name: (tuple(spec.shape[1:]), spec.dtype.name) for name, spec in specs.items()}
    return inputs, lambda feed: loaded.signatures["serving_default"](**feed)


def keras_runner(path):
    with zipfile.ZipFile(path) as archive:
        assert "exarl_lite" not in json.dumps(json.loads(archive.read("config.json")))
    model = keras.saving.load_model(path, safe_mode=True)
    return {name: (x.shape[1:], x.dtype) for name, x in model.input.items()}, model


FORMATS = {
    "onnx": ("p.onnx", onnx_runner),
    "saved_model": ("p", saved_model_runner),
    "keras": ("p.keras", keras_runner),
}


def by_input_name(value, name="observation"):
    if not isinstance(value, dict | tuple):
        return {name: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in by_input_name(item, f"{name}_{key}").items()}


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_an_export_gives_the_policys_actions(tmp_path, model, file_format):
    settings = {**BRIEF, "env": toy_envs.AnySpaces, **MODELS[model]}
    folder = Rig(**settings).scramble().save(tmp_path)
    name, runner = FORMATS[file_format]
    export_run(folder, file_format, tmp_path / name)
    inputs, run = runner(tmp_path / name)
    policy, env = Policy.load(folder), settings["env"](**settings.get("env_kwargs", {}))

    for seed in range(6):
        observation, info = env.reset(seed=seed)
        policy.reset()
        reward, state, done = 0.0, {}, False
        while not done:
            given = by_input_name(observation) | info | {"previous_reward": reward} | state
            feed = {  # a batch of two equal rows; state that is not yet given is zero
                key: np.array([given.get(key, np.zeros(shape))] * 2, dtype)
                for key, (shape, dtype) in inputs.items()
            }
            outputs = {key: np.asarray(rows)[1] for key, rows in run(feed).items()}
            state = {key[5:]: value for key, value in outputs.items() if key.startswith("next_")}
            decision = policy.decide(observation, reward, info.get("action_mask"))
            for field in ("action", "q_values", "probabilities", "value"):
                if (expected := getattr(decision, field)) is not None:
                    expected = np.maximum(expected, -1e30)
                    np.testing.assert_allclose(outputs[field], expected, rtol=1e-3, atol=1e-3)
            observation, reward, done, _, info = env.step(decision.action)
    if model == "LSTM":
        assert set(state) == {"previous_action", "lstm_0_h", "lstm_0_c", "lstm_1_h", "lstm_1_c"}


@pytest.mark.parametrize(
    "file_format", ["onnx", pytest.param("saved_model", marks=pytest.mark.slow)]
)
def test_an_export_keeps_fine_values_and_has_an_output_for_each_part(tmp_path, file_format):
    env = toy_envs.AnySpaces(**toy_envs.FINE_SPACES)
    rig = Rig(**BRIEF, agent="PPO", env=type(env), env_kwargs=toy_envs.FINE_SPACES)
    folder, (name, runner) = rig.scramble().save(tmp_path), FORMATS[file_format]
    assert "is action.tuner" in export_run(folder, file_format, tmp_path / name)
    (inputs, run), policy = runner(tmp_path / name), Policy.load(folder)
    assert inputs["observation_level"][1] == "float32"
    for seed in range(5):
        given = by_input_name(observation := env.reset(seed=seed)[0])
        outputs = run({key: np.array([given[key]], dtype) for key, (_, dtype) in inputs.items()})
        for key, expected in by_input_name(policy.act(observation), "action").items():
            np.testing.assert_allclose(outputs[key][0], expected, rtol=0, atol=1e-3)
    with pytest.raises(UsageError, match=r"float64 for observation\.hertz.*Use --format onnx"):
        export_run(folder, "keras", tmp_path / "p.keras")


@pytest.mark.parametrize(
    ("file_format", "name", "message"),
    [
        ("tflite", "p", "onnx, saved_model or keras"),
        ("keras", "p.h5", r"end in \.keras"),
        ("saved_model", "policy", "exists already"),
    ],
)
def test_a_wrong_request_writes_nothing(tmp_path, file_format, name, message):
    folder = Rig(**BRIEF).save(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UsageError, match=message):
        export_run(folder, file_format, tmp_path / name)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("file_format", ["onnx", "saved_model"])
def test_inputs_with_names_in_another_script_are_told_apart_and_listed(tmp_path, file_format):
    keys = {"压力": (1,), "温度": (2,), "Débit": (3,)}
    space = gymnasium.spaces.Dict({key: gymnasium.spaces.Box(-1, 1, x) for key, x in keys.items()})
    folder = Rig(**BRIEF, env=toy_envs.AnySpaces, env_kwargs={"observations": space}).save(tmp_path)
    lines = export_run(folder, file_format, tmp_path / "export").splitlines()
    listed = {x.split()[0]: keys[x.rpartition(".")[2]] for x in lines if " is observation." in x}
    if file_format == "onnx":
        inputs = onnxruntime.InferenceSession(tmp_path / "export").get_inputs()
    else:
        signature = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
        inputs = signature.structured_input_signature[1].values()
    assert len(listed) == 3 and listed == {x.name: tuple(x.shape[1:]) for x in inputs}
