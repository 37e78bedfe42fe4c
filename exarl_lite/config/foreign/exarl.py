"""EXARL's keys and names. Each becomes one of ours, or is reported as having no effect."""

from __future__ import annotations

from statistics import fmean
from typing import Annotated

from pydantic import BeforeValidator

from exarl_lite.config.entries import Entries, Entry, Remarks, put, read_as
from exarl_lite.config.foreign import exarl_actor_critic
from exarl_lite.config.values import FractionBelowOne, Number, as_list
from exarl_lite.errors import UsageError

# Its CartPole is Gymnasium's, with 200 steps. It can be given ranks, but has no work for them.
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
}
_UNUSED_THERE = "EXARL does not use this either"
_NO_EFFECT = {
    key: reason
    for keys, reason in {
        ("dev_affinity", "affinity", "sgd_period", "max_model_lag"): _UNUSED_THERE,
        tuple(
            f"default_{kind}_cfg" for kind in ("agent", "env", "model", "workflow")
        ): _UNUSED_THERE,
        ("clipnorm", "clipvalue"): f"{_UNUSED_THERE}; max_grad_norm clips gradients here",
        ("regularizer",): "weights are penalised only inside a custom_model",
        ("rolling_reward_length",): "plots choose their own window, and the display takes 20",
        ("log_frequency",): "the logs are written as each rollout arrives",
        ("batch_step_frequency", "batch_episode_frequency"): (
            "actors send rollouts whose length follows update_block or rollout_length"
        ),
        ("mpi4py_rc",): "nothing here needs mpi4py's options changed",
        ("load_agent_module", "load_agent_path"): "name your own agent as path/file.py:name",
        (
            *("data_structure", "loss_data_structure"),
            *("target_weight_structure", "data_structure_length"),
        ): "there is no one-sided MPI here",
        **exarl_actor_critic.NO_EFFECT,
    }.items()
    for key in keys
}
_OFF = ("false", "none", "null", "0", "0.0")
# Keys that ask for just what happens here if they have one of these values, and else cannot be met.
_ONLY_AS = {
    "optimizer": (("adam",), "the optimizer is Adam, but see the key muon"),
    "out_activation": (("linear",), "the outputs are always linear"),
    "action_type": (
        ("variable",),
        "the agent always acts; for random play, use the random workflow",
    ),
    "profile": (_OFF, "summary.json always has each rank's account of its time"),
    "cutoff": (_OFF, "steady returns are as often a failure as a success; use target_return"),
    "save_weights_per_episode": (_OFF, "the best policy is kept, and checkpoints go by time"),
    "weight_file": (_OFF, "EXARL's weights are pickles, which are never opened; see warm_start"),
    **exarl_actor_critic.ONLY_AS,
}
_NEVER_LINEAR = 1e9  # a huber_delta that no error reaches
_Rates = Annotated[list[FractionBelowOne], BeforeValidator(as_list)]
_Levels = Annotated[list[Number], BeforeValidator(as_list)]

KEYS = (
    *RENAMED,
    *_NO_EFFECT,
    *_ONLY_AS,
    "loss",
    "gauss_noise",
    "log_level",
    *exarl_actor_critic.KEYS,
)


def translate(entries: Entries, remarks: Remarks) -> None:
    exarl_actor_critic.translate(entries, remarks)
    for foreign, ours in RENAMED.items():
        if foreign in entries:
            put(entries, ours, entries.pop(foreign))
    for key in [key for key in entries if key in _NO_EFFECT]:
        remarks.no_effect(entries.pop(key).spelling, _NO_EFFECT[key])
    for key, (values, reason) in _ONLY_AS.items():
        if (entry := entries.pop(key, None)) and _word(entry) not in values:
            remarks.no_effect(entry.spelling, reason)
    _translate_agent(entries)
    _translate_names(entries, remarks)
    _translate_model(entries, remarks)


def _word(entry: Entry | None) -> str:
    return "" if entry is None else str(entry.value).strip().lower()


def _translate_agent(entries: Entries) -> None:
    name = _word(agent := entries.get("agent"))
    if agent is None or ":" in name:
        return
    if name in _AGENTS:
        entries["agent"] = agent._replace(value=_AGENTS[name])
    elif nearest := [ours for theirs, ours in _NEAREST_AGENTS.items() if theirs in name]:
        raise UsageError(f"There is no agent {agent.value!r} here. The nearest is {nearest[0]}.")
    if name == "a2c":
        put(entries, "workflow", Entry("sync", "agent A2C (A3C in lockstep)", agent.source))


def _translate_names(entries: Entries, remarks: Remarks) -> None:
    def rename(key: str, value: str) -> None:
        entries[key] = entries[key]._replace(value=value)

    if _word(entries.get("workflow")) == "rma":
        rename("workflow", "async")
        remarks.say("The rma workflow runs as async, which also takes several learners.")
    if _word(entries.get("buffer")) in ("nstepbuffer", "simplebuffer"):
        remarks.say(
            f"{entries['buffer'].value} runs as ReplayBuffer: uniform replay, with returns over "
            "return_steps steps."
        )
        rename("buffer", "ReplayBuffer")
    if _word(entries.get("convert_action_type")) == "continuous":
        remarks.no_effect(
            "convert_action_type", "every agent here takes discrete actions as they are"
        )
        rename("convert_action_type", "False")
    elif _word(entries.get("convert_action_type")) in _OFF:
        rename("convert_action_type", "False")
    if levels := entries.pop("log_level", None):
        tensorflow, *python = read_as(_Levels, levels, "two levels from 0 to 3") or [3]
        put(entries, "verbose", levels._replace(value=tensorflow < 3))
        if min(python, default=3) < 3:
            remarks.no_effect("the second log_level", "there is no debug log")


def _translate_model(entries: Entries, remarks: Remarks) -> None:
    if loss := entries.pop("loss", None):
        if _word(loss) in ("mse", "mean_squared_error"):
            entries.setdefault("huber_delta", loss._replace(value=_NEVER_LINEAR))
        elif _word(loss) in ("huber", "huber_loss"):
            entries.setdefault("huber_delta", loss._replace(value=1.0))  # as in Keras
        else:
            remarks.no_effect("loss", "it can be mse or huber; for another, write an Agent")
    if noise := entries.pop("gauss_noise", None):  # despite its name, these are rates of dropout
        rates = read_as(_Rates, noise, "a list of dropout rates below 1") or [0.0]
        put(entries, "dropout", noise._replace(value=round(fmean(rates), 12)))
        if len(set(rates)) > 1:
            remarks.say(
                f"All layers share one dropout, the mean of gauss_noise: {fmean(rates):.3g}."
            )
