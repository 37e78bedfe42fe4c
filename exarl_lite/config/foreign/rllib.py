"""RLlib's model keys."""

from __future__ import annotations

from exarl_lite.config.entries import (
    Entries,
    Entry,
    Notices,
    put,
    read_as,
    rename,
    tidy_key,
    word_of,
)
from exarl_lite.config.values import Keywords
from exarl_lite.errors import UsageError

_RENAMED = {
    "lstm_cell_size": "lstm_layers",
    "lstm_use_prev_action": "use_prev_action",
    "lstm_use_prev_reward": "use_prev_reward",
    "fcnet_hiddens": "dense",
    "fcnet_activation": "activation",
    "post_fcnet_hiddens": "head_dense",
    "max_seq_len": "trajectory_length",
    "attention_num_heads": "attention_heads",
}
_CORE_SWITCHES = {"use_lstm": "LSTM", "use_attention": "Attention"}

SETTLED_LAST = ("attention_dim",)
KEYS = (*_RENAMED, *_CORE_SWITCHES, *SETTLED_LAST, "model")


def translate(entries: Entries, earlier: Entries) -> None:
    if "framework" in entries:
        raise UsageError(
            "framework is RLlib's key. Remove it: models here are always Keras, and backend "
            "chooses between tensorflow and jax."
        )
    if model := entries.pop("model", None):
        wanted = "an object of model keys. To choose a core, use model_type"
        for key, value in read_as(Keywords, model, wanted).items():
            put(entries, tidy_key(key), Entry(value, f"model.{tidy_key(key)}", model.source))
    rename(entries, _RENAMED)
    _switch_core(entries, earlier)

    name = entries["custom_model"].value if "custom_model" in entries else None
    if isinstance(name, str) and ":" not in name and name.lower() != "null":
        raise UsageError(
            f"custom_model is {name!r}, but there is no registry of model names. "
            f"Say where the function is: path/file.py:{name} or module:{name}."
        )


def settle(entries: Entries, notices: Notices) -> None:
    """Drops the keys of the core that is off, which RLlib's configs often keep."""
    core = entries.get("model_type")
    if core is not None and _by_switch(core):
        for key, entry in list(entries.items()):
            name = entry.spelling.removeprefix("model.")
            if name in _RENAMED and name.startswith("lstm_"):
                reason = "use_attention is on. Attention's width is attention_dim"
                notices.no_effect(entries.pop(key).spelling, reason)
    if width := entries.pop("attention_dim", None):
        if word_of(core) == "attention":
            put(entries, "lstm_layers", width)
        else:
            notices.no_effect(width.spelling, "model_type is not Attention")


def _by_switch(core: Entry) -> bool:
    return core.spelling.endswith("use_attention")


def _switch_core(entries: Entries, earlier: Entries) -> None:
    switches = {core: entries.pop(key) for key, core in _CORE_SWITCHES.items() if key in entries}
    on = {core: read_as(bool, entry, "true or false") for core, entry in switches.items()}
    for core, entry in switches.items():
        if on[core]:
            put(entries, "model_type", entry._replace(value=core))
    before, now = earlier.get("model_type"), entries.get("model_type")
    if before and now and _by_switch(before) and word_of(now) == "attention":
        entries["model_type"] = now._replace(spelling=before.spelling)  # `settle` looks for it
    current = word_of(now or before) or "lstm"  # which is R2D2's default
    for core, entry in switches.items():
        if not on[core] and current == core.lower():
            put(entries, "model_type", Entry("MLP", f"{entry.spelling} false", entry.source))
