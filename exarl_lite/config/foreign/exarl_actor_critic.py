"""The keys of EXARL's DDPG, TD3 and SAC, which describe the actor and the critic one by one."""

from __future__ import annotations

from exarl_lite.config.entries import Entries, Remarks, put

RENAMED = {
    "actor_lr": "learning_rate",
    "actor_dense": "dense",
    "actor_dense_act": "activation",
    "actor_lstm_layers": "lstm_layers",
    "critic_lr": "critic_learning_rate",
    "critic_concat_dense": "critic_dense",
    "sac_alpha": "temperature",
    "std_dev": "action_noise",
}
# Its other spellings of keys that `exarl` goes on to translate.
_AS_FOR_DQN = {
    "actor_gauss_noise": "gauss_noise",
    "actor_out_activation": "out_activation",
    "replay_buffer_type": "buffer",
}
_SHARED = {  # with the actor, which decides
    "critic_dense_act": "activation",
    "critic_concat_dense_act": "activation",
    "critic_lstm_layers": "lstm_layers",
    "critic_gauss_noise": "gauss_noise",
}
NO_EFFECT = {
    (
        *("critic_state_dense", "critic_state_dense_act"),
        *("critic_action_dense", "critic_action_dense_act"),
    ): "a critic's first layer takes the observation and the action together",
    (
        *("value_lr", "value_dense", "value_dense_act", "value_out_act", "value_optimizer"),
    ): "SAC takes values from its target critics, and has no value network",
    ("repram",): "the log-probability is exact, and needs no small constant",
    ("actor_regularizer", "critic_regularizer"): "weights are penalised only inside a custom_model",
}
ONLY_AS = {
    **dict.fromkeys(
        ("actor_optimizer", "critic_optimizer"),
        (("adam",), "the optimizer is Adam, but see the key muon"),
    ),
    **dict.fromkeys(("actor_activation", "critic_activation"), (("tanh",), "an LSTM has tanh")),
    "actor_out_act": (("tanh",), "a tanh always keeps actions within their bounds"),
    "critic_out_act": (("linear",), "the outputs are always linear"),
}
_MODELS = {**dict.fromkeys(("ac", "ac2", "ac_td3", "sac"), "MLP"), "ac_lstm": "LSTM"}
_BUFFERS = {"uniform": "ReplayBuffer", "per": "PrioritizedReplayBuffer"}

KEYS = (*RENAMED, *_AS_FOR_DQN, *_SHARED)


def translate(entries: Entries, remarks: Remarks) -> None:
    for key, names in (("model_type", _MODELS), ("replay_buffer_type", _BUFFERS)):
        if key in entries and (name := str(entries[key].value).strip().lower()) in names:
            entries[key] = entries[key]._replace(value=names[name])
    if "sac_alpha" in entries:  # it is constant there
        entries.setdefault("learn_temperature", entries["sac_alpha"]._replace(value=False))
    for theirs, ours in (RENAMED | _AS_FOR_DQN).items():
        if theirs in entries:
            put(entries, ours, entries.pop(theirs))
    for theirs, ours in _SHARED.items():
        entry = entries.pop(theirs, None)
        if entry is not None and (ours not in entries or entries[ours].value != entry.value):
            remarks.no_effect(entry.spelling, "the critics take the actor's")
