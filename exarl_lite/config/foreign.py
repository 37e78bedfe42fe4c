"""Other frameworks' spellings, turned into ours before anything else sees them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from exarl_lite.config.values import Keywords
from exarl_lite.errors import UsageError

_AGENT_NAMES = {"dqn-v0": "DQN", "dqn-v1": "DQN", "dqn-v2": "DQN", "a2c": "A3C"}
_RENAMED = {
    "lstm_cell_size": "lstm_layers",
    "lstm_use_prev_action": "use_prev_action",
    "lstm_use_prev_reward": "use_prev_reward",
    "fcnet_hiddens": "dense",
    "fcnet_activation": "activation",
    "post_fcnet_hiddens": "head_dense",
    "max_seq_len": "trajectory_length",
    "attention_num_heads": "attention_heads",
    "num_discrete_step": "action_bins",
}
_CORE_SWITCHES = {"use_lstm": "LSTM", "use_attention": "Attention"}

FOREIGN_KEYS = (*_RENAMED, *_CORE_SWITCHES)


def translate(given: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """One source's keys (a file's, or the flags) in our spelling. They will override `earlier`."""
    values = dict(given)
    if "framework" in values:
        raise UsageError(
            "framework is RLlib's key. Remove it: models here are always Keras on TensorFlow."
        )
    spelt_as = {key: key for key in values}

    def put(key: str, value: Any, spelling: str) -> None:
        if key in values and str(values[key]).lower() != str(value).lower():
            raise UsageError(
                f"{spelling} sets {key} to {value!r}, but {spelt_as[key]} sets it to "
                f"{values[key]!r}. Keep one."
            )
        values[key], spelt_as[key] = value, spelling

    if "model" in values:
        wanted = "an object of model keys. To choose a core, use model_type"
        for key, value in _as(Keywords, "model", values.pop("model"), wanted).items():
            put(key, value, f"model.{key}")
    for foreign, ours in _RENAMED.items():
        if foreign in values:
            put(ours, values.pop(foreign), foreign)
    switches = {
        key: _as(bool, key, values.pop(key), "true or false")
        for key in _CORE_SWITCHES
        if key in values
    }
    for key, on in switches.items():
        if on:
            put("model_type", _CORE_SWITCHES[key], key)
    core = str(values.get("model_type", earlier.get("model_type", "LSTM")))  # LSTM: R2D2's default
    for key, on in switches.items():
        if not on and core.lower() == _CORE_SWITCHES[key].lower():
            put("model_type", "MLP", f"{key} false")

    agent = str(values.get("agent")).lower()
    if agent in _AGENT_NAMES:
        values["agent"] = _AGENT_NAMES[agent]
    if agent == "a2c":
        put("workflow", "sync", "agent A2C (A3C in lockstep)")
    if values.get("convert_action_type") is False:
        values["convert_action_type"] = "False"
    custom_model = values.get("custom_model")
    if isinstance(custom_model, str) and ":" not in custom_model and custom_model.lower() != "null":
        raise UsageError(
            f"custom_model is {custom_model!r}, but there is no registry of model names. "
            f"Say where the function is: path/file.py:{custom_model} or module:{custom_model}."
        )
    return values


def _as(kind: Any, key: str, value: Any, wanted: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError:
        raise UsageError(f"{key} is {value!r}, but must be {wanted}.") from None
