"""EXARL's keys and names. Each becomes one of ours, or is reported as having no effect."""

from __future__ import annotations

from statistics import fmean
from typing import Annotated

from pydantic import BeforeValidator

from exarl_lite.config.entries import Entries, Entry, Notices, put, read_as, rename, word_of
from exarl_lite.config.values import FractionBelowOne, Number, as_list
from exarl_lite.errors import UsageError

# EXARL's CartPole is Gymnasium's with 200 steps. The extra ranks that it accepts do nothing.
ENV_IDS = {"ExaCartPoleStatic-v0": "CartPole-v0"}

_AGENTS = {
    **dict.fromkeys(("dqn", "dqn-v0", "dqn-v1", "dqn-v2"), "DQN"),
    **dict.fromkeys(("sac", "sac-v0", "sac-v1"), "SAC"),
    **dict.fromkeys(("td3", "td3-v0", "td3-v1"), "TD3"),
    **dict.fromkeys(("ddpg", "ddpg-v0", "ddpg-vtrace-v0"), "DDPG"),
    "r2d2": "R2D2",
    "a2c": "A3C",
}
_NEAREST_AGENTS = {
    **dict.fromkeys(("sac", "tqc", "crossq", "droq"), "SAC"),
    **dict.fromkeys(("td3", "d4pg"), "TD3"),
    "ddpg": "DDPG",
    "trpo": "PPO",
    **dict.fromkeys(("impala", "appo", "a2c"), "A3C, which uses V-trace"),
    **dict.fromkeys(("drqn", "r2d"), "R2D2"),
    **dict.fromkeys(("dqn", "rainbow", "c51", "apex"), "DQN"),
}
RENAMED = {
    "discount": "gamma",
    "priority_scale": "priority_exponent",
    "num_discrete_step": "action_bins",
    "actor_lr": "learning_rate",
    "actor_dense": "dense",
    "actor_dense_act": "activation",
    "actor_lstm_layers": "lstm_layers",
    "critic_lr": "critic_learning_rate",
    "critic_concat_dense": "critic_dense",
    "sac_alpha": "temperature",
    "std_dev": "action_noise",
}
# EXARL's DDPG, TD3 and SAC have their own names for these keys of its DQN.
_SYNONYMS = {
    "actor_gauss_noise": "gauss_noise",
    "actor_out_activation": "out_activation",
    "replay_buffer_type": "buffer",
}
_TAKEN_FROM_ACTOR = {
    "critic_dense_act": "activation",
    "critic_concat_dense_act": "activation",
    "critic_lstm_layers": "lstm_layers",
    "critic_gauss_noise": "gauss_noise",
}
_MODELS = {**dict.fromkeys(("ac", "ac2", "ac_td3", "sac"), "MLP"), "ac_lstm": "LSTM"}
_BUFFERS = {"uniform": "ReplayBuffer", "per": "PrioritizedReplayBuffer"}
_NO_EFFECT = {
    "EXARL does not use this either": (
        *("dev_affinity", "affinity", "sgd_period", "max_model_lag"),
        *("default_agent_cfg", "default_env_cfg", "default_model_cfg", "default_workflow_cfg"),
    ),
    "EXARL does not use this either; max_grad_norm clips gradients here": ("clipnorm", "clipvalue"),
    "weights are penalised only inside a custom_model": (
        *("regularizer", "actor_regularizer", "critic_regularizer"),
    ),
    "plots choose their own window, and the display takes 20": ("rolling_reward_length",),
    "the logs are written as each rollout arrives": ("log_frequency",),
    "actors send rollouts whose length follows update_block or rollout_length": (
        *("batch_step_frequency", "batch_episode_frequency"),
    ),
    "nothing here needs mpi4py's options changed": ("mpi4py_rc",),
    "name your own agent as path/file.py:name": ("load_agent_module", "load_agent_path"),
    "there is no one-sided MPI here": (
        *("data_structure", "loss_data_structure"),
        *("target_weight_structure", "data_structure_length"),
    ),
    "a critic's first layer takes the observation and the action together": (
        *("critic_state_dense", "critic_state_dense_act"),
        *("critic_action_dense", "critic_action_dense_act"),
    ),
    "SAC takes values from its target critics, and has no value network": (
        *("value_lr", "value_dense", "value_dense_act", "value_out_act", "value_optimizer"),
    ),
    "the log-probability is exact, and needs no small constant": ("repram",),
}
_REASONS = {key: reason for reason, keys in _NO_EFFECT.items() for key in keys}
_OFF = ("false", "none", "null", "0", "0.0")
# With one of these values, a key asks for what happens here anyway. Any other value gets a notice.
_ONLY_AS = {
    **dict.fromkeys(
        ("optimizer", "actor_optimizer", "critic_optimizer"),
        (("adam",), "the optimizer is Adam, but see the key muon"),
    ),
    **dict.fromkeys(
        ("out_activation", "critic_out_act"), (("linear",), "the outputs are always linear")
    ),
    **dict.fromkeys(("actor_activation", "critic_activation"), (("tanh",), "an LSTM has tanh")),
    "actor_out_act": (("tanh",), "a tanh always keeps actions within their bounds"),
    "action_type": (
        ("variable",),
        "the agent always acts; for random play, use the random workflow",
    ),
    "profile": (_OFF, "summary.json always has each rank's account of its time"),
    "cutoff": (_OFF, "steady returns are as often a failure as a success; use target_return"),
    "save_weights_per_episode": (_OFF, "the best policy is kept, and checkpoints go by time"),
    "weight_file": (_OFF, "EXARL's weights are pickles, which are never opened; see warm_start"),
}
_NEVER_LINEAR = 1e9  # a huber_delta that no error reaches
_Rates = Annotated[list[FractionBelowOne], BeforeValidator(as_list)]
_Levels = Annotated[list[Number], BeforeValidator(as_list)]

KEYS = (
    *(*RENAMED, *_SYNONYMS, *_TAKEN_FROM_ACTOR, *_REASONS, *_ONLY_AS),
    *("loss", "gauss_noise", "log_level"),
)


def translate(entries: Entries, notices: Notices) -> None:
    for key, names in (("model_type", _MODELS), ("replay_buffer_type", _BUFFERS)):
        if (name := word_of(entries.get(key))) in names:
            _set_value(entries, key, names[name])
    if "sac_alpha" in entries:  # EXARL keeps the temperature constant
        entries.setdefault("learn_temperature", entries["sac_alpha"]._replace(value=False))
    rename(entries, RENAMED | _SYNONYMS)
    for theirs, ours in _TAKEN_FROM_ACTOR.items():
        entry = entries.pop(theirs, None)
        if entry is not None and (ours not in entries or entries[ours].value != entry.value):
            notices.no_effect(entry.spelling, "the critics take the actor's")
    for key in [key for key in entries if key in _REASONS]:
        notices.no_effect(entries.pop(key).spelling, _REASONS[key])
    for key, (values, reason) in _ONLY_AS.items():
        if (entry := entries.pop(key, None)) and word_of(entry) not in values:
            notices.no_effect(entry.spelling, reason)
    _translate_agent(entries)
    _translate_names(entries, notices)
    _translate_model(entries, notices)


def _set_value(entries: Entries, key: str, value: str) -> None:
    entries[key] = entries[key]._replace(value=value)


def _translate_agent(entries: Entries) -> None:
    name = word_of(agent := entries.get("agent"))
    if agent is None or ":" in name:
        return
    if name in _AGENTS:
        _set_value(entries, "agent", _AGENTS[name])
    elif nearest := [ours for theirs, ours in _NEAREST_AGENTS.items() if theirs in name]:
        raise UsageError(f"There is no agent {agent.value!r} here. The nearest is {nearest[0]}.")
    if name == "a2c":
        put(entries, "workflow", Entry("sync", "agent A2C (A3C in lockstep)", agent.source))


def _translate_names(entries: Entries, notices: Notices) -> None:
    if word_of(entries.get("workflow")) == "rma":
        _set_value(entries, "workflow", "async")
        notices.add("The rma workflow runs as async, which also takes several learners.")
    if word_of(entries.get("buffer")) in ("nstepbuffer", "simplebuffer"):
        notices.add(
            f"{entries['buffer'].value} runs as ReplayBuffer: uniform replay, with returns over "
            "return_steps steps."
        )
        _set_value(entries, "buffer", "ReplayBuffer")
    conversion = word_of(entries.get("convert_action_type"))
    if conversion == "continuous":
        notices.no_effect(
            "convert_action_type", "every agent here takes discrete actions as they are"
        )
    if conversion in ("continuous", *_OFF):
        _set_value(entries, "convert_action_type", "False")
    if levels := entries.pop("log_level", None):
        tensorflow, *python = read_as(_Levels, levels, "two levels from 0 to 3") or [3]
        put(entries, "verbose", levels._replace(value=tensorflow < 3))
        if min(python, default=3) < 3:
            notices.no_effect("the second log_level", "there is no debug log")


def _translate_model(entries: Entries, notices: Notices) -> None:
    if loss := entries.pop("loss", None):
        if word_of(loss) in ("mse", "mean_squared_error"):
            entries.setdefault("huber_delta", loss._replace(value=_NEVER_LINEAR))
        elif word_of(loss) in ("huber", "huber_loss"):
            entries.setdefault("huber_delta", loss._replace(value=1.0))  # as in Keras
        else:
            notices.no_effect("loss", "it can be mse or huber; for another, write an Agent")
    if noise := entries.pop("gauss_noise", None):  # despite its name, these are rates of dropout
        rates = read_as(_Rates, noise, "a list of dropout rates below 1") or [0.0]
        put(entries, "dropout", noise._replace(value=round(fmean(rates), 12)))
        if len(set(rates)) > 1:
            notices.add(
                f"All layers share one dropout, the mean of gauss_noise: {fmean(rates):.3g}."
            )
