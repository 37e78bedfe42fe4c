import re

from exarl_lite.models.summary import summarize
from tests import toy_envs
from tests.models import user_models
from tests.support import Rig


def section(text, title):
    lines = text.split(f"\n{title}")[1].split("\n\n")[0].splitlines()[1:]
    return [re.split(r"\s{2,}", line.strip()) for line in lines]


def test_every_layer_is_listed_in_order_with_its_shapes_and_parameters():
    model = {"window_layers": [5, 6], "dense": [7], "lstm_layers": [8], "head_dense": [9]}
    rig = Rig(
        **model,
        agent="A3C",
        model_type="LSTM",
        env=toy_envs.AnySpaces,
        env_kwargs={"observations": "window"},
        use_prev_action=True,
        use_prev_reward=True,
    )
    text = summarize(rig.blueprint)
    # An LSTM has 4 * units * (inputs + units + 1) parameters.
    assert section(text, "Layers")[1:] == [
        ["window_lstm_0", "LSTM", "(10, 3)", "(10, 5)", "180"],
        ["window_lstm_1", "LSTM", "(10, 5)", "(6,)", "288"],
        ["dense_0", "Dense (tanh)", "(6,)", "(7,)", "49"],
        ["lstm_0", "LSTM", "(11,)", "(8,)", "640"],
        ["head_dense_0", "Dense (tanh)", "(8,)", "(9,)", "81"],
        ["logits", "Dense", "(9,)", "(3,)", "30"],
        ["value", "Dense", "(9,)", "(1,)", "10"],
    ]
    assert text.endswith("Parameters: 1,278")
    assert [row[:2] for row in section(text, "Inputs")] == [
        ["observation", "(10, 3)"],
        ["previous_action", "(3,)"],
        ["previous_reward", "(1,)"],
    ]
    assert section(text, "State") == [["lstm_0_h", "(8,)"], ["lstm_0_c", "(8,)"]]
    assert [row[0] for row in section(text, "Heads")] == ["logits", "value"]


def test_use_lstm_puts_the_lstm_after_every_layer_of_a_custom_model():
    model = {"custom_model": user_models.plain, "use_lstm": True, "fcnet_hiddens": []}
    text = summarize(Rig(agent="PPO", model=model, use_prev_action=False).blueprint)
    assert section(text, "Layers")[1:5] == [
        ["custom_model/plain/first", "Dense", "(4,)", "(6,)", "30"],
        ["custom_model/plain/norm", "BatchNormalization", "(6,)", "(6,)", "24"],
        ["custom_model/plain/drop", "Dropout (0.2)", "(6,)", "(6,)", "0"],
        ["lstm_0", "LSTM", "(6,)", "(64,)", "18,176"],
    ]


def test_the_rows_account_for_every_weight():
    rig = Rig(
        agent="R2D2",
        model_type="Attention",
        env=toy_envs.AnySpaces,
        env_kwargs={"observations": "everything"},
        batch_norm=True,
    )
    assert sum(row.parameters for row in rig.blueprint.rows) == rig.learner.snapshot().weights.size
